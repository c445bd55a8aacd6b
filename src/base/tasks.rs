//! The async runtime, and helpers that keep slow work off its worker threads.

use std::io;
use std::sync::{Arc, OnceLock};

use futures_util::future::{Either, select};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::runtime::{Builder, Handle, Runtime, RuntimeFlavor};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// How many tasks a busy thread runs before it looks at sockets and timers again. At tokio's 61, new requests would break
/// up a batch (see [`super::batching`]). More would keep them waiting behind a fast download.
const TASKS_BETWEEN_POLLS: u32 = 127;

/// One thread for every two cores. The rest are for the store, large bodies and the agent itself, and a
/// request that stays on one thread costs a fifth less.
pub fn runtime() -> io::Result<Runtime> {
    Builder::new_multi_thread()
        .worker_threads(workers())
        .event_interval(TASKS_BETWEEN_POLLS)
        .enable_all()
        .build()
}

fn workers() -> usize {
    static WORKERS: OnceLock<usize> = OnceLock::new();
    *WORKERS.get_or_init(|| (std::thread::available_parallelism().map_or(1, usize::from) / 2).clamp(1, 16))
}

/// Runs slow work on this thread, after moving the thread's other tasks to another.
pub fn run_blocking<T>(work: impl FnOnce() -> T) -> T {
    match Handle::try_current().map(|runtime| runtime.runtime_flavor()) {
        Ok(RuntimeFlavor::MultiThread) => tokio::task::block_in_place(work),
        _ => work(),
    }
}

/// Limits how much slow work one run does at once. Each job takes a thread, and several times its input in memory.
#[derive(Default)]
pub struct CpuPermits(OnceLock<Arc<Semaphore>>);

/// Permission to do slow work. The default is for quick work, which needs no permit and runs inline.
#[derive(Default)]
pub struct CpuPermit(Option<OwnedSemaphorePermit>);

impl CpuPermits {
    pub async fn wait(&self) -> CpuPermit {
        let turns = self.0.get_or_init(|| Semaphore::new(workers().max(2)).into()).clone();
        CpuPermit(turns.acquire_owned().await.ok())
    }
}

impl CpuPermit {
    pub fn run<T>(self, work: impl FnOnce() -> T) -> T {
        if self.0.is_some() { run_blocking(work) } else { work() }
    }
}

/// Runs `work`, or returns None if `stop` finishes first. Unlike `select!`, it polls `stop` only when that was woken,
/// which saves a busy connection a few locks on every poll.
pub fn until<F: Future + Unpin>(
    stop: impl Future<Output = ()>,
    work: F,
) -> impl Future<Output = Option<F::Output>> {
    // Boxed, since `FuturesUnordered` allocates room for two futures.
    let stop = FuturesUnordered::from_iter([Box::pin(stop)]);
    select(work, stop.into_future()).map(|first| match first {
        Either::Left((output, _)) => Some(output),
        Either::Right(_) => None,
    })
}
