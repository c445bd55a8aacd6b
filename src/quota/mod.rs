//! Each run's share of the process: memory, connections, and threads for slow work. One run cannot starve another.

pub mod body;
pub mod memory;
pub mod slots;
pub mod socket_buffers;

use std::sync::Arc;

use self::memory::{Allowance, Memory, Pool};
use crate::base::refusal::Refusal;

/// Where a run is charged. A root run and its descendants have one account.
#[derive(Clone)]
pub struct Account {
    memory: Arc<Memory>,
    lineage: Arc<[String]>,
}

impl Account {
    /// `lineage` is the run and then its ancestors.
    pub fn new(memory: Arc<Memory>, lineage: Arc<[String]>) -> Self {
        Self { memory, lineage }
    }

    fn root(&self) -> &str {
        self.lineage.last().map_or("", String::as_str)
    }

    /// For one body that is about to be read.
    pub fn for_body(&self) -> Result<Allowance, Refusal> {
        self.memory.for_body(self.root())
    }

    /// Pays for bodies and messages that are read whole.
    pub fn bodies(&self) -> Arc<Pool> {
        self.memory.bodies_of(self.root())
    }

    /// Pays for what connections and streams hold in passing.
    pub fn buffers(&self) -> Arc<Pool> {
        self.memory.buffers_of(self.root())
    }

    /// Runs `work`, which parses or searches this many bytes, without stalling other traffic.
    pub async fn compute<T>(&self, bytes: usize, work: impl FnOnce() -> T) -> T {
        self.memory.cpu_permit(self.root(), bytes).await.run(work)
    }
}
