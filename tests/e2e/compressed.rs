//! A compressed reply from a host that gets a real key keeps its bytes, unless it holds a key.

use async_compression::Level;
use async_compression::tokio::{bufread, write};
use http::HeaderMap;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};

use crate::leaks::KEY;
use crate::scrubbing::puppet;
use crate::support::*;

const URL: &str = "https://api.test/object";
const ETAG: (&str, &str) = ("etag", "\"v1\"");

/// Bytes that do not compress.
fn noise(size: usize) -> Vec<u8> {
    let mut state = 1u64;
    let next = |_| {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        state.rotate_left(32).to_le_bytes()
    };
    (0..size / 8).flat_map(next).collect()
}

async fn compressed_quickly(encoding: &str, content: &[u8]) -> Vec<u8> {
    macro_rules! with {
        ($encoder:ident, $level:expr) => {{
            let mut encoder = write::$encoder::with_quality(Vec::new(), $level);
            encoder.write_all(content).await.unwrap();
            encoder.shutdown().await.unwrap();
            encoder.into_inner()
        }};
    }
    match encoding {
        "gzip" => with!(GzipEncoder, Level::Precise(0)),
        "deflate" => with!(ZlibEncoder, Level::Precise(0)),
        "br" => with!(BrotliEncoder, Level::Precise(0)),
        _ => with!(ZstdEncoder, Level::Precise(1)),
    }
}

/// All that can be read from a stream that is cut short.
async fn readable(encoding: &str, bytes: &[u8]) -> String {
    let mut decoder: Box<dyn AsyncRead + Unpin + '_> = match encoding {
        "gzip" => Box::new(bufread::GzipDecoder::new(bytes)),
        "deflate" => Box::new(bufread::ZlibDecoder::new(bytes)),
        "br" => Box::new(bufread::BrotliDecoder::new(bytes)),
        _ => Box::new(bufread::ZstdDecoder::new(bytes)),
    };
    let mut text = Vec::new();
    while let Ok(byte) = decoder.read_u8().await {
        text.push(byte);
    }
    String::from_utf8(text).unwrap()
}

async fn next_data(body: &mut Incoming) -> hyper::Result<Vec<u8>> {
    let frame = patiently("more of the reply", body.frame()).await.expect("the reply ended in good order");
    Ok(frame?.into_data().unwrap().into())
}

#[tokio::test]
async fn a_large_clean_object_keeps_its_bytes_and_headers_in_each_encoding() {
    let (gate, replies) = puppet().await;
    let content = noise(9 << 20);
    for (encoding, http) in ENCODINGS.into_iter().zip(BOTH_VERSIONS.into_iter().cycle()) {
        let stored = compressed_quickly(encoding, &content).await;
        let headers = [("content-encoding", encoding), ETAG, ("x-amz-checksum-crc32", "AAAAAA==")];
        replies.send(respond(200, &headers, full(stored.clone()))).unwrap();

        let reply = gate.agent.send_over(http, get(URL)).await;

        assert!(stored.len() > 8 << 20 && reply.body == stored, "{encoding}");
        headers.iter().for_each(|(name, value)| assert_eq!(reply.header(name), Some(*value)));
        assert_eq!(reply.header("content-length"), Some(&*stored.len().to_string()));
    }
}

#[tokio::test]
async fn a_clean_stream_keeps_its_bytes_and_trailers_under_two_layers_too() {
    let (gate, replies) = puppet().await;
    for layers in ["gzip", "deflate", "br", "zstd", "zstd, gzip", "br, zstd", "zstd, zstd"] {
        let mut stored = b"ghp_real is no key, nor is ghp_".repeat(20);
        for encoding in layers.split(", ") {
            stored = compressed_in_pieces(encoding, stored.chunks(50)).await.concat();
        }
        let (feed, body) = fed();
        replies.send(respond(200, &[("content-encoding", layers)], body)).unwrap();
        let reply = tokio::spawn(Reply::collect(gate.agent.stream(Http::Two, get(URL)).await));

        for piece in stored.chunks(7) {
            feed.send(piece.to_vec()).await;
        }
        feed.finish_with(HeaderMap::from_iter([("x-echo".parse().unwrap(), KEY.parse().unwrap())])).await;

        let reply = reply.await.unwrap();
        assert_eq!((reply.header("content-encoding"), &*reply.body), (Some(layers), &*stored));
        assert_eq!(reply.trailers["x-echo"], "x".repeat(KEY.len()));
    }
}

