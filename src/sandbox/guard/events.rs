//! Hearing of changes at once, through inotify. It may miss some, and the sweeps find those.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io::{self, PipeReader};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};

use super::Event;
use crate::sandbox::survey::{Area, Survey};

/// The kernel's limit is for each user, and an editor needs its share.
const MAX_WATCHES: usize = 4096;
/// Of those, this many are kept for the directories that appear during the run.
const KEPT_FOR_NEW: usize = 1024;
const MAX_BATCH: usize = 4096;

pub struct Events {
    /// None if the user has used up their instances.
    inotify: Option<OwnedFd>,
    watched: HashMap<i32, PathBuf>,
}

impl Events {
    pub fn new() -> Self {
        Self {
            inotify: inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok(),
            watched: HashMap::new(),
        }
    }

    /// Returns those of the newly watched directories that may have changed since they were listed.
    pub fn watch(&mut self, mut directories: Vec<PathBuf>, survey: &Survey) -> Vec<PathBuf> {
        let Some(inotify) = &self.inotify else { return Vec::new() };
        let flags = WatchFlags::CREATE | WatchFlags::MOVED_TO | WatchFlags::CLOSE_WRITE;
        let limit = if self.watched.is_empty() { MAX_WATCHES - KEPT_FOR_NEW } else { MAX_WATCHES };
        let is_packages = |path: &PathBuf| {
            survey.get(path).is_none_or(|it| it.area == Area::Dependencies && !it.is_git_directory)
        };
        directories.retain(|path| !is_packages(path));
        directories.sort_by_cached_key(|path| path.components().count());
        directories.truncate(limit.saturating_sub(self.watched.len()));
        directories.retain(|path| {
            let added =
                inotify::add_watch(inotify, path, flags | WatchFlags::ONLYDIR | WatchFlags::DONT_FOLLOW);
            added.is_ok_and(|id| self.watched.insert(id, path.clone()).as_ref() != Some(path))
                && survey.get(path).is_some_and(|listing| listing.is_out_of_date(path))
        });
        directories
    }

    /// None once `stopped` is closed.
    pub fn wait(&mut self, stopped: &PipeReader, patience: Duration) -> io::Result<Option<Vec<Event>>> {
        let fds = [stopped.as_fd()].into_iter().chain(self.inotify.as_ref().map(AsFd::as_fd));
        let mut fds: Vec<_> = fds.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        rustix::io::retry_on_intr(|| poll(&mut fds, Timespec::try_from(patience).ok().as_ref()))?;
        if fds.first().is_some_and(|stopped| !stopped.revents().is_empty()) {
            return Ok(None);
        }
        let (mut batch, mut space) = (Vec::new(), [MaybeUninit::uninit(); 16 << 10]);
        let Some(inotify) = &self.inotify else { return Ok(Some(batch)) };
        let mut reader = inotify::Reader::new(inotify, &mut space);
        while (batch.len() < MAX_BATCH || !reader.is_buffer_empty())
            && let Ok(event) = reader.next()
        {
            if event.events().contains(ReadFlags::IGNORED) {
                self.watched.remove(&event.wd());
            } else if let Some((directory, name)) = self.watched.get(&event.wd()).zip(event.file_name()) {
                let (name, is_directory) =
                    (OsStr::from_bytes(name.to_bytes()), event.events().contains(ReadFlags::ISDIR));
                batch.push(Event { directory: directory.clone(), name: name.to_owned(), is_directory });
            }
        }
        Ok(Some(batch))
    }
}

impl Drop for Events {
    /// The kernel takes milliseconds to close it, which the end of the run need not wait for.
    fn drop(&mut self) {
        let inotify = self.inotify.take();
        std::thread::Builder::new().spawn(move || drop(inotify)).ok();
    }
}
