//! Shares of memory. Whatever is held for an agent is charged to a pool of its run, and through that to one
//! of the process.

use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;

use crate::base::FastMap;
use crate::base::refusal::{Reason, Refusal};
use crate::base::tasks::{CpuPermit, CpuPermits};
use crate::base::text::byte_size;

/// What a buffered call costs besides its body, so that empty ones are bounded too.
const BODY_OVERHEAD: usize = 64 << 10;
/// Reading this much takes about a millisecond.
const SLOW_TO_READ: usize = 512 << 10;
/// Sent as `Retry-After`, which is rounded up.
const RETRY_AFTER: Duration = Duration::from_millis(1500);

/// The pools of a process.
pub struct Memory {
    /// Bodies and messages that are read whole.
    bodies: Shares,
    /// What connections and streams hold in passing.
    buffers: Shares,
    /// As `buffers`, for connections that have named no run yet.
    pub unauthenticated: Arc<Pool>,
}

impl Memory {
    /// With less than 8 GiB to be had, the pools are fractions of what there is.
    pub fn within(available: usize) -> Self {
        let part = |most: usize, divisor: usize| most.min(available / divisor);
        Self {
            bodies: Shares::new("open requests", part(512 << 20, 8), part(2 << 30, 4)),
            buffers: Shares::new("connections", part(1 << 30, 4), part(4 << 30, 2)),
            unauthenticated: Pool::new("connections without a token", part(64 << 20, 32), None),
        }
    }

    /// For one body that is about to be read.
    pub fn for_body(&self, root: &str) -> Result<Allowance, Refusal> {
        self.bodies.of(root).take(BODY_OVERHEAD)
    }

    pub fn bodies_of(&self, root: &str) -> Arc<Pool> {
        self.bodies.of(root)
    }

    pub fn buffers_of(&self, root: &str) -> Arc<Pool> {
        self.buffers.of(root)
    }

    /// For parsing or searching this many bytes.
    pub async fn cpu_permit(&self, root: &str, bytes: usize) -> CpuPermit {
        if bytes < SLOW_TO_READ {
            CpuPermit::default()
        } else {
            Box::pin(self.buffers.of(root).cpu.wait()).await
        }
    }
}

/// A pool for each family of runs that holds anything.
struct Shares {
    process: Arc<Pool>,
    per_run: usize,
    by_root: Mutex<FastMap<String, Weak<Pool>>>,
}

impl Shares {
    fn new(holders: &'static str, per_run: usize, in_all: usize) -> Self {
        Self { process: Pool::new(holders, in_all, None), per_run, by_root: Mutex::default() }
    }

    fn of(&self, root: &str) -> Arc<Pool> {
        let mut by_root = self.by_root.lock();
        let fresh = || Pool::new(self.process.holders, self.per_run, Some(self.process.clone()));
        if let Some(known) = by_root.get_mut(root) {
            return known.upgrade().unwrap_or_else(|| {
                let pool = fresh();
                *known = Arc::downgrade(&pool);
                pool
            });
        }
        // Unused entries go only when the map would otherwise grow, which keeps that cheap.
        if by_root.len() == by_root.capacity() {
            by_root.retain(|_, pool| pool.strong_count() > 0);
        }
        let pool = fresh();
        by_root.insert(root.to_owned(), Arc::downgrade(&pool));
        pool
    }
}

pub struct Pool {
    holders: &'static str,
    limit: usize,
    used: AtomicUsize,
    /// The process's, if this is a run's.
    parent: Option<Arc<Pool>>,
    cpu: CpuPermits,
}

impl Pool {
    fn new(holders: &'static str, limit: usize, parent: Option<Arc<Self>>) -> Arc<Self> {
        Arc::new(Self { holders, limit, used: AtomicUsize::new(0), parent, cpu: CpuPermits::default() })
    }

    pub fn unlimited() -> Arc<Self> {
        Self::new("calls", usize::MAX, None)
    }

    pub fn limit(&self) -> usize {
        self.limit
    }

    pub fn empty(self: &Arc<Self>) -> Allowance {
        Allowance { pool: self.clone(), bytes: 0, beside: 0 }
    }

    pub fn take(self: &Arc<Self>, bytes: usize) -> Result<Allowance, Refusal> {
        let mut allowance = self.empty();
        allowance.grow(bytes).map(|()| allowance)
    }

    /// As [`Self::take`], for something new. It leaves an eighth for what is under way, so that a run at its
    /// limit gets refusals that it can read before any of its streams breaks off.
    pub fn admit(self: &Arc<Self>, bytes: usize) -> Result<Allowance, Refusal> {
        self.add(bytes, |limit| limit - limit / 8).map(|()| Allowance {
            pool: self.clone(),
            bytes,
            beside: 0,
        })
    }

    fn add(&self, bytes: usize, usable: fn(usize) -> usize) -> Result<(), Refusal> {
        let fitting = |used: usize| used.checked_add(bytes).filter(|&sum| sum <= usable(self.limit));
        self.used.fetch_update(Relaxed, Relaxed, fitting).map_err(|_| self.refusal())?;
        let in_parent = self.parent.as_ref().map_or(Ok(()), |parent| parent.add(bytes, usable));
        if in_parent.is_err() {
            self.used.fetch_sub(bytes, Relaxed);
        }
        in_parent
    }

