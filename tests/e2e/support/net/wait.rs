//! Waiting for things to happen, without sleeping for a guessed time.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

/// Only a hung test waits this long, so it can be generous to a loaded machine.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// Awaits `future`, and fails the test if it hangs.
pub async fn patiently<T>(what: &str, future: impl Future<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, future).await.unwrap_or_else(|_| panic!("gave up waiting for {what}"))
}

/// Polls `probe` until it finds something.
pub async fn eventually<T>(what: &str, mut probe: impl AsyncFnMut() -> Option<T>) -> T {
    patiently(what, async {
        loop {
            if let Some(found) = probe().await {
                return found;
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    })
    .await
}

/// Polls `condition` until it holds.
pub async fn until(what: &str, mut condition: impl FnMut() -> bool) {
    eventually(what, async || condition().then_some(())).await;
}

/// A list that a background task appends to and a test reads.
#[derive(Clone)]
pub struct Journal<T>(Arc<Mutex<Vec<T>>>);

impl<T> Default for Journal<T> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<T: Clone> Journal<T> {
    pub fn push(&self, entry: T) {
        self.0.lock().push(entry);
    }

    pub fn all(&self) -> Vec<T> {
        self.0.lock().clone()
    }
}
