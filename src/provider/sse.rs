//! Splits a stream of server-sent events into whole events, however its bytes arrive.

use std::borrow::Cow;

use bytes::{Bytes, BytesMut};

const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

/// One event with the blank line that ends it. The events and [`Splitter::take_rest`] add up to the input.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Event {
    pub raw: Bytes,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a line of an event begins with a byte order mark, and clients differ on whether such a line counts")]
pub struct Ambiguous;

impl Event {
    /// The event as every client reads it, for one that is passed on because of what it says. Clients drop a byte
    /// order mark at the start of the stream, of each line, or nowhere, and skip a line that still has one.
    pub fn unambiguous(self) -> Result<Self, Ambiguous> {
        let raw = self.raw.slice_ref(self.raw.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&self.raw));
        let starts_line = |at: usize| matches!(raw[..at].last(), None | Some(b'\r' | b'\n'));
        if memchr::memmem::find_iter(&raw, BYTE_ORDER_MARK).any(starts_line) {
            return Err(Ambiguous);
        }
        Ok(Self { raw })
    }

    pub fn name(&self) -> Option<&[u8]> {
        self.values(b"event").last()
    }

    /// The `data` lines, joined by line feeds.
    pub fn data(&self) -> Cow<'_, [u8]> {
        let mut lines = self.values(b"data");
        let mut data = Cow::Borrowed(lines.next().unwrap_or_default());
        for line in lines {
            data.to_mut().push(b'\n');
            data.to_mut().extend_from_slice(line);
        }
        data
    }

    fn values(&self, field: &'static [u8]) -> impl Iterator<Item = &[u8]> {
        let text = self.raw.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&self.raw);
        let mut start = 0;
        memchr::memchr2_iter(b'\n', b'\r', text).chain([text.len()]).filter_map(move |end| {
            let line = text.get(std::mem::replace(&mut start, end + 1)..end)?;
            match line.strip_prefix(field)? {
                [b':', b' ', value @ ..] | [b':', value @ ..] | value @ [] => Some(value),
                _ => None,
            }
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("an event in the stream is over the size limit")]
pub struct TooLarge;

#[derive(Debug)]
pub struct Splitter {
    buffer: BytesMut,
    /// Where the search for a line end resumes, so that no byte is searched twice.
    searched: usize,
    line_start: usize,
    max_event_bytes: usize,
}

impl Splitter {
    pub fn new(max_event_bytes: usize) -> Self {
        Self { buffer: BytesMut::new(), searched: 0, line_start: 0, max_event_bytes }
    }

    pub fn push(&mut self, chunk: &[u8]) {
        self.buffer.extend_from_slice(chunk);
    }

    pub fn buffered(&self) -> usize {
        self.buffer.len()
    }

    /// The next whole event, if it has arrived. One that ends in a bare CR waits for the next byte,
    /// which may be its LF.
    pub fn next_event(&mut self) -> Result<Option<Event>, TooLarge> {
        loop {
            let unsearched = self.buffer.get(self.searched..).unwrap_or_default();
            let offset = memchr::memchr2(b'\n', b'\r', unsearched).unwrap_or(unsearched.len());
            let line_end = self.searched + offset;
            if line_end > self.max_event_bytes {
                return Err(TooLarge);
            }
            let next_line = match unsearched.get(offset..).unwrap_or_default() {
                [] | [b'\r'] => {
                    self.searched = line_end;
                    return Ok(None);
                }
                [b'\r', b'\n', ..] => line_end + 2,
                _ => line_end + 1,
            };
            if line_end == self.line_start {
                (self.searched, self.line_start) = (0, 0);
                return Ok(Some(Event { raw: self.buffer.split_to(next_line).freeze() }));
            }
            (self.searched, self.line_start) = (next_line, next_line);
        }
    }

    /// Whatever has not been returned as an event: at the end of a stream, its unterminated last one.
    pub fn take_rest(&mut self) -> Event {
        (self.searched, self.line_start) = (0, 0);
        Event { raw: std::mem::take(&mut self.buffer).freeze() }
    }
}
