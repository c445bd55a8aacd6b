//! A cache of fetched secrets. Each is renewed before it expires, and fetched once however many calls wait.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::base::clock::{Countdown, Timestamp};

/// A source that failed is not called again for this long, so that an agent's retries do not hammer it.
const FAILURE_BACKOFF: Duration = Duration::from_secs(2);

/// The least time between invalidations of one value, since an agent can provoke a rejection at will.
const MIN_INVALIDATION_INTERVAL: Duration = Duration::from_secs(30);

/// A value and its lifetime.
#[derive(Clone)]
pub struct Lease<V> {
    pub value: V,
    renew_at: Countdown,
    usable_until: Countdown,
}

impl<V> Lease<V> {
    pub fn lasting(value: V, life: Duration) -> Self {
        Self::until(value, Timestamp::now().after(life))
    }

    /// It is renewed in the last quarter of its life, and not sent at the very end, when it could expire on the way.
    pub fn until(value: V, expiry: Timestamp) -> Self {
        let life = expiry.remaining();
        let before_expiry =
            |part: u32, most: u64| Countdown::of(life - (life / part).min(Duration::from_secs(most)));
        Self { value, renew_at: before_expiry(4, 300), usable_until: before_expiry(10, 30) }
    }
}

/// The error is kept as text, since each waiter gets a copy.
type Outcome<V> = Result<V, String>;

struct Slot<V> {
    held: Option<Lease<V>>,
    /// The last fetch, which has no outcome while it is under way.
    fetch: watch::Receiver<Option<Outcome<V>>>,
    rest_until: Countdown,
    trusted_until: Countdown,
}

impl<V> Slot<V> {
    fn usable(&self) -> Option<&Lease<V>> {
        self.held.as_ref().filter(|lease| !lease.usable_until.has_passed())
    }

    fn is_busy(&self) -> bool {
        let is_fetching = self.fetch.borrow().is_none() && self.fetch.has_changed().is_ok();
        is_fetching || !self.rest_until.has_passed()
    }
}

pub struct Cache<K, V>(Arc<Mutex<HashMap<K, Slot<V>>>>);

impl<K, V> Default for Cache<K, V> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<K: Clone + Eq + Hash + Send + 'static, V: Clone + Send + Sync + 'static> Cache<K, V> {
    /// Waits only if there is no usable value. A fetch is a task of its own and outlives a caller who gives up:
    /// one that was cut off halfway could lose a rotated refresh token.
    pub async fn get<F>(&self, key: &K, fetch: impl FnOnce() -> F) -> Result<V>
    where
        F: Future<Output = Result<Lease<V>>> + Send + 'static,
    {
        let mut awaited = {
            let mut slots = self.0.lock();
            let slot = slots.get(key);
            let held = slot.and_then(Slot::usable).cloned();
            let is_due = held.as_ref().is_none_or(|lease| lease.renew_at.has_passed());
            let awaited = match slot {
                Some(slot) if !is_due || slot.is_busy() => slot.fetch.clone(),
                _ => {
                    let trusted_until = slot.map(|slot| slot.trusted_until).unwrap_or_default();
                    slots.retain(|_, slot| {
                        slot.usable().is_some() || slot.is_busy() || !slot.trusted_until.has_passed()
                    });
                    let (fetch, rest_until) = (self.start(key.clone(), fetch()), Countdown::default());
                    slots.insert(
                        key.clone(),
                        Slot { held: held.clone(), fetch: fetch.clone(), rest_until, trusted_until },
                    );
                    fetch
                }
            };
            if let Some(lease) = held {
                return Ok(lease.value);
            }
            awaited
        };
        let outcome = awaited.wait_for(Option::is_some).await.ok().and_then(|outcome| outcome.clone());
        outcome.unwrap_or_else(|| Err("fetching it was interrupted".into())).map_err(|why| anyhow!(why))
    }

    /// Drops a value that a server has turned down.
    pub fn invalidate(&self, key: &K) {
        if let Some(slot) = self.0.lock().get_mut(key).filter(|slot| slot.trusted_until.has_passed()) {
            (slot.held, slot.trusted_until) = (None, Countdown::of(MIN_INVALIDATION_INTERVAL));
        }
    }

    fn start(
        &self,
        key: K,
        fetch: impl Future<Output = Result<Lease<V>>> + Send + 'static,
    ) -> watch::Receiver<Option<Outcome<V>>> {
        let ((sender, receiver), slots) = (watch::channel(None), self.0.clone());
        tokio::spawn(async move {
            let fetched = fetch.await;
            let mut slots = slots.lock();
            if let Some(slot) = slots.get_mut(&key) {
                match &fetched {
                    Ok(lease) => slot.held = Some(lease.clone()),
                    Err(_) => slot.rest_until = Countdown::of(FAILURE_BACKOFF),
                }
            }
            sender.send_replace(Some(fetched.map(|lease| lease.value).map_err(|error| format!("{error:#}"))));
        });
        receiver
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);

    async fn get(cache: &Cache<(), u32>, fetched: Result<Lease<u32>>) -> Result<u32> {
        cache.get(&(), || std::future::ready(fetched)).await
    }

    fn due(value: u32) -> Result<Lease<u32>> {
        Ok(Lease { renew_at: Countdown::default(), ..Lease::lasting(value, HOUR) })
    }

    #[tokio::test]
    async fn a_value_that_is_due_is_used_while_the_next_is_fetched() {
        let cache = Cache::default();
        assert_eq!(get(&cache, due(1)).await.unwrap(), 1);
        assert_eq!(get(&cache, Ok(Lease::lasting(2, HOUR))).await.unwrap(), 1);
        tokio::task::yield_now().await;
        assert_eq!(get(&cache, due(3)).await.unwrap(), 2);
        tokio::task::yield_now().await;
        assert_eq!(get(&cache, due(3)).await.unwrap(), 2);
    }

    #[tokio::test]
    async fn a_failed_renewal_keeps_the_value_but_an_expired_one_is_never_used() {
        let cache = Cache::default();
        get(&cache, due(1)).await.unwrap();
        for _ in 0..2 {
            assert_eq!(get(&cache, Err(anyhow!("down"))).await.unwrap(), 1);
            tokio::task::yield_now().await;
        }
        let cache = Cache::default();
        get(&cache, Ok(Lease::lasting(1, Duration::ZERO))).await.unwrap();
        assert_eq!(get(&cache, Err(anyhow!("down"))).await.unwrap_err().to_string(), "down");
        assert_eq!(get(&cache, due(2)).await.unwrap_err().to_string(), "down", "the source rests");
    }
}
