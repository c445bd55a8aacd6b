//! The two terminals: the person's own, and the pty that the agent gets in its place.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{Mode, OFlags};
use rustix::process::{self, Signal};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, LocalModes, OptionalActions, Termios};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::typing::LineTracker;

pub const CTRL_C: u8 = 0x03;
pub const CTRL_D: u8 = 0x04;
pub const CTRL_Z: u8 = 0x1a;
const CHUNK: usize = 16 << 10;
const OPEN: OFlags = OFlags::RDWR.union(OFlags::NOCTTY).union(OFlags::CLOEXEC);

#[allow(
    deprecated,
    reason = "it is unsound only for a descriptor that can be closed meanwhile; this one is owned"
)]
fn watched(device: OwnedFd) -> io::Result<AsyncFd<OwnedFd>> {
    AsyncFd::new(device)
}

async fn read(device: &AsyncFd<OwnedFd>) -> io::Result<Vec<u8>> {
    device.async_io(Interest::READABLE, read_now).await
}

fn read_now(device: &OwnedFd) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; CHUNK];
    let length = rustix::io::read(device, &mut bytes)?;
    bytes.truncate(length);
    if length == 0 { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(bytes) }
}

async fn write_some(device: &AsyncFd<OwnedFd>, bytes: &[u8]) -> io::Result<usize> {
    device.async_io(Interest::WRITABLE, |device| Ok(rustix::io::write(device, bytes)?)).await
}

/// The person's terminal. Dropping it puts its modes back.
pub struct Terminal {
    device: AsyncFd<OwnedFd>,
    /// The modes that it had, while it is raw.
    found: Option<Termios>,
    /// Whether another program, such as the `tee` of a pipeline, writes to it too.
    pub is_shared: bool,
    line: parking_lot::Mutex<LineTracker>,
}

impl Terminal {
    /// Opens it anew: making `stream` itself non-blocking would change it for the shell as well.
    pub fn open(stream: BorrowedFd<'_>) -> io::Result<Self> {
        let flags = OPEN | OFlags::NONBLOCK;
        let device = termios::ttyname(stream, Vec::new())
            .and_then(|name| rustix::fs::open(name, flags, Mode::empty()))
            .or_else(|_| rustix::fs::open("/dev/tty", flags, Mode::empty()))?;
        Ok(Self { device: watched(device)?, found: None, is_shared: false, line: Default::default() })
    }

    pub fn is_in_background(&self) -> bool {
        termios::tcgetpgrp(&self.device).is_ok_and(|group| group != process::getpgrp())
    }

    pub fn is_raw(&self) -> bool {
        self.found.is_some()
    }

    /// Takes every key as it is typed, with no echo.
    pub fn make_raw(&mut self) -> io::Result<()> {
        let found = self.found.clone().map_or_else(|| termios::tcgetattr(&self.device), Ok)?;
        let mut raw = found.clone();
        raw.make_raw();
        if self.is_shared {
            raw.output_modes = found.output_modes;
        }
        termios::tcsetattr(&self.device, OptionalActions::Now, &raw)?;
        self.found = Some(found);
        Ok(())
    }

    pub fn restore(&mut self) {
        if let Some(found) = self.found.take().filter(|_| !self.is_in_background()) {
            termios::tcsetattr(&self.device, OptionalActions::Now, &found).ok();
        }
    }

    /// Does what Ctrl-Z would have done, and returns once the shell has continued this job.
    pub fn suspend(&mut self) {
        self.restore();
        process::kill_current_process_group(Signal::TSTP).ok();
    }

    /// Columns and rows.
    pub fn size(&self) -> (usize, usize) {
        let size = termios::tcgetwinsize(&self.device).ok().filter(|size| size.ws_col > 0);
        size.map_or((80, 24), |size| (size.ws_col.into(), size.ws_row.into()))
    }

    pub async fn read(&self) -> io::Result<Vec<u8>> {
        read(&self.device).await.inspect(|keys| self.line.lock().follow(keys))
    }

    /// Whether what has been read so far ends in an unfinished line.
    pub fn is_mid_line(&self) -> bool {
        self.line.lock().is_mid_line()
    }

    pub async fn write(&self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            bytes = &bytes[write_some(&self.device, bytes).await?..];
        }
        Ok(())
    }

    /// Writes Tollgate's own text, whose lines must start at the margin in raw mode too.
    pub async fn say(&self, text: &str) -> io::Result<()> {
        self.write(text.replace('\n', "\r\n").as_bytes()).await
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        self.restore();
    }
}

pub struct Pty {
    ours: AsyncFd<OwnedFd>,
    /// Kept open, so that reading our end does not fail while the agent has its own closed.
    theirs: OwnedFd,
}

impl Pty {
    /// With the modes and size of `terminal`.
    pub fn like(terminal: &Terminal) -> io::Result<Self> {
        let ours = pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY)?;
        rustix::io::fcntl_setfd(&ours, rustix::io::FdFlags::CLOEXEC)?;
        pty::grantpt(&ours)?;
        pty::unlockpt(&ours)?;
        let theirs = rustix::fs::open(pty::ptsname(&ours, Vec::new())?, OPEN, Mode::empty())?;
        termios::tcsetattr(&theirs, OptionalActions::Now, &termios::tcgetattr(&terminal.device)?)?;
        rustix::io::ioctl_fionbio(&ours, true)?;
        let pty = Self { ours: watched(ours)?, theirs };
        pty.fit(terminal);
        Ok(pty)
    }

    pub fn agents_end(&self) -> BorrowedFd<'_> {
        self.theirs.as_fd()
    }

    pub fn fit(&self, terminal: &Terminal) {
        termios::tcgetwinsize(&terminal.device).and_then(|size| termios::tcsetwinsize(&self.ours, size)).ok();
    }

    /// Full-screen programs draw themselves anew on this signal.
    pub fn ask_to_redraw(&self) {
        let group = termios::tcgetpgrp(&self.ours);
        group.and_then(|group| process::kill_process_group(group, Signal::WINCH)).ok();
    }

    pub fn is_raw(&self) -> bool {
        termios::tcgetattr(&self.ours).is_ok_and(|modes| !modes.local_modes.contains(LocalModes::ICANON))
    }

    pub async fn read(&self) -> io::Result<Vec<u8>> {
        read(&self.ours).await
    }

    /// What has been written already, up to far more than a pty holds.
    pub fn unread(&self) -> Vec<u8> {
        std::iter::from_fn(|| read_now(self.ours.get_ref()).ok()).take(64).flatten().collect()
    }

    pub async fn write_some(&self, bytes: &[u8]) -> io::Result<usize> {
        write_some(&self.ours, bytes).await
    }
}
