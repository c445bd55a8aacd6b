//! Charging a run for what an HTTP/2 client has sent and no request has read yet.
//!
//! Flow control bounds those bytes but not their memory: a frame of one byte keeps a whole read buffer alive.
//! So the frames are counted, as they arrive and as they are read, and so are the buffers that each stream's lie in.
//!
//! The h2 crate parses these frames too, but neither it nor hyper tells how many it holds, or can limit them. Windows
//! small enough to bound the worst case would stall ordinary uploads. So the nine-byte frame heads are read a second
//! time here. They are used only for accounting: nothing is judged or forwarded by this reading.

use std::collections::HashSet;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::FutureExt;
use http_body::{Body as _, Frame, SizeHint};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, ReadBuf};

use crate::base::body::{self, Body, BodyError};
use crate::base::refusal::Refusal;
use crate::base::stream::write_through;
use crate::quota::memory::Allowance;

/// RFC 9113, sections 3.4, 4.1 and 6.1.
pub const PREFACE: usize = 24;
const FRAME_HEAD: usize = 9;
const DATA: u8 = 0;
/// The largest frame. Each stretch of the connection that is this long is taken to lie in a buffer of its own.
const STRETCH: usize = FRAME_HEAD + (16 << 10);
const PER_BUFFER: usize = 20 << 10;
/// A frame's place in a table that never shrinks.
const PER_PLACE: usize = 256;
/// A frame this old has reached its request, if it ever will.
const SETTLED: Duration = Duration::from_secs(1);
/// Those of the connection, its service and whoever serves it. Every other belongs to a body.
const OWN_HANDLES: usize = 3;

#[derive(Clone)]
pub struct H2Buffers(Arc<Mutex<Frames>>);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Count {
    frames: usize,
    buffers: usize,
}

struct Frames {
    unread: Count,
    most: usize,
    /// Those that have arrived since `since`.
    recent: usize,
    since: Instant,
    allowance: Allowance,
    refusal: Option<Refusal>,
}

impl Frames {
    fn set(&mut self, frames: usize, buffers: usize) -> Result<(), Refusal> {
        (self.unread, self.most) = (Count { frames, buffers: buffers.min(frames) }, self.most.max(frames));
        let resized = self.allowance.resize(self.unread.buffers * PER_BUFFER + self.most * PER_PLACE);
        resized.inspect_err(|refusal| self.refusal = Some(refusal.clone()))
    }
}

impl H2Buffers {
    /// Returns the connection, wrapped so that its frames are counted.
    pub fn of<S>(stream: S, allowance: Allowance) -> (Self, Counting<S>) {
        let (unread, since) = (Count::default(), Instant::now());
        let unread = Self(Arc::new(Mutex::new(Frames {
            unread,
            most: 0,
            recent: 0,
            since,
            allowance,
            refusal: None,
        })));
        let (head, streams) = (Vec::new(), HashSet::new());
        (unread.clone(), Counting { stream, unread, head, to_skip: PREFACE, offset: 0, streams })
    }

    pub fn body(&self, incoming: Incoming) -> Body {
        if incoming.is_end_stream() {
            return body::whole("");
        }
        Counted { incoming, unread: self.clone(), offset: 0 }.boxed_unsync()
    }

    /// Why the connection was cut, if that was for its memory.
    pub fn refusal(&self) -> Option<Refusal> {
        self.0.lock().refusal.take()
    }

    fn arrived(&self, new: Count) -> Result<(), Refusal> {
        let frames = &mut *self.0.lock();
        // Frames that come for a request that is gone are dropped unseen. With no body open, all old ones are such.
        let has_bodies = Arc::strong_count(&self.0) > OWN_HANDLES;
        if !has_bodies && frames.since.elapsed() > SETTLED {
            (frames.unread.frames, frames.recent) = (frames.unread.frames.min(frames.recent), 0);
            frames.since = Instant::now();
        }
        frames.recent += new.frames;
        frames.set(frames.unread.frames + new.frames, frames.unread.buffers + new.buffers)
    }
}

/// A request's body, which gives back the charge for each frame that leaves it.
struct Counted {
    incoming: Incoming,
    unread: H2Buffers,
    /// How much has been read past the last whole stretch.
    offset: usize,
}

