//! Output into a pipeline. It may end on the terminal, as with `| tee log`, so it pauses for a question too.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::BorrowedFd;
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rustix::fs::{FileType, fstat};
use tokio::task::JoinHandle;

#[derive(Default)]
pub struct Pipes {
    is_paused: Arc<AtomicBool>,
    /// Each by the inode of the pipe that it feeds, so that `2>&1` stays one stream in one order.
    inlets: Vec<(u64, io::PipeWriter)>,
    copiers: Vec<JoinHandle<io::Result<()>>>,
}

impl Pipes {
    /// What the agent gets in place of `stream`, if that is a pipe.
    pub fn interpose(&mut self, stream: BorrowedFd<'_>) -> io::Result<Option<Stdio>> {
        let is_pipe = FileType::from_raw_mode(fstat(stream)?.st_mode) == FileType::Fifo;
        is_pipe.then(|| self.feed(stream)).transpose()
    }

    /// A pipe whose contents are copied to `stream`.
    pub fn feed(&mut self, stream: BorrowedFd<'_>) -> io::Result<Stdio> {
        let found = fstat(stream)?;
        if let Some((_, inlet)) = self.inlets.iter().find(|(inode, _)| *inode == found.st_ino) {
            return Ok(inlet.try_clone()?.into());
        }
        let (mut from, inlet) = io::pipe()?;
        let (mut to, is_paused) = (File::from(stream.try_clone_to_owned()?), self.is_paused.clone());
        self.copiers.push(tokio::task::spawn_blocking(move || {
            let mut chunk = [0; 16 << 10];
            while let length @ 1.. = from.read(&mut chunk)? {
                while is_paused.load(Ordering::Relaxed) {
                    std::thread::sleep(Duration::from_millis(20));
                }
                to.write_all(&chunk[..length])?;
            }
            Ok(())
        }));
        self.inlets.push((found.st_ino, inlet.try_clone()?));
        Ok(inlet.into())
    }

    pub fn is_empty(&self) -> bool {
        self.copiers.is_empty()
    }

    pub fn pause(&self, is_paused: bool) {
        self.is_paused.store(is_paused, Ordering::Relaxed);
    }

    /// Returns once all that the agent wrote has been passed on.
    pub async fn finish(mut self) {
        self.pause(false);
        self.inlets.clear();
        for copier in self.copiers {
            copier.await.ok();
        }
    }
}
