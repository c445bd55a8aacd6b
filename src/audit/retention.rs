//! Removing old records, so that the rest of the log can still be verified.

use std::ops::ControlFlow;

use super::query::{Filter, Stored, page};
use super::verify;
use crate::base::clock::Timestamp;
use crate::store::{Lock, Result, Store, StoreError, chain};

/// Few enough for one transaction not to hold up the calls behind it.
const AT_A_TIME: usize = 5000;

/// Removes records from the start of the log that are older than `before`, that reports include, and that
/// `destination` has been sent. Returns whether there may be more. They are verified first: signing a new start after
/// records that somebody had changed, or made to look old, would hide that for good.
pub async fn remove_some(store: &Store, before: Timestamp, destination: Option<String>) -> Result<bool> {
    let found = store.browse(move |tx| {
        let delivered = destination.map_or(Ok(i64::MAX), |name| tx.exported(&name))?;
        let delivered = delivered.min(tx.report_cursor()?);
        let is_due = |stored: &Stored| stored.seq <= delivered && stored.parsed().record.at < before;
        let (mut count, mut last) = (0, None);
        if !page(tx, &Filter { limit: Some(1), ..Filter::default() })?.first().is_some_and(is_due) {
            return Ok((count, last));
        }
        let checked = verify::walk(tx, |stored, hash| {
            if count == AT_A_TIME || !is_due(stored) {
                return ControlFlow::Break(());
            }
            (count, last) = (count + 1, Some((stored.seq, hash)));
            ControlFlow::Continue(())
        })?;
        checked.problem.map_or(Ok((count, last)), |problem| Err(StoreError::new(problem)))
    });
    let (count, Some((seq, hash))) = found.await? else { return Ok(false) };
    let removing = store.write(chain::lock(), move |tx| {
        tx.remove_arguments_up_to(seq)?;
        chain::remove_up_to(tx, seq, &hash)
    });
    removing.await?;
    // Under the lock of the follower, which may be adding to the same rows.
    store.write(Lock::named("reports"), move |tx| tx.remove_index_up_to(seq)).await?;
    Ok(count == AT_A_TIME)
}
