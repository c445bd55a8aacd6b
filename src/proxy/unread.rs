//! Charging a run for what an HTTP/2 client has sent and no request has read yet.
//!
//! Flow control bounds those bytes but not their memory: a frame of one byte keeps a whole read buffer alive.
//! So the frames are counted, as they arrive and as they are read.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use http_body::Body as _;
use hyper::body::Incoming;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, ReadBuf};

use crate::base::body::{self, Body};
use crate::base::memory::Allowance;
use crate::base::refusal::Refusal;
use crate::base::stream::write_through;

/// RFC 9113, sections 3.4, 4.1 and 6.1.
const PREFACE: usize = 24;
const FRAME_HEAD: usize = 9;
const DATA: u8 = 0;
const PER_FRAME: usize = 20 << 10;
/// A frame's place in a table that never shrinks.
const PER_PLACE: usize = 256;
/// A frame this old has reached its request, if it ever will.
const SETTLED: Duration = Duration::from_secs(1);
/// Those of the connection, its service and whoever serves it. Every other belongs to a body.
const OWN_HANDLES: usize = 3;

#[derive(Clone)]
pub struct Unread(Arc<Mutex<Frames>>);

struct Frames {
    unread: usize,
    most: usize,
    /// Those that have arrived since `since`.
    recent: usize,
    since: Instant,
    allowance: Allowance,
    refusal: Option<Refusal>,
}

impl Frames {
    fn set(&mut self, unread: usize) -> Result<(), Refusal> {
        (self.unread, self.most) = (unread, self.most.max(unread));
        let resized = self.allowance.resize(self.unread * PER_FRAME + self.most * PER_PLACE);
        resized.inspect_err(|refusal| self.refusal = Some(refusal.clone()))
    }
}

impl Unread {
    /// Returns the connection, wrapped so that its frames are counted.
    pub fn of<S>(stream: S, allowance: Allowance) -> (Self, Counting<S>) {
        let frames =
            Frames { unread: 0, most: 0, recent: 0, since: Instant::now(), allowance, refusal: None };
        let unread = Self(Arc::new(Mutex::new(frames)));
        (unread.clone(), Counting { stream, unread, head: Vec::new(), to_skip: PREFACE })
    }

    pub fn body(&self, incoming: Incoming) -> Body {
        if incoming.is_end_stream() {
            return body::whole("");
        }
        let shared = self.clone();
        body::watched(body::incoming(incoming), move |data| {
            let frames = &mut *shared.0.lock();
            frames.set(frames.unread.saturating_sub(usize::from(data.is_some_and(|data| !data.is_empty()))))
        })
    }

    /// Why the connection was cut, if that was for its memory.
    pub fn refusal(&self) -> Option<Refusal> {
        self.0.lock().refusal.take()
    }

    fn arrived(&self, count: usize) -> Result<(), Refusal> {
        let frames = &mut *self.0.lock();
        // The frames of a cancelled request are dropped unseen. With no body left open, all old ones are such.
        let has_bodies = Arc::strong_count(&self.0) > OWN_HANDLES;
        if !has_bodies && frames.since.elapsed() > SETTLED {
            (frames.unread, frames.recent) = (frames.unread.min(frames.recent), 0);
            frames.since = Instant::now();
        }
        frames.recent += count;
        frames.set(frames.unread + count)
    }
}

pub struct Counting<S> {
    stream: S,
    unread: Unread,
    head: Vec<u8>,
    to_skip: usize,
}

impl<S> Counting<S> {
    /// Follows the connection through more of its bytes.
    fn data_frames(&mut self, mut bytes: &[u8]) -> usize {
        let mut count = 0;
        loop {
            let skipped = self.to_skip.min(bytes.len());
            let (head, rest) =
                bytes[skipped..].split_at((bytes.len() - skipped).min(FRAME_HEAD - self.head.len()));
            (self.to_skip, bytes) = (self.to_skip - skipped, rest);
            self.head.extend_from_slice(head);
            let [high, middle, low, kind, _, _, _, _, _] = self.head[..] else { return count };
            self.to_skip = u32::from_be_bytes([0, high, middle, low]) as usize;
            count += usize::from(kind == DATA && self.to_skip > 0);
            self.head.clear();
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
    use crate::base::memory::Pool;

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
            let (_, mut counting) = Unread::of((), Pool::unlimited().empty());
            let counted: usize = wire.chunks(cut).map(|bytes| counting.data_frames(bytes)).sum();
            prop_assert_eq!(counted, frames.iter().filter(|&&(kind, size)| kind == DATA && size > 0).count());
        }
    }
}
