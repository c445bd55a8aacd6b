//! Searching bytes that pass unchanged, and what they decompress to.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use http_body::{Body as _, Frame};
use http_body_util::{BodyExt, StreamBody};
use parking_lot::Mutex;

use crate::base::body::{Body, BodyError};
use crate::base::memory::Pool;
use crate::base::refusal::Refusal;
use crate::credential::leak::{Leak, Search};
use crate::credential::scrub::Scrubber;
use crate::proxy::codec::{self, Encoding};

/// Compressed bytes are held back together, since none can be told to be the start of a key. This bounds them.
pub const MAX_HELD: usize = 256 << 10;

pub struct Lookout {
    pub scrubber: Arc<Scrubber>,
    search: Search,
    /// Gone once the bytes turn out not to decompress. They are then searched as they are.
    decoder: Option<Decoder>,
}

/// Why the bytes must go no further.
pub enum Stop {
    Key(Leak),
    /// The run has no memory left for the decoder.
    NoRoom(Refusal),
}

struct Decoder {
    input: Arc<Mutex<Option<Bytes>>>,
    output: Body,
}

impl Lookout {
    pub fn new(scrubber: Arc<Scrubber>, encodings: Vec<Encoding>, buffers: &Arc<Pool>) -> Self {
        let decoder = (!encodings.is_empty()).then(|| Decoder::new(encodings, buffers));
        Self { search: Search::new(scrubber.clone()), scrubber, decoder }
    }

    pub async fn push(&mut self, chunk: &Bytes) -> Result<(), Stop> {
        if let Some(decoder) = self.decoder.as_mut().filter(|_| !chunk.is_empty()) {
            *decoder.input.lock() = Some(chunk.clone());
            loop {
                match decoder.next() {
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

impl Decoder {
    fn new(encodings: Vec<Encoding>, buffers: &Arc<Pool>) -> Self {
        let input = Arc::new(Mutex::new(None));
        let slot = input.clone();
        let frames = futures_util::stream::poll_fn(move |_| {
            slot.lock().take().map_or(Poll::Pending, |chunk| Poll::Ready(Some(Ok(Frame::data(chunk)))))
        });
        Self { input, output: codec::decoded(StreamBody::new(frames).boxed_unsync(), encodings, buffers) }
    }

    /// Pending means that it needs more input, so there is nothing to wake.
    fn next(&mut self) -> Poll<Option<Result<Bytes, BodyError>>> {
        let frame = Pin::new(&mut self.output).poll_frame(&mut Context::from_waker(Waker::noop()));
        frame.map_ok(|frame| frame.into_data().unwrap_or_default())
    }
}
