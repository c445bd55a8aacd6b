//! Telling whether the process behind a reservation or a run is still alive.
//!
//! Each holds a lock on a file of its own. The system drops the lock however the process dies, and, unlike a
//! heartbeat, it does not lapse while a laptop sleeps.

use std::fs::{File, TryLockError};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use crate::base::crypto::new_id;

pub struct Presence {
    pub id: String,
    directory: PathBuf,
    _lock: File,
}

impl Presence {
    pub fn announce(state: &Path) -> std::io::Result<Self> {
        let (id, directory) = (new_id("proc"), state.join("processes"));
        std::fs::create_dir_all(&directory)?;
        let lock = File::create_new(directory.join(&id))?;
        lock.lock()?;
        Ok(Self { id, directory, _lock: lock })
    }

    /// In doubt a process counts as alive: its reservations then stay reserved, which is safe.
    pub fn has_died(&self, id: &str) -> bool {
        let path = self.directory.join(id);
        match File::open(&path).map_err(TryLockError::Error).and_then(|file| file.try_lock_shared()) {
            Ok(()) => {
                std::fs::remove_file(&path).ok();
                true
            }
            Err(TryLockError::Error(error)) => error.kind() == ErrorKind::NotFound,
            Err(TryLockError::WouldBlock) => false,
        }
    }

    pub fn withdraw(&self) {
        std::fs::remove_file(self.directory.join(&self.id)).ok();
    }
}
