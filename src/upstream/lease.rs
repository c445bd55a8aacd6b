//! Keeping a connection out of other hands, and on its run's account, until the exchange on it is over.

use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use super::pool::{Connection, Pool, Sender};
use crate::base::memory;
use crate::base::target::Target;

/// Whom a request is sent for.
pub struct MemoryOwner {
    /// Pays for what the connection holds.
    pub buffers: Arc<memory::Pool>,
    /// Kept for as long as the request takes up a connection.
    pub seat: Option<Arc<dyn Send + Sync>>,
    pub ended: CancellationToken,
}

impl MemoryOwner {
    /// For Tollgate's own calls, which have limits of their own.
    pub fn tollgate() -> Self {
        Self { buffers: memory::Pool::unlimited(), seat: None, ended: CancellationToken::new() }
    }
}

/// Dropped with the reply's body.
pub struct Lease(Option<Leased>);

struct Leased {
    pool: Arc<Pool>,
    target: Target,
    connection: Connection,
    memory_owner: MemoryOwner,
}

impl Lease {
    pub fn new(pool: Arc<Pool>, target: Target, connection: Connection, memory_owner: MemoryOwner) -> Self {
        Self(Some(Leased { pool, target, connection, memory_owner }))
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let Some(leased) = self.0.take() else { return };
        match &leased.connection.sender {
            Sender::H1(sender, ..) if sender.is_ready() => leased.give_back(),
            Sender::H1(..) => drop(tokio::spawn(leased.see_out())),
            Sender::H2(..) => {}
        }
    }
}

impl Leased {
    fn give_back(self) {
        self.connection.charge_to(None).ok();
        self.pool.put(&self.target, self.connection);
    }

    /// For a connection that is still uploading, closing or switching protocols.
    async fn see_out(mut self) {
        let Sender::H1(sender, _, task) = &mut self.connection.sender else { return };
        let is_reusable = async {
            let is_ready = sender.ready().await.is_ok();
            if !is_ready {
                task.await.ok();
            }
            is_ready
        };
        if self.memory_owner.ended.run_until_cancelled(is_reusable).await == Some(true) {
            self.give_back();
        }
    }
}
