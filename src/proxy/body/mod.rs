//! The body of a call. It streams unless something needs to read it, and what is read is charged to its run.

pub mod buffer;
pub mod codec;
pub mod frame_guard;
pub mod framing;
mod guard;
pub mod key_guard;
pub mod keys;
mod scanner;

use std::time::Duration;

use bytes::Bytes;
use http::HeaderMap;
use http::header::{CONTENT_ENCODING, CONTENT_LENGTH};
use http_body::{Body as _, Frame};
use http_body_util::StreamBody;
use parking_lot::Mutex;

use self::buffer::MAX_BODY;
use self::codec::Encoding;
use self::framing::Framing;
pub use self::guard::Check;
use self::scanner::StreamScanner;
use crate::base::body::{self, Body, BodyError};
use crate::base::json;
use crate::base::refusal::{Reason, Refusal};
use crate::base::text::byte_size;
use crate::proxy::exchange::{Alarm, Exchange};
use crate::quota::Account;
use crate::quota::body::paid_for;
use crate::quota::memory::Allowance;
use crate::tool::call::ToolCall;

/// Storing a held call copies it: as JSON, sealed, and twice in the database's driver.
const STORED_COPIES: usize = 4;

pub struct RequestBody {
    account: Account,
    /// The lock is never contended. It lets a call be shared across an `await`.
    stream: Mutex<Body>,
    /// All that `stream` holds, once a peek has seen it end with no trailers.
    peeked: Option<Bytes>,
    buffered: Option<Buffered>,
    /// For what has been built from the body.
    parsed: Option<Allowance>,
    has_key_guard: bool,
}

struct Buffered {
    /// As it is sent.
    raw: Bytes,
    /// With any compression undone.
    content: Bytes,
    trailers: Option<HeaderMap>,
    /// For the call until it is sent: a flat amount, and the content as it was read, which carries its own charge.
    charges: (Allowance, Bytes),
    /// The two together.
    charged: usize,
}

impl RequestBody {
    pub fn new(stream: Body, account: Account) -> Self {
        Self {
            account,
            stream: stream.into(),
            peeked: None,
            buffered: None,
            parsed: None,
            has_key_guard: false,
        }
    }

    pub fn account(&self) -> &Account {
        &self.account
    }

    pub fn is_empty(&self) -> bool {
        self.buffered
            .as_ref()
            .map_or_else(|| self.stream.lock().is_end_stream(), |buffered| buffered.raw.is_empty())
    }

    /// Whether the client may yet send some of it.
    pub fn is_still_arriving(&self) -> bool {
        self.buffered.is_none() && self.peeked.is_none() && !self.stream.lock().is_end_stream()
    }

    /// None if the client has not said, and it has not all come.
    pub fn size(&self) -> Option<u64> {
        self.peeked.as_ref().map(|all| all.len() as u64).or_else(|| self.stream.lock().size_hint().exact())
    }

    /// Decompressed, if it has been read.
    pub fn content(&self) -> Option<Bytes> {
        self.buffered.as_ref().map(|buffered| buffered.content.clone())
    }

    /// All of its content, if that is known without waiting or decompressing.
    pub fn at_hand(&self, headers: &HeaderMap) -> Option<Bytes> {
        match (&self.buffered, &self.peeked) {
            (Some(buffered), _) => Some(buffered.content.clone()),
            (None, Some(all)) if !headers.contains_key(CONTENT_ENCODING) => Some(all.clone()),
            _ => self.is_empty().then(Bytes::new),
        }
    }

    /// As it will be sent, if it has been read.
    pub fn raw(&self) -> Option<&[u8]> {
        self.buffered.as_ref().map(|buffered| &buffered.raw[..])
    }

    pub fn trailers(&self) -> Option<&HeaderMap> {
        self.buffered.as_ref()?.trailers.as_ref()
    }

    /// Its start, and whether that is all of it. It is still sent whole.
    pub async fn peek(
        &mut self,
        longest_pause: impl Fn(&[u8]) -> Duration,
        is_enough: impl FnMut(&[u8]) -> bool,
    ) -> Result<(Bytes, bool), Refusal> {
        if let Some(all) = &self.peeked {
            return Ok((all.clone(), true));
        }
        let peek =
            buffer::peek(self.stream.get_mut(), self.account.for_body()?, longest_pause, is_enough).await?;
        self.peeked = (peek.is_whole && !peek.has_trailers).then(|| peek.start.clone());
        Ok((peek.start, peek.is_whole))
    }

    /// All of it, decompressed. `why` completes "Tollgate must read this body…".
    pub async fn read(&mut self, headers: &HeaderMap, why: &str) -> Result<Bytes, Refusal> {
        if let Some(content) = self.content() {
            return Ok(content);
        }
        let encodings = codec::encodings(headers).map_err(|cause| {
            Reason::BadRequest.because(format!("Tollgate must read this body {why}, but {cause}."))
        })?;
        let overhead = self.account.for_body()?;
        let mut allowance = overhead.pool().empty();
        allowance.beside(overhead.size());
        let (raw, trailers) = buffer::read(self.stream.get_mut(), &mut allowance, why).await?;
        let mut content = raw.clone();
        self.peeked = None;
        if !encodings.is_empty() {
            let mut plain = codec::decoded(body::whole(content), encodings, &self.account.buffers());
            content = Box::pin(buffer::read(&mut plain, &mut allowance, why)).await?.0;
        }
        let charged = overhead.size() + allowance.size();
        // The rules on a reply's tool calls keep it long after it has been sent.
        let content = paid_for(content, allowance);
        let charges = (overhead, content.clone());
        self.buffered = Some(Buffered { raw, content: content.clone(), trailers, charges, charged });
        Ok(content)
    }

