//! Shares of file descriptors. Each client connection takes a slot, and so does each open request, for its connection
//! upstream. A run always leaves slots for others. An unauthenticated connection is evicted when its slot is needed.
//! A slot also pays for the memory that a usual connection or request takes.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::memory::{Allowance, Memory, Pool};
use super::socket_buffers::BufferAccount;
use crate::base::FastMap;
use crate::base::refusal::{Reason, Refusal};

/// The largest head of a request.
pub const MAX_HEAD: usize = 64 << 10;
/// Where descriptors and memory are plenty.
const MAX_PER_RUN: usize = 20_000;
const MAX_UNAUTHENTICATED: usize = 8192;
/// A run may hold this many times what is still free: seven eighths of all, if it is alone.
const SHARE_FACTOR: usize = 7;
/// Evicted connections that have yet to close.
const MAX_LEAVING: usize = 8;
/// What a quiet connection takes, and an open request with its connection upstream.
const CONNECTION_BYTES: usize = 32 << 10;
const REQUEST_BYTES: usize = 48 << 10;
/// What copying both ways takes on top, once both sides have stalled.
pub const RELAY_BYTES: usize = 128 << 10;

pub struct Slots {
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
    families: FastMap<Arc<str>, Family>,
    by_unauthenticated: usize,
    /// By address, then in order of arrival.
    unauthenticated: HashMap<IpAddr, BTreeMap<u64, CancellationToken>>,
    arrivals: u64,
    leaving: usize,
}

struct Family {
    root: Arc<str>,
    slots: usize,
    buffers: Arc<Pool>,
}

/// One slot of a run.
pub struct Slot {
    slots: Arc<Slots>,
    root: Arc<str>,
    pub allowance: Allowance,
}

/// The slot of a connection, which is unauthenticated until a run claims it.
pub struct ConnectionSlot {
    slots: Arc<Slots>,
    peer: IpAddr,
    arrival: u64,
    evicted: CancellationToken,
    held: Mutex<Option<Slot>>,
    pub account: Arc<BufferAccount>,
}

impl Slots {
    pub fn new(all: usize, is_shared: bool, memory: Arc<Memory>) -> Arc<Self> {
        Arc::new(Self { all, for_runs: all - all.div_ceil(32), is_shared, memory, taken: Mutex::default() })
    }

    pub fn arrive(self: &Arc<Self>, peer: IpAddr) -> Arc<ConnectionSlot> {
        let (taken, evicted) = (&mut *self.taken.lock(), CancellationToken::new());
        (taken.arrivals, taken.by_unauthenticated) = (taken.arrivals + 1, taken.by_unauthenticated + 1);
        taken.unauthenticated.entry(peer).or_default().insert(taken.arrivals, evicted.clone());
        self.make_room(taken);
        let (arrival, account) =
            (taken.arrivals, BufferAccount::new(MAX_HEAD, self.memory.unauthenticated.empty()));
        Arc::new(ConnectionSlot {
            slots: self.clone(),
            peer,
            arrival,
            evicted,
            held: Mutex::default(),
            account,
        })
    }

