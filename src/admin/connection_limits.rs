//! Limits the admin listener's connections. When all are in use, unauthenticated ones are evicted, so that they cannot
//! shut out approvers and health checks.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::CancellationToken;

use super::auth::rate_limit::network;

/// How long a new connection is safe from eviction, so that it has time to authenticate even during a flood from behind
/// the same load balancer.
const GRACE: Duration = Duration::from_millis(250);

pub struct ConnectionLimits {
    all: usize,
    free: Arc<Semaphore>,
    arrivals: AtomicU64,
    /// In order of arrival.
    unauthenticated: Mutex<BTreeMap<u64, Unauthenticated>>,
}

struct Unauthenticated {
    network: IpAddr,
    since: Instant,
    evicted: CancellationToken,
}

pub struct AdminConnection {
    limits: Arc<ConnectionLimits>,
    arrival: u64,
    /// Cancelled when the connection must close.
    pub evicted: CancellationToken,
    /// Whether the connection may carry more than one request. False once half the slots are taken: each `tollgate run`
    /// polls for as long as it lasts, and many of them must not shut out health probes.
    pub keep_alive_allowed: bool,
    _permit: OwnedSemaphorePermit,
}

impl ConnectionLimits {
    pub fn new(all: usize) -> Arc<Self> {
        let free = Semaphore::new(all).into();
        Arc::new(Self { all, free, arrivals: AtomicU64::new(0), unauthenticated: Mutex::default() })
    }

    /// Waits for a free slot, evicting an unauthenticated connection if there is none.
    pub async fn take(self: &Arc<Self>, peer: IpAddr) -> Arc<AdminConnection> {
        let permit = loop {
            let wait = if self.free.available_permits() == 0 { self.make_room() } else { GRACE };
            if let Ok(Ok(permit)) = tokio::time::timeout(wait, self.free.clone().acquire_owned()).await {
                break permit;
            }
        };
        let (arrival, evicted) = (self.arrivals.fetch_add(1, Relaxed), CancellationToken::new());
        let entry =
            Unauthenticated { network: network(peer), since: Instant::now(), evicted: evicted.clone() };
        self.unauthenticated.lock().insert(arrival, entry);
        let keep_alive_allowed = self.free.available_permits() >= self.all / 2;
        Arc::new(AdminConnection {
            limits: self.clone(),
            arrival,
            evicted,
            keep_alive_allowed,
            _permit: permit,
        })
    }

    /// Evicts the oldest unauthenticated connection of the address that has the most, once its grace period is over.
    /// Returns how long to wait before trying again.
    fn make_room(&self) -> Duration {
        let (unauthenticated, mut counts) = (self.unauthenticated.lock(), HashMap::<IpAddr, usize>::new());
        unauthenticated.values().for_each(|entry| *counts.entry(entry.network).or_default() += 1);
        let Some(chosen) = unauthenticated.values().min_by_key(|entry| Reverse(counts.get(&entry.network)))
        else {
            return GRACE;
        };
        GRACE.checked_sub(chosen.since.elapsed()).unwrap_or_else(|| {
            chosen.evicted.cancel();
            GRACE
        })
    }
}

impl AdminConnection {
    /// Marks the connection as authenticated, so that it is never evicted.
    pub fn keep(&self) {
        self.limits.unauthenticated.lock().remove(&self.arrival);
    }
}

impl Drop for AdminConnection {
    fn drop(&mut self) {
        self.limits.unauthenticated.lock().remove(&self.arrival);
    }
}
