//! Waking tasks when something that they wait for changes in the store, whichever process changed it.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::watch;

use super::Result;
use super::sql::{Database, params};

/// A process that falls further behind than this wakes all its waiters instead.
const KEPT: i64 = 10_000;

#[derive(Default)]
pub struct Signals {
    topics: Mutex<HashMap<String, watch::Sender<()>>>,
}

/// Subscribe first and read the store second, so that no change falls between the two.
pub struct Subscription {
    signals: Arc<Signals>,
    topic: String,
    receiver: watch::Receiver<()>,
}

impl Subscription {
    pub async fn changed(&mut self) {
        // The sender lives as long as any subscription to it.
        self.receiver.changed().await.ok();
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let mut topics = self.signals.topics.lock();
        // Let go of the receiver under the lock, so that the last of several to leave knows that it is the last.
        self.receiver = watch::channel(()).1;
        if topics.get(&self.topic).is_some_and(watch::Sender::is_closed) {
            topics.remove(&self.topic);
        }
    }
}

impl Signals {
    pub fn subscribe(self: &Arc<Self>, topic: &str) -> Subscription {
        let receiver = self.topics.lock().entry(topic.to_owned()).or_default().subscribe();
        Subscription { signals: self.clone(), topic: topic.to_owned(), receiver }
    }

    pub fn has_subscriber(&self, topic: &str) -> bool {
        self.topics.lock().contains_key(topic)
    }

    /// After an outage. A standby that took over may lack the latest signals, and would use their numbers again.
    pub(super) fn start_over(&self, database: &mut dyn Database, seen: &mut i64) -> Result<()> {
        *seen = latest(database)?;
        self.topics.lock().values().for_each(|sender| sender.send_replace(()));
        Ok(())
    }

    /// Wakes the waiters of everything published after `seen`, and moves `seen` on.
    pub(super) fn deliver(&self, database: &mut dyn Database, seen: &mut i64) -> Result<()> {
        for mut row in
            database.query("SELECT seq, topic FROM signals WHERE seq > ?1 ORDER BY seq", params![*seen])?
        {
            let (seq, topic): (i64, String) = (row.take()?, row.take()?);
            let topics = self.topics.lock();
            if seq == *seen + 1 {
                topics.get(&topic).into_iter().for_each(|sender| sender.send_replace(()));
            } else {
                topics.values().for_each(|sender| sender.send_replace(()));
            }
            *seen = seq;
        }
        Ok(())
    }
}

pub(super) fn latest(database: &mut dyn Database) -> Result<i64> {
    database
        .query("SELECT COALESCE(MAX(seq), 0) FROM signals", &[])?
        .pop()
        .map_or(Ok(0), |mut row| row.take())
}

pub(super) fn publish(database: &mut dyn Database, topic: &str) -> Result<()> {
    let seq = latest(database)? + 1;
    database.defer("INSERT INTO signals VALUES (?1, ?2)", params![seq, topic])?;
    database.execute("DELETE FROM signals WHERE seq <= ?1", params![seq - KEPT]).map(drop)
}
