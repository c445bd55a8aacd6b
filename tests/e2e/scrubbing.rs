//! A server echoes the real key, in every form and split at every offset.

use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE, BASE64_URL_SAFE_NO_PAD};
use futures_util::{SinkExt, StreamExt};
use http::{HeaderMap, Response};
use tokio::sync::mpsc;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::protocol::frame::Frame;
use tokio_tungstenite::tungstenite::protocol::frame::coding::{Data, OpCode};

use crate::leaks::{KEY, start};
use crate::support::*;

/// Each form of the key, and what must be left of it.
fn forms() -> Vec<(String, String)> {
    let escaped = [
        KEY.to_owned(),
        KEY.replace('/', "%2F").replace('+', "%2B"),
        KEY.replace('/', "%2f").replace('+', "%2b"),
        KEY.replace('+', "%2B"),
        KEY.bytes().map(|byte| format!("%{byte:02X}")).collect(),
        KEY.replace('/', "\\/"),
        KEY.replace('+', "\\u002B"),
        KEY.bytes().map(|byte| format!("\\u{byte:04x}")).collect(),
        hex::encode(KEY),
    ];
    let mut forms: Vec<_> = escaped.map(|form| (form.clone(), "x".repeat(form.len()))).into();
    for (user, engine) in [("", BASE64_STANDARD), (":", BASE64_URL_SAFE), ("a:", BASE64_STANDARD)] {
        let form = engine.encode(format!("{user}{KEY}"));
        // What stays is the characters that also hold bits of the key's neighbours.
        let own = (user.len() * 4).div_ceil(3)..(user.len() + KEY.len()) * 4 / 3;
        let left = format!("{}{}{}", &form[..own.start], "x".repeat(own.len()), &form[own.end..]);
        forms.push((form, left));
    }
    forms
}

/// A gateway whose server gives the replies that the test queues.
pub async fn puppet() -> (Gateway, mpsc::UnboundedSender<Response<Body>>) {
    let (replies, queue) = mpsc::unbounded_channel();
    let queue = std::sync::Arc::new(tokio::sync::Mutex::new(queue));
    let origin = Origin::new(Transport::Tls, move |_| {
        let queue = queue.clone();
        async move { queue.lock().await.recv().await.unwrap() }
    });
    (start(&origin.await).await, replies)
}

#[tokio::test]
async fn each_form_is_overwritten_wherever_a_stream_splits_it() {
    let (gate, replies) = puppet().await;
    for http in BOTH_VERSIONS {
        let (feed, body) = fed();
        replies.send(respond(200, &[("content-type", "text/event-stream")], body)).unwrap();
        let mut events = gate.agent.stream(http, get("https://api.test/")).await.into_body();
        for (form, left) in forms() {
            for cut in 0..=form.len() {
                // The client has the first piece's beginning before the second is sent, so the two cannot merge.
                feed.send(format!("data: {}", &form[..cut])).await;
                let mut event = read_until(&mut events, "data: ").await;
                feed.send(format!("{}\n\n", &form[cut..])).await;
                event += &read_until(&mut events, "\n\n").await;
                assert_eq!(event, format!("data: {left}\n\n"), "{form} at {cut}");
            }
        }
    }
}

async fn read_until(body: &mut hyper::body::Incoming, part: &str) -> String {
    let mut text = String::new();
    while !text.contains(part) {
        let frame = patiently(part, http_body_util::BodyExt::frame(body)).await.unwrap().unwrap();
        text += std::str::from_utf8(frame.data_ref().unwrap()).unwrap();
    }
    text
}

#[tokio::test]
async fn each_form_is_overwritten_under_each_compression_wherever_that_is_split() {
    let (gate, replies) = puppet().await;
    let (text, left): (String, String) =
        forms().into_iter().map(|(form, left)| (form + " ", left + " ")).unzip();
    let mut connection = gate.agent.open("api.test:443", Http::One).await;
    for encoding in ENCODINGS {
        let content = compressed(encoding, text.as_bytes()).await;
        let whole = full(content.clone());
        // The compressed bytes are split at every offset, and then the text is, by a flush after each byte.
        let pieces = [content, compressed_in_pieces(encoding, text.as_bytes().chunks(1)).await.concat()];
        let streamed = pieces.map(|content| {
            let length = content.len().to_string();
            let body = scripted(async move |feed| {
                for byte in content {
                    feed.send(vec![byte]).await;
                }
            });
            respond(200, &[("content-encoding", encoding), ("content-length", &length)], body)
        });
        for reply in streamed.into_iter().chain([respond(200, &[("content-encoding", encoding)], whole)]) {
            replies.send(reply).unwrap();
            let reply = connection.send(get("https://api.test/")).await;
            assert_eq!((reply.text(), reply.header("content-encoding")), (left.clone(), None), "{encoding}");
        }
    }
}

#[tokio::test]
async fn a_compressed_event_is_not_delayed() {
    let (gate, replies) = puppet().await;
    let events = ["data: ghp_real\n\n", "data: two\n\n"];
    for encoding in ENCODINGS {
        let (feed, body) = fed();
        let headers = [("content-encoding", encoding), ("content-type", "text/event-stream")];
        replies.send(respond(200, &headers, body)).unwrap();
        let mut body = gate.agent.stream(Http::One, get("https://api.test/")).await.into_body();
        for (piece, event) in
            compressed_in_pieces(encoding, events.map(str::as_bytes)).await.into_iter().zip(events)
        {
            feed.send(piece).await;
            expect_data(&mut body, event).await;
        }
    }
}