#[tokio::test]
async fn a_stream_is_not_delayed_and_breaks_off_before_a_late_key() {
    let (gate, replies) = puppet().await;
    let (line, filler) = ("{\"line\":1}\n".repeat(40), "some text ".repeat(40));
    let text = [line.clone(), format!("{filler}{}", &KEY[..20]), format!("{}{filler}", &KEY[20..])];
    for encoding in ENCODINGS {
        let pieces = compressed_in_pieces(encoding, text.iter().map(String::as_bytes)).await;
        let ((feed, body), url) = (fed(), format!("{URL}/{encoding}"));
        replies.send(respond(200, &[("content-encoding", encoding)], body)).unwrap();
        let (mut body, mut received) =
            (gate.agent.stream(Http::One, get(&url)).await.into_body(), Vec::new());

        feed.send(pieces[0].clone()).await;
        while received.len() < pieces[0].len() {
            received.extend(next_data(&mut body).await.unwrap());
        }
        for byte in pieces[1..].concat() {
            feed.send(vec![byte]).await;
        }
        while let Ok(data) = next_data(&mut body).await {
            received.extend(data);
        }

        let read = readable(encoding, &received).await;
        assert!(
            read.starts_with(&line) && format!("{line}{filler}").starts_with(&read),
            "{encoding}: {read}"
        );
        // No decoder gives out half a block of zstd, but the key could be read from it.
        assert!(encoding != "zstd" || received == pieces[0]);
    }
    for record in gate.audited_requests(4).await {
        assert_eq!(record["flags"][0], "scrubbed");
        assert_contains(record["message"].to_string(), "holds a real key");
    }
}

#[tokio::test]
async fn an_object_with_a_late_key_cannot_be_resumed_and_comes_scrubbed_the_second_time() {
    let (mut gate, replies) = puppet().await;
    let start = noise(9 << 20);
    let stored = compressed_quickly("gzip", &[&start, KEY.as_bytes()].concat()).await;
    let headers =
        [("content-encoding", "gzip"), ETAG, ("accept-ranges", "bytes"), ("x-amz-checksum-crc32", "A")];
    let resume = async |gate: &Gateway| {
        let range = format!("bytes 100-199/{}", stored.len());
        let headers = [headers[0], ETAG, ("content-range", &range)];
        replies.send(respond(206, &headers, full(stored[100..200].to_vec()))).unwrap();
        gate.agent.send(get(URL).header("range", "bytes=100-199")).await
    };
    assert_eq!(resume(&gate).await.body, stored[100..200]);

    replies.send(respond(200, &headers, full(stored.clone()))).unwrap();
    assert!(drain(gate.agent.stream(Http::One, get(URL)).await.into_body()).await.is_err());
    gate.restart(Signal::KILL).await;

    assert_contains(resume(&gate).await.assert_refused(502, "upstream_failed").message(), "without `Range`");
    replies.send(respond(200, &headers, full(stored.clone()))).unwrap();
    let again = gate.agent.send(get(URL)).await;
    assert!(again.body == [start, vec![b'x'; KEY.len()]].concat());
    assert_eq!(headers.map(|(name, _)| again.header(name)), [None, Some("W/\"v1\""), None, None]);
}

#[tokio::test]
async fn a_range_from_the_start_is_searched() {
    let (gate, replies) = puppet().await;
    let first_half = async |text: &str| {
        let stored = gzip(&[text.repeat(4).as_bytes(), &noise(4000)].concat());
        let range = format!("bytes 0-1999/{}", stored.len());
        let headers = [("content-encoding", "gzip"), ("content-range", &range)];
        replies.send(respond(206, &headers, full(stored[..2000].to_vec()))).unwrap();
        (gate.agent.send(get(URL).header("range", "bytes=0-1999")).await, stored)
    };

    let (reply, stored) = first_half("no key").await;
    assert_eq!((reply.status, &*reply.body), (206, &stored[..2000]));
    first_half(KEY).await.0.assert_refused(502, "upstream_failed");
}

#[tokio::test]
async fn a_key_in_bytes_that_decompress_to_nothing_is_found() {
    let (gate, replies) = puppet().await;
    let mut named = flate2::GzBuilder::new().filename(KEY).write(Vec::new(), flate2::Compression::default());
    std::io::Write::write_all(&mut named, b"text").unwrap();
    let followed = [compressed("deflate", b"text").await, KEY.into()].concat();
    for (encoding, stored) in [("gzip", named.finish().unwrap()), ("deflate", followed)] {
        replies.send(respond(200, &[("content-encoding", encoding)], full(stored))).unwrap();
        assert_eq!(gate.agent.send(get(URL)).await.text(), "text");
    }
}

#[tokio::test]
async fn zeros_after_gzip_data_pass_and_hide_no_key() {
    let (gate, replies) = puppet().await;
    let fetch = async |parts: &[&[u8]]| {
        replies.send(respond(200, &[("content-encoding", "gzip")], full(parts.concat()))).unwrap();
        gate.agent.send(get(URL)).await
    };
    let (clean, with_key) = (gzip(b"clean "), gzip(KEY.as_bytes()));

    for padding in [1, 9, 512, 100_000].map(|size| vec![0; size]) {
        let parts: [&[u8]; 4] = [&clean, &padding, &clean, &padding];
        assert_eq!(fetch(&parts).await.assert_ok().body, parts.concat());
        let scrubbed = fetch(&[&clean, &padding, &with_key, &padding]).await;
        assert_eq!(scrubbed.text(), format!("clean {}", "x".repeat(KEY.len())));
    }
}