    /// Accepting is faster than closing, so a listener waits for this in between.
    pub async fn evicted_have_left(&self) {
        while self.taken.lock().leaving > MAX_LEAVING {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }

    /// For a request, which holds `bytes` more than a small one does.
    pub fn take(self: &Arc<Self>, root: &str, bytes: usize) -> Result<Slot, Refusal> {
        let taken = &mut *self.taken.lock();
        let held = self.admit(taken, root, REQUEST_BYTES + bytes)?;
        self.make_room(taken);
        Ok(held)
    }

    fn admit(self: &Arc<Self>, taken: &mut Taken, root: &str, bytes: usize) -> Result<Slot, Refusal> {
        let known = taken.families.get_mut(root);
        let (own, free) = (known.as_ref().map_or(0, |family| family.slots), self.for_runs - taken.by_runs);
        if free == 0 && own == 0 {
            return Err(
                Reason::Unavailable.because("Tollgate has as many connections as it may. Try again shortly.")
            );
        }
        if free == 0 || own >= MAX_PER_RUN || (self.is_shared && own >= SHARE_FACTOR * free) {
            let remedy = if own < MAX_PER_RUN { ", or raise Tollgate's limit on open files" } else { "" };
            return Err(Reason::LimitReached
                .because(format!(
                    "This run has {own} connections and open requests, which is its whole share."
                ))
                .remedy(format!("Close some{remedy}.")));
        }
        let (root, allowance) = if let Some(family) = known {
            let allowance = family.buffers.admit(bytes)?;
            family.slots += 1;
            (family.root.clone(), allowance)
        } else {
            let (root, buffers) = (Arc::<str>::from(root), self.memory.buffers_of(root));
            let allowance = buffers.admit(bytes)?;
            taken.families.insert(root.clone(), Family { root: root.clone(), slots: 1, buffers });
            (root, allowance)
        };
        taken.by_runs += 1;
        Ok(Slot { slots: self.clone(), root, allowance })
    }

    /// Evicts the oldest unauthenticated connection of the address that has the most.
    fn make_room(&self, taken: &mut Taken) {
        if taken.by_unauthenticated <= MAX_UNAUTHENTICATED.min(self.all - taken.by_runs) {
            return;
        }
        let oldest =
            |(peer, all): (&IpAddr, &BTreeMap<u64, _>)| Some((all.len(), *all.keys().next()?, *peer));
        let candidates = taken.unauthenticated.iter().filter_map(oldest);
        let chosen = candidates.max_by_key(|&(count, arrival, _)| (count, std::cmp::Reverse(arrival)));
        if let Some(evicted) =
            chosen.and_then(|(_, arrival, peer)| taken.remove_unauthenticated(peer, arrival))
        {
            evicted.cancel();
            taken.leaving += 1;
        }
    }
}

impl Taken {
    fn remove_unauthenticated(&mut self, peer: IpAddr, arrival: u64) -> Option<CancellationToken> {
        let of_peer = self.unauthenticated.get_mut(&peer)?;
        let removed = of_peer.remove(&arrival)?;
        if of_peer.is_empty() {
            self.unauthenticated.remove(&peer);
        }
        self.by_unauthenticated -= 1;
        Some(removed)
    }
}

impl ConnectionSlot {
    /// Makes it a slot of this run, which nobody can take away.
    pub fn claim(&self, root: &str) -> Result<(), Refusal> {
        let mut held = self.held.lock();
        if held.as_ref().is_some_and(|held| &*held.root == root) {
            return Ok(());
        }
        let mut taken = self.slots.taken.lock();
        let new = self.slots.admit(&mut taken, root, CONNECTION_BYTES)?;
        taken.remove_unauthenticated(self.peer, self.arrival);
        // Giving up another run's slot takes the lock again.
        drop(taken);
        self.account.charge_to(Some(held.insert(new).allowance.pool().empty()))
    }

    /// Returns when the connection must close.
    pub async fn evicted(&self) {
        self.evicted.cancelled().await;
    }
}

impl Drop for ConnectionSlot {
    fn drop(&mut self) {
        let mut taken = self.slots.taken.lock();
        taken.remove_unauthenticated(self.peer, self.arrival);
        taken.leaving -= usize::from(self.evicted.is_cancelled());
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let taken = &mut *self.slots.taken.lock();
        taken.by_runs -= 1;
        if let Some(family) = taken.families.get_mut(&self.root) {
            family.slots -= 1;
            if family.slots == 0 {
                taken.families.remove(&self.root);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn slots(all: usize, is_shared: bool) -> Arc<Slots> {
        Slots::new(all, is_shared, Memory::within(usize::MAX).into())
    }

    fn fill(slots: &Arc<Slots>, root: &str) -> Vec<Slot> {
        std::iter::from_fn(|| slots.take(root, 0).ok()).collect()
    }

    #[test]
    fn each_greedy_run_leaves_room_and_all_is_given_back() {
        let shared = slots(3200, true);
        let held = ["a", "b", "c"].map(|root| fill(&shared, root));
        assert_eq!(held.each_ref().map(Vec::len), [2713, 339, 42]);
        drop(held);
        assert!(shared.taken.lock().families.is_empty());
        assert_eq!(fill(&shared, "d").len(), 2713);
        assert_eq!(fill(&slots(3200, false), "alone").len(), 3100);
        assert_eq!(fill(&slots(1 << 20, true), "plenty").len(), (896 << 20) / REQUEST_BYTES);
    }

    #[test]
    fn a_flood_evicts_its_own_oldest_and_no_run() {
        let (slots, flooder) = (slots(10, true), IpAddr::from([127, 0, 0, 2]));
        let (quiet, of_run) = (slots.arrive([127, 0, 0, 1].into()), slots.arrive(flooder));
        assert!(of_run.claim("a").is_ok());
        let flood: Vec<_> = (0..20).map(|_| slots.arrive(flooder)).collect();

        assert!(!quiet.evicted.is_cancelled() && !of_run.evicted.is_cancelled());
        assert_eq!(flood.iter().rposition(|slot| slot.evicted.is_cancelled()), Some(11));
        drop((quiet, of_run, flood));
        let taken = slots.taken.lock();
        assert_eq!(
            (taken.by_runs, taken.by_unauthenticated, taken.leaving, taken.unauthenticated.len()),
            (0, 0, 0, 0)
        );
    }
}
