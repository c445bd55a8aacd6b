//! Waking tasks when something that they wait for changes in the store, whichever process changed it.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::watch;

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

    pub(super) fn wake(&self, topic: &str) {
        self.topics.lock().get(topic).into_iter().for_each(|sender| sender.send_replace(()));
    }

    /// For when signals may have been missed.
    pub(super) fn wake_all(&self) {
        self.topics.lock().values().for_each(|sender| sender.send_replace(()));
    }
}
