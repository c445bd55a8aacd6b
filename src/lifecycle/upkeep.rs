//! Periodic cleanup: ends runs past their deadline, and closes whatever a dead process left open.

use futures_util::future::join_all;

use super::end;
use crate::approval::decide;
use crate::base::clock::Timestamp;
use crate::run::{EndReason, is_active};
use crate::spend::ledger;
use crate::store::tables::overdue::Overdue;
use crate::store::{Result, Store, Tx};

/// Closing one thing can make another due, as the end of a run does its background jobs.
const MAX_ROUNDS: usize = 10;

/// What a proxy does every second, unless another has that duty.
pub async fn keep_up(store: &Store) -> Result<()> {
    if store.has_duty("upkeep").await? {
        store.chain_records().await?;
        tidy(store).await?;
    }
    Ok(())
}

/// Every command does this first, so no daemon is needed. Each thing is closed under its own run's lock.
pub async fn tidy(store: &Store) -> Result<()> {
    let too_old = Timestamp::now().before(decide::KEEP_REQUESTS);
    for _ in 0..MAX_ROUNDS {
        let overdue = store.read(move |tx| tx.overdue(too_old)).await?;
        if overdue.is_empty() {
            break;
        }
        let closing =
            overdue.into_iter().map(|(lock, it)| store.write(lock, move |tx| close(tx, it, too_old)));
        join_all(closing).await.into_iter().collect::<Result<()>>()?;
    }
    Ok(())
}

/// It was found before the lock was taken, so another process may have closed it, or extended it, since.
fn close(tx: &mut Tx<'_>, overdue: Overdue, too_old: Timestamp) -> Result<()> {
    match overdue {
        // It may have been sent, so it is charged in full.
        Overdue::Reservation(id) => ledger::settle_late(tx, &id, None, None),
        // If its process was only paused, the signal has it join the queue again.
        Overdue::Waiter(id) => tx.leave_queue(&id).and_then(|()| tx.signal(&id)),
        Overdue::Orphan(id) => end(tx, &id, EndReason::Exited, None),
        Overdue::PastDeadline(id) if is_active(tx, &id)? => Ok(()),
        Overdue::PastDeadline(id) => end(tx, &id, EndReason::Deadline, None),
        Overdue::ExpiredApproval(id) => decide::expire(tx, &id),
        Overdue::OldApprovals => tx.forget_old_approvals(too_old),
    }
}
