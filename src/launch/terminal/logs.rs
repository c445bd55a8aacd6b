//! Tollgate's log lines, which wait their turn while the terminal is being relayed.

use std::io::{self, Write};

use parking_lot::Mutex;
use tokio::sync::mpsc;
use tracing_subscriber::fmt::MakeWriter;

use crate::approval::WAITING_HINT;

/// More lines than this, behind a question or a full-screen program, are dropped.
const MAX_WAITING: usize = 1000;

static DIVERTED: Mutex<Option<mpsc::Sender<String>>> = Mutex::new(None);

/// Standard error, unless it is diverted.
#[derive(Default)]
pub struct Writer {
    is_hint: bool,
}

impl MakeWriter<'_> for Writer {
    type Writer = Self;

    fn make_writer(&self) -> Self {
        Self::default()
    }

    fn make_writer_for(&self, event: &tracing::Metadata<'_>) -> Self {
        Self { is_hint: event.target() == WAITING_HINT }
    }
}

impl Write for Writer {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let diverted = DIVERTED.lock().clone().filter(|sender| !sender.is_closed());
        let Some(sender) = diverted else { return io::stderr().write(line) };
        if !self.is_hint {
            sender.try_send(String::from_utf8_lossy(line).into_owned()).ok();
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        io::stderr().flush()
    }
}

/// Takes the lines that would go to a terminal, until the receiver is closed.
pub(super) fn divert() -> mpsc::Receiver<String> {
    let (sender, receiver) = mpsc::channel(MAX_WAITING);
    *DIVERTED.lock() = io::IsTerminal::is_terminal(&io::stderr()).then_some(sender);
    receiver
}
