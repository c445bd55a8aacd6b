//! The pool of connections that read.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::sql::Database;
use super::{Result, StoreError};

const TURN_WITHIN: Duration = Duration::from_secs(15);

pub struct Readers {
    turns: Arc<Semaphore>,
    /// The one that was used last is used next, so that a quiet process connects only one.
    idle: Arc<Mutex<Vec<Box<dyn Database>>>>,
}

impl Readers {
    pub fn new(connections: Vec<Box<dyn Database>>) -> Self {
        Self { turns: Semaphore::new(connections.len()).into(), idle: Mutex::new(connections).into() }
    }

    /// Runs queries against one snapshot, off the async workers.
    pub async fn run<T: Send + 'static>(
        &self,
        queries: impl FnOnce(&mut dyn Database) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let busy = || StoreError::new("all of its connections are busy");
        let turn = tokio::time::timeout(TURN_WITHIN, self.turns.clone().acquire_owned()).await;
        let (turn, idle) = (turn.map_err(|_| busy())?, self.idle.clone());
        let task = tokio::task::spawn_blocking(move || {
            let mut database = idle.lock().pop().ok_or_else(busy)?;
            let result = database.begin_read().and_then(|()| queries(&mut *database));
            database.roll_back();
            idle.lock().push(database);
            drop(turn);
            result
        });
        task.await.unwrap_or_else(|_| Err(StoreError::new("a read was interrupted")))
    }
}
