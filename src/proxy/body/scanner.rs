//! Searching bytes that pass unchanged, and what they decompress to.

use std::sync::Arc;

use bytes::Bytes;

use super::codec::{Encoding, PushDecoder};
use super::keys;
use crate::base::refusal::Refusal;
use crate::credential::leak::{Leak, Search};
use crate::credential::scrub::Scrubber;
use crate::proxy::state::ProxyState;
use crate::quota::memory::Pool;

/// Compressed bytes are held back together, since none can be told to be the start of a key. This bounds them.
pub const MAX_HELD: usize = 256 << 10;

pub struct StreamScanner {
    pub scrubber: Arc<Scrubber>,
    search: Search,
    /// Gone once the bytes turn out not to decompress. They are then searched as they are.
    decoder: Option<PushDecoder>,
}

/// Why the bytes must go no further.
pub enum ScanError {
    Key(Leak),
    /// The run has no memory left for the decoder.
    NoRoom(Refusal),
}

impl From<Refusal> for ScanError {
    fn from(refusal: Refusal) -> Self {
        Self::NoRoom(refusal)
    }
}

impl ScanError {
    /// `place` is the part of the request that was being searched.
    pub fn into_refusal(self, state: &ProxyState, place: &str) -> Refusal {
        match self {
            Self::Key(leak) => keys::refusal(state, &leak, place),
            Self::NoRoom(refusal) => refusal,
        }
    }
}

impl StreamScanner {
    pub fn new(scrubber: Arc<Scrubber>, encodings: Vec<Encoding>, buffers: &Arc<Pool>) -> Self {
        let decoder = (!encodings.is_empty()).then(|| PushDecoder::new(encodings, buffers));
        Self { search: Search::new(scrubber.clone()), scrubber, decoder }
    }

    pub async fn push(&mut self, chunk: &Bytes) -> Result<(), ScanError> {
        if let Some(decoder) = self.decoder.as_mut().filter(|_| !chunk.is_empty()) {
            if decoder.feed(chunk, |plain| self.search.push(plain).map_err(ScanError::Key)).await? {
                return Ok(());
            }
            self.decoder = None;
        }
        self.search.push(chunk).map_err(ScanError::Key)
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
