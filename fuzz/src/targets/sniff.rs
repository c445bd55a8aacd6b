//! What Tollgate reads from a client's bytes before hyper does agrees with httparse, or with the frames that were sent,
//! however they arrive. No byte is lost on the way.
//!
//! The input is tried as the start of a connection, and as a list of HTTP/2 frames.

use std::collections::HashSet;
use std::sync::LazyLock;
use std::sync::atomic::Ordering::Relaxed;

use tokio::io::{AsyncReadExt, AsyncWriteExt, join, sink};
use tollgate::base::target::{Host, split_port};
use tollgate::proxy::inbound::h2_buffers::{H2Buffers, PREFACE};
use tollgate::proxy::inbound::http1_sniffer::Http1Sniffer;
use tollgate::proxy::inbound::sniff::{is_chromium, named_host};
use tollgate::quota::memory::Memory;

use super::cuts::{Arriving, block_on, chunks};

const DATA: u8 = 0;

pub fn check(input: &[u8]) {
    is_chromium(input);
    let mut headers = [httparse::EMPTY_HEADER; 100];
    let mut request = httparse::Request::new(&mut headers);
    let is_request = request.parse(input).is_ok_and(|status| status.is_complete());
    let header = |name: &str| request.headers.iter().find(|it| it.name.eq_ignore_ascii_case(name));

    let named = block_on(host(&[input]));
    assert_eq!(block_on(host(&chunks(input))), named);
    if is_request {
        let written = header("host").and_then(|host| str::from_utf8(host.value).ok());
        let expected = written.and_then(|host| split_port(host).0.parse().ok());
        assert!(named == expected || input.starts_with(b"PRI "));
        block_on(http1(input, header("content-length").is_some()));
    }
    http2(input);
}

async fn host(chunks: &[&[u8]]) -> Option<Host> {
    let (mut socket, mut early) = (Arriving::of(chunks), Vec::new());
    let host = named_host(&mut socket, &mut early).await;
    socket.read_to_end(&mut early).await.unwrap();
    assert_eq!(early, chunks.concat());
    host
}

/// The request comes twice on one connection, with a reply between.
async fn http1(request: &[u8], has_length: bool) {
    let connection = |chunks: &[&[u8]]| join(Arriving::of(chunks), sink());
    let mut sniffer = Http1Sniffer::new(connection(&[]));
    for chunks in [chunks(request), vec![request]] {
        let mut passed = Vec::new();
        sniffer.stream = connection(&chunks);
        sniffer.read_to_end(&mut passed).await.unwrap();
        assert_eq!((&passed[..], sniffer.seen.length_header.load(Relaxed)), (request, has_length));
        sniffer.write_all(b"HTTP/1.1 204 No Content\r\n\r\n").await.unwrap();
    }
}

/// Each frame with data is charged for its place, and each stream for at least one buffer.
fn http2(input: &[u8]) {
    /// The charges for a frame's place and for a buffer.
    static UNITS: LazyLock<(usize, usize)> = LazyLock::new(|| {
        let [one, two] = [1, 2].map(|count| charge(&[&wire(&vec![(DATA, 1, 1); count], &[0])]));
        (two - one, 2 * one - two)
    });
    // Mostly small ones, since each byte takes time.
    let size = |size: u8| usize::from(size) * if size > 250 { 64 } else { 1 };
    let frames = input.as_chunks().0.iter().take(24).map(|&[kind, id, n]| (kind % 3, id % 4, size(n)));
    let frames = Vec::from_iter(frames);
    let with_data = Vec::from_iter(frames.iter().filter(|(kind, _, size)| *kind == DATA && *size > 0));
    let streams = with_data.iter().map(|(_, stream, _)| stream).collect::<HashSet<_>>().len();

    let (bytes, (place, buffer)) = (wire(&frames, input), *UNITS);
    let cut = Vec::from_iter(bytes.chunks(1 + input.len() % 16 + bytes.len() / 200));
    for charged in [charge(&[&bytes]), charge(&cut)] {
        let for_buffers = charged - with_data.len() * place;
        assert!(
            for_buffers.is_multiple_of(buffer)
                && (streams..=with_data.len()).contains(&(for_buffers / buffer))
        );
    }
}

/// Each frame is a kind, a stream and a size. Its payload starts with `filler`, which may look like more frames.
fn wire(frames: &[(u8, u8, usize)], filler: &[u8]) -> Vec<u8> {
    let mut wire = vec![0; PREFACE];
    for &(kind, stream, size) in frames {
        wire.extend(&(size as u32).to_be_bytes()[1..]);
        wire.extend([kind, 0, 0, 0, 0, stream]);
        let end = wire.len() + size;
        wire.extend(filler);
        wire.resize(end, 0);
    }
    wire
}

fn charge(chunks: &[&[u8]]) -> usize {
    let pool = Memory::within(16 << 20).buffers_of("run");
    let (buffers, mut connection) = H2Buffers::of(Arriving::of(chunks), pool.empty());
    // These stand for open requests, without which old frames are written off.
    let _open = [buffers.clone(), buffers.clone(), buffers];
    let mut passed = Vec::new();
    block_on(connection.read_to_end(&mut passed)).unwrap();
    assert_eq!(passed, chunks.concat());
    // A pool tells what is left only by giving it out.
    let steps = (0..=pool.limit().ilog2()).rev().map(|power| pool.take(1 << power).ok());
    pool.limit() - Vec::from_iter(steps.flatten()).iter().map(|taken| taken.size()).sum::<usize>()
}
