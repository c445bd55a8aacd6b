//! Where the messages of a binary stream end. The scrubber must not hold back the last bytes of one: the
//! client may be waiting for it before it sends anything more.

use http::HeaderMap;
use http::header::CONTENT_TYPE;

pub struct Framing {
    /// The size of a message's head, which ends in a big-endian length of four bytes.
    head_size: usize,
    length_includes_head: bool,
    head: Vec<u8>,
    left: usize,
}

impl Framing {
    /// For gRPC and AWS event streams.
    pub fn of(headers: &HeaderMap) -> Option<Self> {
        let kind = headers.get(CONTENT_TYPE)?.as_bytes();
        let is_aws = kind.starts_with(b"application/vnd.amazon.eventstream");
        let is_grpc = (kind.starts_with(b"application/grpc")
            && !kind.starts_with(b"application/grpc-web-text"))
            || kind.starts_with(b"application/connect+");
        (is_aws || is_grpc).then(|| Self {
            head_size: if is_aws { 4 } else { 5 },
            length_includes_head: is_aws,
            head: Vec::new(),
            left: 0,
        })
    }

    /// Follows the stream through one more chunk.
    pub fn ends_a_message(&mut self, mut chunk: &[u8]) -> bool {
        loop {
            let skipped = self.left.min(chunk.len());
            (self.left, chunk) = (self.left - skipped, &chunk[skipped..]);
            let Some((&byte, rest)) = chunk.split_first() else {
                return self.left == 0 && self.head.is_empty();
            };
            chunk = rest;
            self.head.push(byte);
            if let Some(&length) = self.head.last_chunk().filter(|_| self.head.len() == self.head_size) {
                let counted = if self.length_includes_head { self.head_size } else { 0 };
                self.left = (u32::from_be_bytes(length) as usize).saturating_sub(counted);
                self.head.clear();
            }
        }
    }
}
