//! Keeping the threads that carry traffic free for it.

use std::io;
use std::pin::pin;
use std::sync::LazyLock;
use std::task::Poll;

use futures_util::StreamExt;
use futures_util::future::{Either, select};
use futures_util::stream::FuturesUnordered;
use parking_lot::{Condvar, Mutex};
use tokio::runtime::{Builder, Handle, Runtime, RuntimeFlavor};

/// Reading this much takes about a millisecond.
const LARGE: usize = 512 << 10;

/// One thread for every two cores. The rest are for the store, large bodies and the agent itself, and a
/// request that stays on one thread costs a fifth less.
pub fn runtime() -> io::Result<Runtime> {
    Builder::new_multi_thread().worker_threads((*CORES / 2).clamp(1, 16)).enable_all().build()
}

/// Hands this thread's other tasks to another for the time of slow work.
pub fn aside<T>(work: impl FnOnce() -> T) -> T {
    match Handle::try_current().map(|runtime| runtime.runtime_flavor()) {
        Ok(RuntimeFlavor::MultiThread) => tokio::task::block_in_place(work),
        _ => work(),
    }
}

/// As [`aside`], if there are many bytes to read. `work` must not call this again.
pub fn reading<T>(bytes: usize, work: impl FnOnce() -> T) -> T {
    if bytes < LARGE {
        return work();
    }
    aside(|| {
        let _turn = Turn::wait();
        work()
    })
}

/// One for each core. More would finish no sooner, and each holds several times what it reads.
struct Turn;

static TURNS_TAKEN: (Mutex<usize>, Condvar) = (Mutex::new(0), Condvar::new());
static CORES: LazyLock<usize> = LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));

impl Turn {
    fn wait() -> Self {
        let mut taken = TURNS_TAKEN.0.lock();
        TURNS_TAKEN.1.wait_while(&mut taken, |taken| *taken >= CORES.max(2));
        *taken += 1;
        Self
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        *TURNS_TAKEN.0.lock() -= 1;
        TURNS_TAKEN.1.notify_one();
    }
}

/// None if `stop` comes first. Unlike `select!`, it looks at `stop` only when that has woken, which spares a busy
/// connection a few locks on every turn.
pub async fn until<F: Future + Unpin>(stop: impl Future<Output = ()>, work: F) -> Option<F::Output> {
    let mut stop = FuturesUnordered::from_iter([stop]);
    match select(work, pin!(stop.next())).await {
        Either::Left((output, _)) => Some(output),
        Either::Right(_) => None,
    }
}

/// Lets the tasks that are ready go first, so that under load their writes follow each other and wake a peer on this
/// machine once. That saves a fifth of a request's CPU. Unlike `yield_now`, it waits for no poll of the sockets.
pub async fn give_way() {
    let mut has_waited = false;
    std::future::poll_fn(|cx| {
        if std::mem::replace(&mut has_waited, true) {
            return Poll::Ready(());
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}
