//! Audit records that wait in memory for the next commit.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::chain::Entry;

/// With this many records waiting, new requests wait too.
pub const MAX_QUEUED: usize = 20_000;
/// How often they are committed, and other processes' signals are looked for.
pub const TICK: Duration = Duration::from_millis(20);

/// Makes a record at the next tick.
type MakeEntry = Box<dyn FnOnce() -> Entry + Send>;

#[derive(Default)]
pub struct Backlog {
    queue: Mutex<Vec<Entry>>,
    later: Arc<Mutex<Later>>,
}

#[derive(Default)]
struct Later {
    by_number: BTreeMap<u64, MakeEntry>,
    last_number: u64,
}

/// A record that is logged at the next tick, unless this is dropped first.
pub struct Deferred {
    later: Arc<Mutex<Later>>,
    number: u64,
}

impl Drop for Deferred {
    fn drop(&mut self) {
        self.later.lock().by_number.remove(&self.number);
    }
}

impl Backlog {
    pub fn push(&self, entry: Entry) {
        self.queue.lock().push(entry);
    }

    pub fn push_later(&self, entry: MakeEntry) -> Deferred {
        let Later { by_number, last_number } = &mut *self.later.lock();
        *last_number += 1;
        by_number.insert(*last_number, entry);
        Deferred { later: self.later.clone(), number: *last_number }
    }

    pub fn len(&self) -> usize {
        self.queue.lock().len()
    }

    /// Lets the records that were to wait for a tick go with the next commit.
    pub fn tick(&self) {
        let later = std::mem::take(&mut self.later.lock().by_number);
        self.put_back(later.into_values().map(|entry| entry()).collect());
    }

    /// The oldest, up to `most` of them.
    pub fn take(&self, most: usize) -> Vec<Entry> {
        let mut queue = self.queue.lock();
        let count = queue.len().min(most);
        queue.drain(..count).collect()
    }

    /// For records whose commit has failed.
    pub fn put_back(&self, entries: Vec<Entry>) {
        self.queue.lock().splice(..0, entries);
    }
}
