//! Searching bytes that pass unchanged, and what they decompress to.

use std::sync::Arc;
use std::task::Poll;

use bytes::Bytes;

use crate::base::memory::Pool;
use crate::base::refusal::Refusal;
use crate::credential::leak::{Leak, Search};
use crate::credential::scrub::Scrubber;
use crate::proxy::codec::{Encoding, PushDecoder};

/// Compressed bytes are held back together, since none can be told to be the start of a key. This bounds them.
pub const MAX_HELD: usize = 256 << 10;

pub struct Lookout {
    pub scrubber: Arc<Scrubber>,
    search: Search,
    /// Gone once the bytes turn out not to decompress. They are then searched as they are.
    decoder: Option<PushDecoder>,
}

/// Why the bytes must go no further.
pub enum Stop {
    Key(Leak),
    /// The run has no memory left for the decoder.
    NoRoom(Refusal),
}

impl Lookout {
    pub fn new(scrubber: Arc<Scrubber>, encodings: Vec<Encoding>, buffers: &Arc<Pool>) -> Self {
        let decoder = (!encodings.is_empty()).then(|| PushDecoder::new(encodings, buffers));
        Self { search: Search::new(scrubber.clone()), scrubber, decoder }
    }

    pub async fn push(&mut self, chunk: &Bytes) -> Result<(), Stop> {
        if let Some(decoder) = self.decoder.as_mut().filter(|_| !chunk.is_empty()) {
            decoder.push(chunk.clone());
            loop {
                match decoder.pull() {
                    Poll::Ready(Some(Ok(plain))) => self.search.push(&plain).map_err(Stop::Key)?,
                    Poll::Ready(Some(Err(error))) if let Some(refusal) = Refusal::behind(&error) => {
                        return Err(Stop::NoRoom(refusal));
                    }
                    Poll::Ready(_) => break,
                    Poll::Pending => return Ok(()),
                }
                tokio::task::consume_budget().await;
            }
            self.decoder = None;
        }
        self.search.push(chunk).map_err(Stop::Key)
    }

    /// How many of the `unsent` latest bytes must wait for what follows them.
    pub fn to_hold(&self, unsent: usize) -> usize {
        match (&self.decoder, self.search.open_bytes()) {
            (Some(_), 1..) if unsent <= MAX_HELD => unsent,
            (Some(_), _) => 0,
            (None, open) => open.min(unsent),
        }
    }

    /// Whether what is held may go, should the client be waiting for an answer to it.
    pub fn may_let_go(&self) -> bool {
        self.search.is_barely_open()
    }
}
