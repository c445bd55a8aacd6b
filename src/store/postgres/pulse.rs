//! What a process does by the clock, on a connection of its own: it commits the records that wait in memory, renews
//! its lease, reads signals, and finds out when the database works again.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, MissedTickBehavior};

use super::Cluster;
use super::commit::RECORDS_AT_A_TIME;
use super::session::{Failure, Session};
use super::statement::Call;
use crate::store::backlog::TICK;
use crate::store::sql::params;
use crate::store::{RETRY_AFTER, Result};

const RENEW_EVERY: Duration = Duration::from_secs(2);

impl Cluster {
    pub(super) async fn keep_pulse(self: Arc<Self>) {
        let (mut ticks, mut renewed) = (tokio::time::interval(TICK), Instant::now());
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            ticks.tick().await;
            self.shared.backlog.tick();
            let renews = renewed.elapsed() >= RENEW_EVERY || self.shared.health.failure().is_some();
            let outcome = if renews {
                renewed = Instant::now();
                self.renew().await
            } else {
                self.write_records().await
            };
            let outcome = match outcome {
                Ok(()) => self.read_signals().await,
                failed => failed,
            };
            if let Err(failure) = outcome {
                self.fail(&failure);
                tokio::time::sleep(RETRY_AFTER).await;
            }
        }
    }

    pub(super) fn renewal(&self) -> Call {
        let (process, needed) = (&self.shared.presence.id, self.receipts.oldest_needed());
        Call::new("tollgate_renew_lease(?1, ?2)", params![process, needed])
    }

    async fn renew(&self) -> std::result::Result<(), Failure> {
        if self.shared.health.failure().is_some() {
            self.listener.start_over();
        }
        let session = self.begin(&self.for_pulse);
        self.commit(session, Vec::new(), &[self.renewal()]).await.map_err(|lost| lost.failure)?;
        self.write_records().await?;
        self.shared.health.recover();
        [&self.for_calls, &self.for_operators].into_iter().for_each(super::pool::Pool::close_idle);
        Ok(())
    }

    /// Commits the records that wait now. It also waits for those that an earlier call is still committing.
    async fn write_records(&self) -> std::result::Result<(), Failure> {
        let _turn = self.writing_records.lock().await;
        for _ in 0..self.shared.backlog.len().div_ceil(RECORDS_AT_A_TIME) {
            let mut receipt = Call::nothing();
            receipt.logs = true;
            self.commit(self.begin(&self.for_pulse), Vec::new(), &[receipt])
                .await
                .map_err(|lost| lost.failure)?;
        }
        Ok(())
    }

    pub(super) async fn commit_records(&self) -> Result<()> {
        self.shared.health.failure().map_or(Ok(()), Err)?;
        self.write_records().await.map_err(|failure| failure.error)
    }

    async fn read_signals(&self) -> std::result::Result<(), Failure> {
        // Less than a tick, or every second one would be too early.
        let Some(poll) = self.listener.poll_after(TICK * 3 / 4) else { return Ok(()) };
        let mut session = Session::new(&self.for_pulse);
        if let Ok(answer) = session.send(poll).await {
            self.listener.hear(&answer, &self.shared);
        }
        session.failure.take().map_or(Ok(()), Err)
    }
}
