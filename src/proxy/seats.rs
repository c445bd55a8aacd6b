//! Sharing out descriptors. Each client connection takes a seat, and so does each open request, for its
//! connection upstream. A run always leaves seats for others. A caller with no run has its seat only until it
//! is needed. A seat is also where a run starts to pay for the memory of a connection or a request.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::connection::MAX_HEAD;
use crate::base::memory::{Allowance, Memory, Pool};
use crate::base::refusal::{Reason, Refusal};
use crate::upstream::upstream_buffers::BufferAccount;

/// Where descriptors and memory are plenty.
const MAX_PER_RUN: usize = 20_000;
const MAX_STRANGERS: usize = 8192;
/// A run may hold this many times what is still free: seven eighths of all, if it is alone.
const GREED: usize = 7;
/// Evicted connections that have yet to close.
const MAX_LEAVING: usize = 8;
/// What a quiet connection takes, and an open request with its connection upstream.
const CONNECTION_BYTES: usize = 32 << 10;
const REQUEST_BYTES: usize = 48 << 10;
/// What copying both ways takes on top, once both sides have stalled.
pub const RELAY_BYTES: usize = 128 << 10;

pub struct Seats {
    all: usize,
    /// Fewer than all, so that a caller can always come in and say who it is.
    for_runs: usize,
    /// False under `tollgate run`, where there is no other run to leave room for.
    is_shared: bool,
    memory: Arc<Memory>,
    taken: Mutex<Taken>,
}

#[derive(Default)]
struct Taken {
    by_runs: usize,
    /// By root run.
    families: HashMap<Arc<str>, Family>,
    by_strangers: usize,
    /// By address, then in order of arrival.
    strangers: HashMap<IpAddr, BTreeMap<u64, CancellationToken>>,
    arrivals: u64,
    leaving: usize,
}

struct Family {
    root: Arc<str>,
    seats: usize,
    buffers: Arc<Pool>,
}

/// One seat of a run.
pub struct Held {
    seats: Arc<Seats>,
    root: Arc<str>,
    pub allowance: Allowance,
}

/// The seat of a connection, which is a stranger's until a run claims it.
pub struct Seat {
    seats: Arc<Seats>,
    peer: IpAddr,
    arrival: u64,
    evicted: CancellationToken,
    held: Mutex<Option<Held>>,
    pub gauge: Arc<BufferAccount>,
}

impl Seats {
    pub fn new(all: usize, is_shared: bool, memory: Arc<Memory>) -> Arc<Self> {
        Arc::new(Self { all, for_runs: all - all.div_ceil(32), is_shared, memory, taken: Mutex::default() })
    }

    pub fn arrive(self: &Arc<Self>, peer: IpAddr) -> Arc<Seat> {
        let (taken, evicted) = (&mut *self.taken.lock(), CancellationToken::new());
        (taken.arrivals, taken.by_strangers) = (taken.arrivals + 1, taken.by_strangers + 1);
        taken.strangers.entry(peer).or_default().insert(taken.arrivals, evicted.clone());
        self.make_room(taken);
        let (arrival, gauge) = (taken.arrivals, BufferAccount::new(MAX_HEAD, self.memory.strangers.empty()));
        Arc::new(Seat { seats: self.clone(), peer, arrival, evicted, held: Mutex::default(), gauge })
    }

