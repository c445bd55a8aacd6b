//! Telling whether the process behind a reservation or a run is still alive.

use std::fs::{File, TryLockError};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::sql::Database;
use super::{Result, postgres};
use crate::base::crypto::new_id;

const RENEW_EVERY: Duration = Duration::from_secs(2);

pub struct Presence {
    pub id: String,
    proof: Proof,
}

enum Proof {
    /// On one machine, each holds a lock on a file of its own. The system drops the lock however the process
    /// dies, and, unlike a lease, it does not lapse while a laptop sleeps.
    Lock { directory: PathBuf, _lock: File },
    /// Across machines, each commit renews a lease.
    Lease { last_outage: Mutex<Option<Instant>> },
}

impl Presence {
    pub fn by_lock(state: &Path) -> std::io::Result<Self> {
        let (id, directory) = (new_id("proc"), state.join("processes"));
        std::fs::create_dir_all(&directory)?;
        let lock = File::create_new(directory.join(&id))?;
        lock.lock()?;
        Ok(Self { id, proof: Proof::Lock { directory, _lock: lock } })
    }

    pub fn by_lease() -> Self {
        Self { id: new_id("proc"), proof: Proof::Lease { last_outage: Mutex::default() } }
    }

    pub fn needs_renewal(&self, last_commit: Instant) -> bool {
        matches!(self.proof, Proof::Lease { .. }) && last_commit.elapsed() >= RENEW_EVERY
    }

    /// The outage may have hit other processes too, so they get time to renew their leases.
    pub fn note_outage(&self) {
        if let Proof::Lease { last_outage } = &self.proof {
            *last_outage.lock() = Some(Instant::now());
        }
    }

    /// In doubt a process counts as alive: its reservations then stay reserved, which is safe.
    pub fn has_died(&self, database: &mut dyn Database, id: &str) -> Result<bool> {
        match &self.proof {
            _ if id == self.id => Ok(false),
            Proof::Lock { directory, .. } => Ok(is_unlocked(&directory.join(id))),
            Proof::Lease { last_outage } => {
                let can_tell = last_outage.lock().is_none_or(|outage| outage.elapsed() >= postgres::LEASE);
                Ok(can_tell && postgres::has_lapsed(database, id)?)
            }
        }
    }

    pub fn withdraw(&self) {
        if let Proof::Lock { directory, .. } = &self.proof {
            std::fs::remove_file(directory.join(&self.id)).ok();
        }
    }
}

fn is_unlocked(path: &Path) -> bool {
    match File::open(path).map_err(TryLockError::Error).and_then(|file| file.try_lock_shared()) {
        Ok(()) => {
            std::fs::remove_file(path).ok();
            true
        }
        Err(TryLockError::Error(error)) => error.kind() == ErrorKind::NotFound,
        Err(TryLockError::WouldBlock) => false,
    }
}
