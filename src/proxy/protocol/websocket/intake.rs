//! Charging a run for the WebSocket messages that are read whole, from their first byte.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures_util::{Stream, StreamExt};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, ReadBuf};
use tokio_tungstenite::tungstenite::{Error, Message};

use crate::base::refusal::{Reason, Refusal};
use crate::base::stream::write_through;
use crate::base::text::byte_size;
use crate::proxy::body::buffer::MAX_BODY;
use crate::quota::memory::Allowance;

/// The longest header of a control frame.
const CONTROL_HEADER: usize = 6;

/// What one side of a socket has sent and Tollgate still holds.
#[derive(Clone)]
pub struct Intake(Arc<Mutex<Usage>>);

struct Usage {
    allowance: Allowance,
    /// The most that was held at once. A socket's buffers never shrink, so this stays charged until it closes.
    most: usize,
    /// Read, and not yet a whole message.
    arriving: usize,
    /// In messages that have not been passed on.
    waiting: usize,
    refusal: Option<Refusal>,
}

/// Keep it until the message has been passed on.
pub struct Waiting(Intake, usize);

impl Drop for Waiting {
    fn drop(&mut self) {
        self.0.0.lock().waiting -= self.1;
    }
}

impl Intake {
    pub fn new(allowance: Allowance) -> Self {
        Self(Arc::new(Mutex::new(Usage { allowance, most: 0, arriving: 0, waiting: 0, refusal: None })))
    }

    pub fn counting<T>(&self, stream: T) -> Counted<T> {
        Counted { stream, intake: self.clone() }
    }

    /// None once the socket has closed, failed or passed a limit.
    pub async fn next(
        &self,
        messages: &mut (impl Stream<Item = Result<Message, Error>> + Unpin),
    ) -> Option<(Message, Waiting)> {
        let next = messages.next().await?;
        let mut held = self.0.lock();
        if matches!(next, Err(Error::Capacity(_))) {
            let why = format!("A WebSocket message to or from this host may have {}.", byte_size(MAX_BODY));
            held.refusal = Some(Reason::TooLarge.because(why));
        }
        let message = next.ok()?;
        held.arriving = match message {
            Message::Text(_) | Message::Binary(_) => 0,
            // It may have come between the fragments of a message, which are still held.
            _ => held.arriving.saturating_sub(message.len() + CONTROL_HEADER),
        };
        held.waiting += message.len();
        let waiting = Waiting(self.clone(), message.len());
        Some((message, waiting))
    }

    /// The limit that ended the reading, if one did.
    pub fn refusal(&self) -> Option<Refusal> {
        self.0.lock().refusal.take()
    }

    fn add(&self, bytes: usize) -> io::Result<()> {
        let held = &mut *self.0.lock();
        held.arriving += bytes;
        let more = (held.arriving + held.waiting).saturating_sub(held.most);
        if more > 0
            && let Err(refusal) = held.allowance.grow(more)
        {
            held.refusal = Some(refusal);
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        held.most += more;
        Ok(())
    }
}

pub struct Counted<T> {
    stream: T,
    intake: Intake,
}

impl<T: AsyncRead + Unpin> AsyncRead for Counted<T> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buf.filled().len();
        ready!(Pin::new(&mut self.stream).poll_read(cx, buf))?;
        Poll::Ready(self.intake.add(buf.filled().len() - before))
    }
}

write_through!(Counted.stream);
