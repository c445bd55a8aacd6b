//! Audit records that wait in memory for the next commit.

use std::time::Duration;

use parking_lot::Mutex;

use super::chain::Entry;

/// With this many records waiting, new requests wait too.
pub const MAX_QUEUED: usize = 20_000;
/// How often they are committed, and other processes' signals are looked for.
pub const TICK: Duration = Duration::from_millis(20);

/// Makes a record off the request path, or withdraws it by returning None.
pub type Queued = Box<dyn FnOnce() -> Option<Entry> + Send>;

#[derive(Default)]
pub struct Backlog {
    queue: Mutex<Vec<Queued>>,
    later: Mutex<Vec<Queued>>,
}

impl Backlog {
    pub fn push(&self, entry: Queued) {
        self.queue.lock().push(entry);
    }

    pub fn push_later(&self, entry: Queued) {
        self.later.lock().push(entry);
    }

    pub fn len(&self) -> usize {
        self.queue.lock().len()
    }

    /// Lets the records that were to wait for a tick go with the next commit.
    pub fn tick(&self) {
        let later = std::mem::take(&mut *self.later.lock());
        let due: Vec<_> = later.into_iter().filter_map(|entry| entry()).collect();
        self.put_back(due);
    }

    /// The oldest, up to `most` of them.
    pub fn take(&self, most: usize) -> Vec<Entry> {
        let mut queue = self.queue.lock();
        let count = queue.len().min(most);
        let taken: Vec<_> = queue.drain(..count).collect();
        drop(queue);
        taken.into_iter().filter_map(|entry| entry()).collect()
    }

    /// For records whose commit has failed.
    pub fn put_back(&self, entries: Vec<Entry>) {
        if !entries.is_empty() {
            let entries = entries.into_iter().map(|entry| Box::new(move || Some(entry)) as Queued);
            self.queue.lock().splice(..0, entries);
        }
    }
}
