//! The threads that walk a project.

use std::sync::LazyLock;

use anyhow::{Result, anyhow};
use rayon::{ThreadPool, ThreadPoolBuildError, ThreadPoolBuilder};

/// More gain little, since they meet in the file system's locks.
const MAX_THREADS: usize = 8;
/// A thread that waits in one deep directory may take on another.
const STACK: usize = 32 << 20;

pub fn in_parallel<T: Send>(work: impl FnOnce() -> T + Send) -> Result<T> {
    static POOL: LazyLock<Result<ThreadPool, ThreadPoolBuildError>> = LazyLock::new(|| {
        let threads = std::thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS);
        ThreadPoolBuilder::new().num_threads(threads).stack_size(STACK).build()
    });
    Ok(POOL.as_ref().map_err(|error| anyhow!("cannot start a thread: {error}"))?.install(work))
}