impl http_body::Body for Counted {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
        let next = ready!(Pin::new(&mut self.incoming).poll_frame(cx));
        if let Some(Ok(frame)) = &next
            && let Some(data) = frame.data_ref().filter(|data| !data.is_empty())
        {
            let read = self.offset + FRAME_HEAD + data.len();
            self.offset = read % STRETCH;
            let shared = &mut *self.unread.0.lock();
            let Count { frames, buffers } = shared.unread;
            shared.set(frames.saturating_sub(1), buffers.saturating_sub(read / STRETCH)).ok();
        }
        Poll::Ready(next.map(|frame| frame.map_err(BodyError::other)))
    }

    fn is_end_stream(&self) -> bool {
        self.incoming.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.incoming.size_hint()
    }
}

impl Drop for Counted {
    /// The frames of a cancelled request are still there.
    fn drop(&mut self) {
        while let Some(Some(Ok(_))) = self.frame().now_or_never() {}
    }
}

pub struct Counting<S> {
    stream: S,
    unread: H2Buffers,
    head: Vec<u8>,
    to_skip: usize,
    /// Where in the present stretch the next frame starts.
    offset: usize,
    /// Those that have had data in it.
    streams: HashSet<[u8; 4]>,
}

impl<S> Counting<S> {
    /// Follows the connection through more of its bytes.
    fn data_frames(&mut self, mut bytes: &[u8]) -> Count {
        let mut count = Count::default();
        loop {
            let skipped = self.to_skip.min(bytes.len());
            let (head, rest) =
                bytes[skipped..].split_at((bytes.len() - skipped).min(FRAME_HEAD - self.head.len()));
            (self.to_skip, bytes) = (self.to_skip - skipped, rest);
            self.head.extend_from_slice(head);
            let [high, middle, low, kind, _, a, b, c, d] = self.head[..] else { return count };
            self.head.clear();
            self.to_skip = u32::from_be_bytes([0, high, middle, low]) as usize;
            let has_data = kind == DATA && self.to_skip > 0;
            count.frames += usize::from(has_data);
            count.buffers += usize::from(has_data && self.streams.insert([a, b, c, d]));
            self.offset += FRAME_HEAD + self.to_skip;
            if self.offset >= STRETCH {
                (self.offset, self.streams) = (self.offset % STRETCH, HashSet::new());
                // Reading gives back by the byte, so a stream pays for both stretches or could get back another's.
                count.buffers +=
                    usize::from(has_data && self.offset > 0 && self.streams.insert([a, b, c, d]));
            }
        }
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Counting<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buf.filled().len();
        ready!(Pin::new(&mut self.stream).poll_read(cx, buf))?;
        let count = self.data_frames(&buf.filled()[before..]);
        Poll::Ready(self.unread.arrived(count).map_err(io::Error::other))
    }
}

write_through!(Counting.stream);

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::quota::memory::Pool;

    #[test]
    fn a_stream_that_is_read_gets_back_none_of_the_charge_for_one_that_is_not() {
        let data = |stream: u8, size: u16| {
            [&[0][..], &size.to_be_bytes(), &[DATA, 0, 0, 0, 0, stream], &vec![0; size.into()]].concat()
        };
        let (read, unread) = ([data(1, 16_374), data(1, 16_384)].concat(), data(3, 1));
        let wire = [vec![0; PREFACE], [&read[..], &unread].concat().repeat(100)].concat();
        let (_, mut counting) = H2Buffers::of((), Pool::unlimited().empty());
        let given_back = 100 * read.len() / STRETCH;
        assert_eq!(counting.data_frames(&wire).buffers - given_back, 101);
    }

    proptest! {
        #![proptest_config(crate::seeded(200))]
        #[test]
        fn data_frames_are_counted_however_the_bytes_are_cut(
            frames in prop::collection::vec((0..3u8, 0..300u16), 0..20),
            cut in 1..700usize,
        ) {
            let mut wire = vec![0; PREFACE];
            for &(kind, size) in &frames {
                wire.extend([0].into_iter().chain(size.to_be_bytes()).chain([kind]));
                wire.resize(wire.len() + 5 + usize::from(size), 0);
            }
            let (_, mut counting) = H2Buffers::of((), Pool::unlimited().empty());
            let counted: usize = wire.chunks(cut).map(|bytes| counting.data_frames(bytes).frames).sum();
            prop_assert_eq!(counted, frames.iter().filter(|&&(kind, size)| kind == DATA && size > 0).count());
        }
    }
}
