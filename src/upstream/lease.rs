//! Exclusive use of a pooled connection, whose memory is charged to a run until the exchange is over.

use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use super::pool::{Connection, Pool, Sender};
use crate::base::target::Target;
use crate::quota::memory;

/// The run that is charged for an upstream request.
pub struct MemoryOwner {
    /// The pool to which the connection's buffers are charged.
    pub buffers: Arc<memory::Pool>,
    /// The run's connection slot, held while the request occupies a connection.
    pub slot: Option<Arc<dyn Send + Sync>>,
    pub ended: CancellationToken,
}

impl MemoryOwner {
    /// For Tollgate's own calls, which have limits of their own.
    pub fn tollgate() -> Self {
        Self { buffers: memory::Pool::unlimited(), slot: None, ended: CancellationToken::new() }
    }
}

/// Returns the connection to the pool when it is dropped, together with the reply's body.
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
            Sender::H1(..) => drop(tokio::spawn(leased.finish_and_release())),
            Sender::H2(..) => {}
        }
    }
}

impl Leased {
    fn give_back(self) {
        self.connection.charge_to(None).ok();
        self.pool.put(self.target, self.connection);
    }

    /// Waits for a connection that is still uploading, closing or switching protocols, and pools it if it is reusable.
    async fn finish_and_release(mut self) {
        let Sender::H1(sender, _, task) = &mut self.connection.sender else { return };
        let is_reusable = async {
            let is_ready = sender.ready().await.is_ok();
            if !is_ready {
                (&mut task.handle).await.ok();
            }
            is_ready
        };
        if self.memory_owner.ended.run_until_cancelled(is_reusable).await == Some(true) {
            self.give_back();
        }
    }
}