    fn give_back(&self, bytes: usize) {
        self.used.fetch_sub(bytes, Relaxed);
        self.parent.iter().for_each(|parent| parent.give_back(bytes));
    }

    #[cold]
    fn refusal(&self) -> Refusal {
        let (holders, limit) = (self.holders, byte_size(self.limit));
        let refusal = match self.parent {
            Some(_) => Reason::MemoryInUse.because(format!(
                "This run's {holders} already hold {limit} of memory, or nearly. Wait for some to finish."
            )),
            None => Reason::Unavailable.because(format!(
                "Tollgate's {holders} hold all the memory that they may. Try again shortly."
            )),
        };
        Refusal { retry_after: Some(RETRY_AFTER), ..refusal }
    }
}

/// Bytes that are charged to a pool until this is dropped.
pub struct Allowance {
    pool: Arc<Pool>,
    bytes: usize,
    /// What the same call holds of the pool in other allowances.
    beside: usize,
}

impl Allowance {
    pub fn pool(&self) -> &Arc<Pool> {
        &self.pool
    }

    pub fn size(&self) -> usize {
        self.bytes
    }

    /// Says how much more of the pool the same call holds. Waiting would not free that.
    pub fn beside(&mut self, bytes: usize) -> &mut Self {
        self.beside = bytes;
        self
    }

    /// Fails, with a status that no client retries, if this much more would not fit even with no other call.
    pub fn check_could_grow(&self, bytes: usize) -> Result<(), Refusal> {
        let Pool { holders, limit, parent, .. } = &*self.pool;
        if parent.is_none() || bytes.saturating_add(self.bytes + self.beside) <= *limit {
            return Ok(());
        }
        Err(Reason::LimitReached.because(format!(
            "This call alone needs more than the {} of memory that a run's {holders} may hold.",
            byte_size(*limit)
        )))
    }

    pub fn grow(&mut self, bytes: usize) -> Result<(), Refusal> {
        self.check_could_grow(bytes)?;
        self.pool.add(bytes, |limit| limit)?;
        self.bytes += bytes;
        Ok(())
    }

    /// For a buffer that never shrinks.
    pub fn reach(&mut self, bytes: usize) -> Result<(), Refusal> {
        if bytes > self.bytes { self.grow(bytes - self.bytes) } else { Ok(()) }
    }

    pub fn resize(&mut self, bytes: usize) -> Result<(), Refusal> {
        if bytes < self.bytes {
            self.pool.give_back(std::mem::replace(&mut self.bytes, bytes) - bytes);
        }
        self.reach(bytes)
    }
}

impl Drop for Allowance {
    fn drop(&mut self) {
        self.pool.give_back(self.bytes);
    }
}

/// The least of the machine's memory, the limits of this process's control groups, and its own.
pub fn available() -> usize {
    use rustix::process::{Resource, getrlimit};
    let read = |path: &Path| std::fs::read_to_string(path).unwrap_or_default();
    let number = |text: &str| text.split_whitespace().next()?.parse::<u64>().ok();
    let machine = read("/proc/meminfo".as_ref()).strip_prefix("MemTotal:").and_then(number);
    let groups = read("/proc/self/cgroup".as_ref());
    let own_group = groups.lines().find_map(|line| line.strip_prefix("0::/")).unwrap_or_default();
    let files = Path::new(own_group).ancestors().map(|group| group.join("memory.max"));
    let files = files.chain(["memory/memory.limit_in_bytes".into()]);
    let of_groups = files.map(|file| number(&read(&Path::new("/sys/fs/cgroup").join(file))));
    let own = [Resource::Data, Resource::As].map(|resource| getrlimit(resource).current);
    let least = of_groups.chain(own).chain([machine.map(|kib| kib.saturating_mul(1024))]).flatten().min();
    least.and_then(|bytes| bytes.try_into().ok()).unwrap_or(usize::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    fn reason(taken: Result<Allowance, Refusal>) -> Option<Reason> {
        taken.err().map(|refusal| refusal.reason)
    }

    #[test]
    fn a_run_gets_a_quarter_and_all_runs_a_half() {
        let memory = Memory::within(96 * MIB);
        let mut greedy = memory.buffers_of("a").admit(21 * MIB).unwrap();
        assert_eq!(reason(memory.buffers_of("a").admit(1)), Some(Reason::MemoryInUse));
        assert_eq!(reason(memory.buffers_of("a").take(25 * MIB)), Some(Reason::LimitReached));
        assert!(greedy.reach(24 * MIB).is_ok() && greedy.grow(1).is_err());

        assert_eq!(reason(memory.buffers_of("b").take(24 * MIB)), None);
        let second = memory.buffers_of("b").take(20 * MIB);
        assert_eq!(reason(memory.buffers_of("c").take(4 * MIB + 1)), Some(Reason::Unavailable));
        drop(second);
        greedy.resize(MIB).unwrap();
        assert_eq!(memory.buffers.process.used.load(Relaxed), MIB);
        drop(greedy);
        assert_eq!(memory.buffers.process.used.load(Relaxed), 0);
    }

    #[test]
    fn runs_that_hold_nothing_are_forgotten() {
        let memory = Memory::within(usize::MAX);
        let kept = memory.for_body("kept").unwrap();
        (0..1000).for_each(|run| drop(memory.for_body(&run.to_string())));
        assert!(memory.bodies.by_root.lock().len() < 16);
        assert!(Arc::ptr_eq(&memory.bodies.of("kept"), kept.pool()));
    }
}