    /// Accepting is faster than closing, so a listener waits for this in between.
    pub async fn evicted_have_left(&self) {
        while self.taken.lock().leaving > MAX_LEAVING {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }

    /// For a request, which holds `bytes` more than a small one does.
    pub fn take(self: &Arc<Self>, root: &str, bytes: usize) -> Result<Held, Refusal> {
        let taken = &mut *self.taken.lock();
        let held = self.admit(taken, root, REQUEST_BYTES + bytes)?;
        self.make_room(taken);
        Ok(held)
    }

    fn admit(self: &Arc<Self>, taken: &mut Taken, root: &str, bytes: usize) -> Result<Held, Refusal> {
        let known = taken.families.get_mut(root);
        let (own, free) = (known.as_ref().map_or(0, |family| family.seats), self.for_runs - taken.by_runs);
        if free == 0 && own == 0 {
            return Err(
                Reason::Unavailable.because("Tollgate has as many connections as it may. Try again shortly.")
            );
        }
        if free == 0 || own >= MAX_PER_RUN || (self.is_shared && own >= GREED * free) {
            let remedy = if own < MAX_PER_RUN { ", or raise Tollgate's limit on open files" } else { "" };
            return Err(Reason::LimitReached
                .because(format!(
                    "This run has {own} connections and open requests, which is its whole share."
                ))
                .remedy(format!("Close some{remedy}.")));
        }
        let (root, allowance) = if let Some(family) = known {
            let allowance = family.buffers.admit(bytes)?;
            family.seats += 1;
            (family.root.clone(), allowance)
        } else {
            let (root, buffers) = (Arc::<str>::from(root), self.memory.buffers_of(root));
            let allowance = buffers.admit(bytes)?;
            taken.families.insert(root.clone(), Family { root: root.clone(), seats: 1, buffers });
            (root, allowance)
        };
        taken.by_runs += 1;
        Ok(Held { seats: self.clone(), root, allowance })
    }

    /// Evicts the oldest stranger of the address that has the most.
    fn make_room(&self, taken: &mut Taken) {
        if taken.by_strangers <= MAX_STRANGERS.min(self.all - taken.by_runs) {
            return;
        }
        let oldest =
            |(peer, all): (&IpAddr, &BTreeMap<u64, _>)| Some((all.len(), *all.keys().next()?, *peer));
        let candidates = taken.strangers.iter().filter_map(oldest);
        let chosen = candidates.max_by_key(|&(count, arrival, _)| (count, std::cmp::Reverse(arrival)));
        if let Some(evicted) = chosen.and_then(|(_, arrival, peer)| taken.remove_stranger(peer, arrival)) {
            evicted.cancel();
            taken.leaving += 1;
        }
    }
}

impl Taken {
    fn remove_stranger(&mut self, peer: IpAddr, arrival: u64) -> Option<CancellationToken> {
        let of_peer = self.strangers.get_mut(&peer)?;
        let removed = of_peer.remove(&arrival)?;
        if of_peer.is_empty() {
            self.strangers.remove(&peer);
        }
        self.by_strangers -= 1;
        Some(removed)
    }
}

impl Seat {
    /// Makes it a seat of this run, which nobody can take away.
    pub fn claim(&self, root: &str) -> Result<(), Refusal> {
        let mut held = self.held.lock();
        if held.as_ref().is_some_and(|held| &*held.root == root) {
            return Ok(());
        }
        let mut taken = self.seats.taken.lock();
        let new = self.seats.admit(&mut taken, root, CONNECTION_BYTES)?;
        taken.remove_stranger(self.peer, self.arrival);
        // Giving up another run's seat takes the lock again.
        drop(taken);
        self.gauge.charge_to(Some(held.insert(new).allowance.pool().empty()))
    }

    /// Returns when the connection must close.
    pub async fn evicted(&self) {
        self.evicted.cancelled().await;
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let mut taken = self.seats.taken.lock();
        taken.remove_stranger(self.peer, self.arrival);
        taken.leaving -= usize::from(self.evicted.is_cancelled());
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        let taken = &mut *self.seats.taken.lock();
        taken.by_runs -= 1;
        if let Some(family) = taken.families.get_mut(&self.root) {
            family.seats -= 1;
            if family.seats == 0 {
                taken.families.remove(&self.root);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn seats(all: usize, is_shared: bool) -> Arc<Seats> {
        Seats::new(all, is_shared, Memory::within(usize::MAX).into())
    }

    fn fill(seats: &Arc<Seats>, root: &str) -> Vec<Held> {
        std::iter::from_fn(|| seats.take(root, 0).ok()).collect()
    }

    #[test]
    fn each_greedy_run_leaves_room_and_all_is_given_back() {
        let shared = seats(3200, true);
        let held = ["a", "b", "c"].map(|root| fill(&shared, root));
        assert_eq!(held.each_ref().map(Vec::len), [2713, 339, 42]);
        drop(held);
        assert!(shared.taken.lock().families.is_empty());
        assert_eq!(fill(&shared, "d").len(), 2713);
        assert_eq!(fill(&seats(3200, false), "alone").len(), 3100);
        assert_eq!(fill(&seats(1 << 20, true), "plenty").len(), (896 << 20) / REQUEST_BYTES);
    }

    #[test]
    fn a_flood_evicts_its_own_oldest_and_no_run() {
        let (seats, flooder) = (seats(10, true), IpAddr::from([127, 0, 0, 2]));
        let (quiet, of_run) = (seats.arrive([127, 0, 0, 1].into()), seats.arrive(flooder));
        assert!(of_run.claim("a").is_ok());
        let flood: Vec<_> = (0..20).map(|_| seats.arrive(flooder)).collect();

        assert!(!quiet.evicted.is_cancelled() && !of_run.evicted.is_cancelled());
        assert_eq!(flood.iter().rposition(|seat| seat.evicted.is_cancelled()), Some(11));
        drop((quiet, of_run, flood));
        let taken = seats.taken.lock();
        assert_eq!((taken.by_runs, taken.by_strangers, taken.leaving, taken.strangers.len()), (0, 0, 0, 0));
    }
}
