//! Passing on the bytes of a compressed reply as the search clears them.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http_body::Frame;
use http_body_util::{BodyExt, BodyStream, StreamBody};
use tokio::time::Instant;

use super::scan::{KeyFound, Scanner};
use crate::base::body::{self, Body, BodyError};
use crate::base::crypto::Hash;
use crate::base::text::byte_size;
use crate::proxy::state::ProxyState;
use crate::quota::memory::Allowance;
use crate::store::Lock;

/// How much is searched before the agent gets the head, while the reply can still be decompressed for it.
pub const READ_AHEAD: u64 = 8 << 20;
/// Of bytes that are not cleared yet. A zstd block has 128 KiB, so only padding gets near this.
const MAX_HELD: u64 = 4 << 20;
/// What keeping track of a chunk takes, however small it is.
const PER_CHUNK: usize = 256;

pub struct Relay {
    state: Arc<ProxyState>,
    object: Hash,
    body: Body,
    scanner: Scanner,
    /// Whether the body is a range that stops before the object's end.
    is_cut: bool,
    held: VecDeque<Bytes>,
    allowance: Allowance,
    received: u64,
    passed: u64,
    /// Set at the body's end, with its trailers if it has any.
    end: Option<Option<Frame<Bytes>>>,
}

impl Relay {
    pub fn new(
        state: Arc<ProxyState>,
        object: Hash,
        body: Body,
        scanner: Scanner,
        is_cut: bool,
        allowance: Allowance,
    ) -> Self {
        let held = VecDeque::new();
        Self { state, object, body, scanner, is_cut, held, allowance, received: 0, passed: 0, end: None }
    }

    /// Returns whether the whole body has been searched. Stops early if the run is short of memory.
    pub async fn read_ahead(&mut self, deadline: Option<Instant>) -> Result<bool, BodyError> {
        while self.end.is_none() && self.received <= READ_AHEAD && self.has_room_to_read_ahead() {
            let frame = match deadline {
                Some(deadline) => tokio::time::timeout_at(deadline, self.body.frame()).await,
                None => Ok(self.body.frame().await),
            };
            let Ok(frame) = frame else { break };
            self.take_in(frame.transpose()?).await?;
        }
        Ok(self.end.is_some())
    }

    /// The rest of the pool is left for the streams that are under way.
    fn has_room_to_read_ahead(&self) -> bool {
        self.allowance.pool().admit(MAX_HELD as usize).is_ok()
    }

    /// The data as the server sent it, for when nothing has been passed on.
    pub fn rewind(self) -> Body {
        let read = stream::iter(self.held.into_iter().map(Frame::data).map(Ok));
        let read = BodyStream::new(body::holding(StreamBody::new(read), self.allowance));
        let rest = if self.end.is_some() { Body::default() } else { self.body };
        StreamBody::new(read.chain(BodyStream::new(rest))).boxed_unsync()
    }

    /// The body, which breaks off before a key.
    pub fn into_body(self) -> Body {
        let frames = stream::try_unfold(Box::new(self), |mut relay| async move {
            Ok(relay.next().await?.map(|frame| (frame, relay)))
        });
        StreamBody::new(frames).boxed_unsync()
    }

    async fn next(&mut self) -> Result<Option<Frame<Bytes>>, BodyError> {
        loop {
            if let Some(cleared) = self.take_cleared()? {
                return Ok(Some(Frame::data(cleared)));
            }
            if let Some(trailers) = &mut self.end {
                return Ok(trailers.take());
            }
            if self.received - self.passed > MAX_HELD {
                let size = byte_size(MAX_HELD as usize);
                return Err(BodyError::other(format!(
                    "over {size} of it in a row decompress to almost nothing"
                )));
            }
            let frame = self.body.frame().await.transpose()?;
            self.take_in(frame).await?;
        }
    }

    fn take_cleared(&mut self) -> Result<Option<Bytes>, BodyError> {
        let cleared = usize::try_from(self.scanner.safe() - self.passed).unwrap_or(usize::MAX);
        let Some(first) = self.held.front_mut().filter(|_| cleared > 0) else { return Ok(None) };
        let chunk = first.split_to(cleared.min(first.len()));
        self.held.pop_front_if(|first| first.is_empty());
        self.passed += chunk.len() as u64;
        self.charge()?;
        Ok(Some(chunk))
    }

    async fn take_in(&mut self, frame: Option<Frame<Bytes>>) -> Result<(), BodyError> {
        let searched = match frame.map(Frame::into_data) {
            Some(Ok(data)) if data.is_empty() => Ok(()),
            Some(Ok(data)) => {
                // A copy, since the frame keeps alive the whole buffer that it was read into.
                self.held.push_back(Bytes::copy_from_slice(&data));
                self.received += data.len() as u64;
                self.charge()?;
                self.scanner.push(data, self.state.keyring.scrubber()).await
            }
            last => {
                self.end = Some(last.and_then(Result::err));
                self.scanner.finish(self.is_cut).await
            }
        };
        if searched.as_ref().is_err_and(KeyFound::caused) {
            // Before the reply breaks off, which is what has the client resume.
            let object = self.object;
            self.state
                .store
                .write(Lock::named("objects with keys"), move |tx| tx.add_object_with_key(&object))
                .await
                .map_err(BodyError::other)?;
        }
        searched
    }

    fn charge(&mut self) -> Result<(), BodyError> {
        let size = (self.received - self.passed) as usize + PER_CHUNK * self.held.len();
        self.allowance.resize(size).map_err(BodyError::other)
    }
}
