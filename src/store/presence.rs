//! Telling whether the process behind a reservation or a run is still alive.

use std::fs::{File, TryLockError};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::sql::{Row, params};
use super::{Result, Tx};
use crate::base::crypto::new_id;

/// With PostgreSQL, a process that has not renewed its lease for this long counts as dead.
const LEASE: Duration = Duration::from_secs(15);

pub struct Presence {
    pub id: String,
    proof: Proof,
}

enum Proof {
    /// On one machine, each holds a lock on a file of its own. The system drops the lock however the process
    /// dies, and, unlike a lease, it does not lapse while a laptop sleeps.
    Lock { directory: PathBuf, _lock: File },
    /// Across machines, each renews a lease in the database.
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

    /// The outage may have hit other processes too, so they get time to renew their leases.
    pub fn note_outage(&self) {
        if let Proof::Lease { last_outage } = &self.proof {
            *last_outage.lock() = Some(Instant::now());
        }
    }

    pub fn withdraw(&self) {
        if let Proof::Lock { directory, .. } = &self.proof {
            std::fs::remove_file(directory.join(&self.id)).ok();
        }
    }
}

impl Tx<'_> {
    /// Those of these processes that have died. In doubt one counts as alive: its reservations then stay reserved,
    /// which is safe.
    pub fn dead(&mut self, mut processes: Vec<String>) -> Result<Vec<String>> {
        processes.retain(|id| id != self.process);
        match &self.presence.proof {
            Proof::Lock { directory, .. } => processes.retain(|id| is_unlocked(&directory.join(id))),
            Proof::Lease { last_outage } => {
                if processes.is_empty() || last_outage.lock().is_some_and(|outage| outage.elapsed() < LEASE) {
                    return Ok(Vec::new());
                }
                // After a restart of the server, each gets a whole new lease.
                let sql =
                    "SELECT id FROM processes WHERE id = ANY (string_to_array(?1, ' ')) AND has_left = 0
                           AND GREATEST(seen_at, tollgate_millis(pg_postmaster_start_time()))
                               > tollgate_millis(clock_timestamp()) - ?2";
                let alive: Vec<String> =
                    self.all(sql, params![processes.join(" "), (LEASE.as_millis() as i64)], Row::take)?;
                processes.retain(|id| !alive.contains(id));
            }
        }
        Ok(processes)
    }

    /// Gives up this process's lease.
    pub(super) fn leave(&mut self) -> Result<()> {
        let process = self.process;
        self.defer("UPDATE processes SET has_left = 1 WHERE id = ?1", params![process])
    }

    /// The living process that has a duty.
    pub(super) fn holder_of(&mut self, duty: &str) -> Result<Option<String>> {
        let holder: Option<String> =
            self.value("SELECT process FROM duties WHERE name = ?1", params![duty])?;
        let is_alive = self.dead(holder.iter().cloned().collect())?.is_empty();
        Ok(holder.filter(|_| is_alive))
    }

    /// Returns whether this process has the duty now.
    pub(super) fn take_duty(&mut self, duty: &str) -> Result<bool> {
        let process = self.process;
        if let Some(holder) = self.holder_of(duty)? {
            return Ok(holder == process);
        }
        let sql = "INSERT INTO duties VALUES (?1, ?2) ON CONFLICT (name) DO UPDATE SET process = ?2";
        self.defer(sql, params![duty, process]).map(|()| true)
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
