//! The frames of an AWS event stream are the same however they arrive, and a damaged one is never returned.
//!
//! Random bytes have no valid checksums, so each line `HEADERS|PAYLOAD` becomes a frame that has. A line `NAME=PAYLOAD`
//! gets valid headers too, and any other is sent as it is.

use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue};
use tollgate::provider::eventstream::{BadFrame, Frame, Splitter};
use tollgate::proxy::body::framing::Framing;

use super::cuts::chunks;

pub fn check(input: &[u8]) {
    let lines: Vec<_> = input.split(|byte| *byte == b'\n').map(framed).collect();
    let stream: Vec<u8> = lines.iter().flat_map(|(raw, _)| raw.clone()).collect();
    let (frames, end) = split(&[&stream]);
    assert_eq!(split(&chunks(&stream)), (frames.clone(), end));
    let read: Vec<u8> = frames.iter().flat_map(|frame| frame.raw.to_vec()).collect();
    assert!(stream.starts_with(&read));
    ends("application/vnd.amazon.eventstream", frames.iter().map(|frame| frame.raw.to_vec()).collect());
    let in_grpc = |line: &[u8]| [&[0][..], &(line.len() as u32).to_be_bytes(), line].concat();
    ends("application/grpc", input.split(|byte| *byte == b'\n').map(in_grpc).collect());

    for (at, expected) in lines.iter().map_while(|(_, expected)| expected.as_ref()).enumerate() {
        assert_eq!(&frames[at], expected);
    }
    if let Some(first) = frames.first() {
        let mut damaged = first.raw.to_vec();
        damaged[input.len() % first.raw.len()] ^= 1;
        assert_eq!(split(&[&damaged]).0, []);
    }
}

/// The scrubber is told of a chunk that ends a message, and of no other.
fn ends(content_type: &'static str, messages: Vec<Vec<u8>>) {
    let headers = HeaderMap::from_iter([(CONTENT_TYPE, HeaderValue::from_static(content_type))]);
    let (mut framing, mut at, mut end) = (Framing::of(&headers).unwrap(), 0, 0);
    let mut lengths = messages.iter().map(Vec::len);
    for chunk in chunks(&messages.concat()) {
        at += chunk.len();
        while end < at {
            end += lengths.next().unwrap();
        }
        assert_eq!(framing.ends_a_message(chunk), at == end);
    }
}

/// The bytes to send, and the frame that they are, if they must be one.
fn framed(line: &[u8]) -> (Vec<u8>, Option<Frame>) {
    let Some(at) = line.iter().position(|byte| b"|=".contains(byte)) else { return (line.to_vec(), None) };
    let (head, payload) = (&line[..at], &line[at + 1..]);
    let Some(name) = str::from_utf8(head).ok().filter(|_| line[at] == b'=') else {
        return (frame(head, payload), None);
    };
    let raw = event(name, payload);
    (
        raw.clone(),
        Some(Frame {
            raw: raw.into(),
            name: Some(name.into()),
            exception: None,
            payload: payload.to_vec().into(),
        }),
    )
}

fn split(chunks: &[&[u8]]) -> (Vec<Frame>, Option<BadFrame>) {
    let (mut splitter, mut frames) = (Splitter::new(1 << 16), Vec::new());
    for chunk in chunks {
        splitter.push(chunk);
        while let Some(next) = splitter.next_frame().transpose() {
            match next {
                Ok(frame) => frames.push(frame),
                Err(bad) => return (frames, Some(bad)),
            }
        }
    }
    (frames, None)
}

pub fn event(name: &str, payload: &[u8]) -> Vec<u8> {
    frame(
        &[b"\x0b:event-type\x07", &(name.len() as u16).to_be_bytes()[..], name.as_bytes()].concat(),
        payload,
    )
}

fn frame(headers: &[u8], payload: &[u8]) -> Vec<u8> {
    let with_checksum = |bytes: Vec<u8>| {
        let mut crc = flate2::Crc::new();
        crc.update(&bytes);
        [bytes, crc.sum().to_be_bytes().to_vec()].concat()
    };
    let lengths = [16 + headers.len() + payload.len(), headers.len()].map(|size| (size as u32).to_be_bytes());
    with_checksum([&with_checksum(lengths.concat()), headers, payload].concat())
}