#[tokio::test]
async fn each_form_is_overwritten_in_headers_and_trailers_and_the_length_stays() {
    let (gate, replies) = puppet().await;
    for (form, left) in forms() {
        replies.send(respond(401, &[("x-echo", &form)], full(form.clone()))).unwrap();
        let reply = gate.agent.send(get("https://api.test/")).await;
        assert_eq!((reply.header("x-echo"), reply.text()), (Some(&*left), left.clone()));
        assert_eq!(reply.header("content-length"), Some(&*form.len().to_string()));

        let trailers = HeaderMap::from_iter([("x-echo".parse().unwrap(), form.parse().unwrap())]);
        replies.send(respond(200, &[], scripted(|feed| feed.finish_with(trailers)))).unwrap();
        assert_eq!(gate.agent.send_over(Http::Two, get("https://api.test/")).await.trailers["x-echo"], left);
    }
    replies.send(respond(200, &[(&format!("x-{}", hex::encode(KEY)), "1")], full(""))).unwrap();
    assert_lacks(format!("{:?}", gate.agent.send(get("https://api.test/")).await), &hex::encode(KEY));
}

#[tokio::test]
async fn each_form_is_overwritten_wherever_a_websocket_message_is_split() {
    let origin = Origin::raw(Transport::TlsHttp1Only, async |wire| {
        let mut socket = tokio_tungstenite::accept_async(wire.0).await.unwrap();
        for (form, _) in forms() {
            for (cut, kind) in (0..=form.len()).zip([Data::Text, Data::Binary].into_iter().cycle()) {
                for (piece, kind) in [(&form[..cut], kind), (&form[cut..], Data::Continue)] {
                    let frame = Frame::message(piece.to_owned(), OpCode::Data(kind), kind == Data::Continue);
                    socket.send(Message::Frame(frame)).await.unwrap();
                }
            }
        }
        socket.next().await;
    });
    let gate = start(&origin.await).await;
    let wire = gate.agent.secure_tunnel("api.test:443", &["http/1.1"]).await;
    let (mut socket, _) = tokio_tungstenite::client_async("wss://api.test/", wire.0).await.unwrap();
    for (form, left) in forms() {
        for _ in 0..=form.len() {
            assert_eq!(patiently("a message", socket.next()).await.unwrap().unwrap().into_data(), left);
        }
    }
}

#[tokio::test]
async fn a_decompression_bomb_or_an_unknown_encoding_is_refused() {
    let (gate, replies) = puppet().await;
    let bomb = gzip(&vec![0; 4 << 20]).repeat(32);
    for (encoding, content, cause) in [("gzip", bomb, "bomb"), ("compress", vec![1], "encoding")] {
        replies.send(respond(200, &[("content-encoding", encoding)], full(content))).unwrap();
        let reply = gate.agent.send(get("https://api.test/")).await;
        assert_contains(reply.assert_refused(502, "upstream_failed").message(), cause);
    }
}

#[tokio::test]
async fn a_compressed_range_that_is_the_whole_is_read_and_stays_a_range_if_clean() {
    let (gate, replies) = puppet().await;
    let fetch = async |text: &str| {
        let content = gzip(text.as_bytes());
        let range = format!("bytes 0-{}/{}", content.len() - 1, content.len());
        let headers = [("content-encoding", "gzip"), ("content-range", &range)];
        replies.send(respond(206, &headers, full(content))).unwrap();
        gate.agent.send(get("https://api.test/").header("range", "bytes=0-")).await
    };

    let reply = fetch(&KEY.repeat(4)).await;
    reply.assert_ok();
    assert_eq!((reply.text(), reply.header("content-range")), ("x".repeat(4 * KEY.len()), None));
    let reply = fetch("no key").await;
    assert!(reply.status == 206 && reply.header("content-encoding") == Some("gzip"));
}

#[tokio::test]
async fn of_a_key_with_a_shared_beginning_only_what_is_its_own_is_overwritten() {
    let jwt = |claims: &str, signature: &str| {
        let parts = [r#"{"alg":"ES256","typ":"JWT"}"#, claims];
        format!("{}.{signature}", parts.map(|part| BASE64_URL_SAFE_NO_PAD.encode(part)).join("."))
    };
    let (claims, own) = (r#"{"iss":"github","app":12345}"#, "ownSignature0123456789abcdef");
    let other = jwt(claims, "otherSignature0123456789abcd");
    let session = |own: &str| format!("IQoJb3JpZ2luX2VjEJr//////////{}", format!("{own}/").repeat(10));
    let prefixed =
        |prefix: &str| (format!("{prefix}{}", jwt(claims, own)), format!("{other} {prefix}{other}"));
    for (key, others) in [
        prefixed("ghs_12345_"),
        prefixed("ghs_Iv23liAbCdEfGhIjKlMn_"),
        prefixed("v1."),
        (session(own), session("otherSession0123456789abcdef")),
    ] {
        let text = format!("{others} {key} {own}");
        let origin = Origin::new(Transport::Tls, move |_| std::future::ready(ok(text.clone()))).await;
        let credential =
            "credential = [{ name = 'api', env = 'API', secret.env = 'REAL', host = 'api.test' }]";
        let tollgate = Tollgate::new(&format!("{ALLOW_API}\n{credential}")).route("api.test:443", &origin);
        let gate = tollgate.env("REAL", &key).start().await;

        let reply = gate.agent.send(get("https://api.test/")).await;

        assert_eq!(reply.text(), format!("{others} {} {}", "x".repeat(key.len()), "x".repeat(own.len())));
    }
}
