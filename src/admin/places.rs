//! Sharing out the admin listener's connections. A caller that has shown no credential keeps its place only until
//! it is needed, so that strangers cannot shut out approvers and health checks.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::CancellationToken;

use super::failures::network;

/// The time that a caller has to show its credential, however many come after it. So a burst of honest callers
/// waits its turn, and a flood from behind the same load balancer does not push them out.
const GRACE: Duration = Duration::from_millis(250);

pub struct Places {
    all: usize,
    free: Arc<Semaphore>,
    arrivals: AtomicU64,
    /// In order of arrival.
    strangers: Mutex<BTreeMap<u64, Stranger>>,
}

struct Stranger {
    network: IpAddr,
    since: Instant,
    evicted: CancellationToken,
}

pub struct Place {
    places: Arc<Places>,
    arrival: u64,
    /// Cancelled when the connection must close.
    pub evicted: CancellationToken,
    /// Whether the connection may carry more than one request. Each `tollgate run` polls for as long as it lasts,
    /// and enough of them must not shut out the probes.
    pub may_stay: bool,
    _permit: OwnedSemaphorePermit,
}

impl Places {
    pub fn new(all: usize) -> Arc<Self> {
        let free = Semaphore::new(all).into();
        Arc::new(Self { all, free, arrivals: AtomicU64::new(0), strangers: Mutex::default() })
    }

    /// Waits until a place is free, or a stranger has given one up.
    pub async fn take(self: &Arc<Self>, peer: IpAddr) -> Arc<Place> {
        let permit = loop {
            let wait = if self.free.available_permits() == 0 { self.make_room() } else { GRACE };
            if let Ok(Ok(permit)) = tokio::time::timeout(wait, self.free.clone().acquire_owned()).await {
                break permit;
            }
        };
        let (arrival, evicted) = (self.arrivals.fetch_add(1, Relaxed), CancellationToken::new());
        let stranger = Stranger { network: network(peer), since: Instant::now(), evicted: evicted.clone() };
        self.strangers.lock().insert(arrival, stranger);
        let may_stay = self.free.available_permits() >= self.all / 2;
        Arc::new(Place { places: self.clone(), arrival, evicted, may_stay, _permit: permit })
    }

    /// Evicts the oldest stranger of the address that has the most, once its grace is over. Returns when to
    /// try again.
    fn make_room(&self) -> Duration {
        let (strangers, mut counts) = (self.strangers.lock(), HashMap::<IpAddr, usize>::new());
        strangers.values().for_each(|stranger| *counts.entry(stranger.network).or_default() += 1);
        let Some(chosen) = strangers.values().min_by_key(|stranger| Reverse(counts.get(&stranger.network)))
        else {
            return GRACE;
        };
        GRACE.checked_sub(chosen.since.elapsed()).unwrap_or_else(|| {
            chosen.evicted.cancel();
            GRACE
        })
    }
}

impl Place {
    /// For a caller that has shown a credential. Nobody can take its place away.
    pub fn keep(&self) {
        self.places.strangers.lock().remove(&self.arrival);
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.places.strangers.lock().remove(&self.arrival);
    }
}
