//! Audit records that wait in memory for the next commit.

use std::time::Duration;

use parking_lot::Mutex;

use super::chain::Entry;

/// With this many records waiting, new requests wait too.
pub const MAX_QUEUED: usize = 20_000;
/// How often they are committed, and other processes' signals are looked for.
pub const TICK: Duration = Duration::from_millis(20);

/// Makes a record at the next tick, or withdraws it by returning None.
pub type Deferred = Box<dyn FnOnce() -> Option<Entry> + Send>;

#[derive(Default)]
pub struct Backlog {
    queue: Mutex<Vec<Entry>>,
    later: Mutex<Vec<Deferred>>,
}

impl Backlog {
    pub fn push(&self, entry: Entry) {
        self.queue.lock().push(entry);
    }

    pub fn push_later(&self, entry: Deferred) {
        self.later.lock().push(entry);
    }

    pub fn len(&self) -> usize {
        self.queue.lock().len()
    }

    /// Lets the records that were to wait for a tick go with the next commit.
    pub fn tick(&self) {
        let later = std::mem::take(&mut *self.later.lock());
        self.put_back(later.into_iter().filter_map(|entry| entry()).collect());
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
