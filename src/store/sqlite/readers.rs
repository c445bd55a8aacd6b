//! A pool of connections that read.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use rusqlite::InterruptHandle;
use tokio::sync::Semaphore;

use super::connection::Connection;
use crate::store::sql::Database;
use crate::store::{Result, StoreError, TURN_WITHIN};

pub struct Readers {
    path: Arc<Path>,
    turns: Arc<Semaphore>,
    idle: Arc<Mutex<Vec<Connection>>>,
}

/// Dropping it breaks a read off: the statement that is running, and any later one.
#[derive(Default)]
struct Interrupter {
    is_dropped: Arc<AtomicBool>,
    running: Arc<Mutex<Option<InterruptHandle>>>,
}

impl Drop for Interrupter {
    fn drop(&mut self) {
        self.is_dropped.store(true, Relaxed);
        self.running.lock().iter().for_each(InterruptHandle::interrupt);
    }
}

impl Readers {
    pub fn new(path: &Path, most: usize, at_once: usize) -> Result<Self> {
        let idle = (0..at_once).map(|_| Connection::open(path)).collect::<Result<Vec<_>>>()?;
        Ok(Self { path: path.into(), turns: Semaphore::new(most).into(), idle: Mutex::new(idle).into() })
    }

    /// Runs queries against one snapshot, off the async workers.
    pub async fn run<T: Send + 'static>(
        &self,
        queries: impl FnOnce(&mut dyn Database) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let turn = tokio::time::timeout(TURN_WITHIN, self.turns.clone().acquire_owned()).await;
        let (turn, idle, path) =
            (turn.map_err(|_| StoreError::busy())?, self.idle.clone(), self.path.clone());
        let interrupter = Interrupter::default();
        let (is_dropped, running) = (interrupter.is_dropped.clone(), interrupter.running.clone());
        let task = tokio::task::spawn_blocking(move || {
            let reused = idle.lock().pop();
            let mut connection = reused.map_or_else(|| Connection::open(&path), Ok)?;
            *running.lock() = Some(connection.interrupt_handle());
            let result = connection.read(is_dropped, queries);
            running.lock().take();
            connection.roll_back();
            idle.lock().push(connection);
            drop(turn);
            result
        });
        task.await.unwrap_or_else(|_| Err(StoreError::new("a read was interrupted")))
    }
}