    /// As [`Self::read`], and charges the run for the parsed form, which is many times larger.
    pub async fn read_to_parse(&mut self, headers: &HeaderMap, why: &str) -> Result<Bytes, Refusal> {
        let content = self.read(headers, why).await?;
        self.charge_parsed(json::parsed_size(&content))?;
        Ok(content)
    }

    /// Charges the run, until the call is sent, for something that is built from the body.
    pub fn charge_parsed(&mut self, bytes: usize) -> Result<(), Refusal> {
        let read = self.charged() - self.parsed_size();
        self.parsed.get_or_insert_with(|| self.account.bodies().empty()).beside(read).grow(bytes)
    }

    /// What it holds of the run's share, read and parsed.
    fn charged(&self) -> usize {
        self.buffered.as_ref().map_or(0, |buffered| buffered.charged) + self.parsed_size()
    }

    /// As [`Account::compute`], for work that also takes that much memory.
    pub async fn compute_charged<T>(&self, bytes: usize, work: impl FnOnce() -> T) -> Result<T, Refusal> {
        let mut allowance = self.account.for_body()?;
        allowance.beside(self.charged()).grow(bytes)?;
        Ok(self.account.compute(bytes, work).await)
    }

    /// What has been charged so, which is also a measure of the time that rules may take.
    pub fn parsed_size(&self) -> usize {
        self.parsed.as_ref().map_or(0, Allowance::size)
    }

    /// Runs work that makes or reads the parsed form.
    pub async fn with_parsed<T>(&self, work: impl FnOnce() -> T) -> T {
        self.account.compute(self.parsed_size(), work).await
    }

    /// For whoever keeps what was built after the call is sent.
    pub fn take_parsed_charge(&mut self) -> Option<Allowance> {
        self.parsed.take()
    }

    /// For storing `size` bytes with a held call, which take `written` bytes as JSON.
    pub fn charge_for_storing(&self, size: usize, written: usize) -> Result<Allowance, Refusal> {
        let (needed, bodies) = (size + STORED_COPIES * written, self.account.bodies());
        if self.charged() + needed > bodies.limit() {
            return Err(Reason::TooLarge.because(format!(
                "Keeping this body of {} for an approver would take more than the {} of memory that a run's open requests may hold.",
                byte_size(size),
                byte_size(bodies.limit())
            )));
        }
        bodies.take(needed)
    }

    /// Replaces a body that has been read. If it is the same, the original bytes go out.
    pub fn rewrite(&mut self, headers: &mut HeaderMap, content: Bytes) {
        if let Some(buffered) = self.buffered.as_mut().filter(|buffered| buffered.content != content) {
            headers.remove(CONTENT_ENCODING);
            headers.insert(CONTENT_LENGTH, content.len().into());
            (buffered.raw, buffered.content, buffered.trailers) = (content.clone(), content, None);
        }
    }

    /// As [`Self::rewrite`], for content with stand-ins, which may be much longer than the keys that they replace.
    pub fn rewrite_without_keys(&mut self, headers: &mut HeaderMap, clean: Bytes) -> Result<(), Refusal> {
        if clean.len() > MAX_BODY {
            let message = format!("With its keys replaced, this body is over {}.", byte_size(MAX_BODY));
            return Err(Reason::TooLarge.because(message));
        }
        let mut allowance = self.account.bodies().empty();
        allowance.beside(self.charged()).grow(clean.len())?;
        self.rewrite(headers, paid_for(clean, allowance));
        Ok(())
    }

    /// Makes what is still to come break off at the first frame that fails the check.
    pub fn guard(&mut self, check: impl Check, alarm: Alarm) {
        self.wrap(|stream| guard::checked(stream, check, alarm));
    }

    /// Makes what is still to come break off before a real key.
    pub fn guard_against_keys(
        &mut self,
        exchange: &Exchange,
        encodings: Vec<Encoding>,
        framing: Option<Framing>,
    ) {
        if !std::mem::replace(&mut self.has_key_guard, true) {
            self.wrap(|stream| {
                let scanner =
                    StreamScanner::new(exchange.state.keyring.scrubber(), encodings, &exchange.buffers());
                key_guard::guarded(stream, scanner, framing, Alarm::of(exchange))
            });
        }
    }

    fn wrap(&mut self, wrap: impl FnOnce(Body) -> Body) {
        let stream = self.stream.get_mut();
        if self.buffered.is_none() && !stream.is_end_stream() {
            (*stream, self.peeked) = (wrap(std::mem::take(stream)), None);
        }
    }

    /// The body as it is sent.
    pub fn into_stream(self) -> Body {
        match self.buffered {
            None => self.stream.into_inner(),
            Some(Buffered { raw, trailers: None, charges, .. }) => body::holding(body::whole(raw), charges),
            Some(Buffered { raw, trailers: Some(trailers), charges, .. }) => {
                let frames = [Frame::data(raw), Frame::trailers(trailers)].map(Ok::<_, BodyError>);
                body::holding(StreamBody::new(futures_util::stream::iter(frames)), charges)
            }
        }
    }

    /// What the client has yet to send, for a call that is refused.
    pub fn into_unread(self) -> Body {
        self.stream.into_inner()
    }
}

/// The memory that the arguments of these tool calls take.
pub fn size_of_arguments(tools: &[ToolCall]) -> usize {
    tools.iter().map(|tool| json::size_in_memory(&tool.args)).sum()
}
