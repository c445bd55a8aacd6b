//! What is worked out from the audit log after the fact, so that no request pays for it.
//!
//! One cursor follows the log. Each record is given to every consumer exactly once, in the transaction that moves
//! the cursor past it, whichever process does that.

pub mod spend;

use std::time::Duration;

use crate::audit::index;
pub use crate::audit::index::Logged;
use crate::audit::query::{self, Filter, Stored};
use crate::store::{Lock, Result, Store, Tx};

/// Few enough for one transaction not to hold up the calls behind it.
const AT_A_TIME: u32 = 1000;
/// How far behind a gateway lets the cursor fall, so that a query has little to wait for.
const FOLLOW_EVERY: Duration = Duration::from_secs(5);

/// What the records after `from`, up to `to`, add to the index and the report. Working it out first keeps the write short.
#[derive(Default)]
struct Batch {
    from: i64,
    to: i64,
    is_last: bool,
    index: index::Additions,
    spend: spend::rollup::Additions,
}

/// Returns once the consumers have had every record that was in the log when it was called.
pub async fn catch_up(store: &Store) -> Result<()> {
    loop {
        let Some(batch) = store.browse(next_batch).await? else { return Ok(()) };
        let Batch { from, to, is_last, index, spend } = batch;
        let adding = store.write(Lock::named("reports"), move |tx| {
            let is_ours = tx.move_report_cursor(from, to)?;
            if is_ours {
                index.store(tx)?;
                spend.store(tx)?;
            }
            // Another process came first. It may not have got as far.
            Ok(is_ours || tx.report_cursor()? >= to)
        });
        if adding.await? && is_last {
            return Ok(());
        }
    }
}

/// A page of the log. With an `owner`, only the records of their runs.
pub async fn records(store: &Store, filter: Filter, owner: Option<String>) -> Result<Vec<Stored>> {
    if filter.needs_index(owner.as_deref()) {
        catch_up(store).await?;
    }
    store.browse(move |tx| query::page_for(tx, &filter, owner.as_deref())).await
}

/// A gateway's part. It never returns.
pub async fn follow(store: &Store) {
    loop {
        tokio::time::sleep(FOLLOW_EVERY).await;
        // A query that needs it reports the failure.
        if store.has_duty("reports").await.unwrap_or(false) {
            catch_up(store).await.ok();
        }
    }
}

/// None if no record lies after the cursor.
fn next_batch(tx: &mut Tx<'_>) -> Result<Option<Batch>> {
    let from = tx.report_cursor()?;
    let page = tx.records_after(from, AT_A_TIME)?;
    let Some(to) = page.last().map(|last| last.seq) else { return Ok(None) };
    let mut batch = Batch { from, to, is_last: page.len() < AT_A_TIME as usize, ..Batch::default() };
    for stored in page {
        let logged = Logged { record: stored.parsed().record, seq: stored.seq, run: stored.run };
        batch.spend.note(&logged);
        batch.index.note(logged);
    }
    Ok(Some(batch))
}
