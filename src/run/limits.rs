//! The number and rate of a run's requests. They are counted in the store, so they hold across processes.

use std::time::Duration;

use super::Run;
use crate::base::clock::Timestamp;
use crate::base::refusal::{Reason, Refusal};
use crate::store::sql::params;
use crate::store::{self, Store, Tx};

const MINUTE_MICROS: i64 = 60_000_000;

/// Counts one request against the run and its ancestors, or against none of them.
pub async fn count_request(store: &Store, run: &Run) -> Result<(), Refusal> {
    if !run.is_counted {
        return Ok(());
    }
    let lineage = run.lineage.clone();
    store.write(move |tx| count(tx, &lineage, Timestamp::now())).await?
}

fn count(tx: &mut Tx<'_>, lineage: &[String], now: Timestamp) -> store::Result<Result<(), Refusal>> {
    let now = now.millis() * 1000;
    let mut clocks = Vec::new();
    for id in lineage {
        let sql = "SELECT requests, max_requests, requests_per_minute, rate_clock FROM runs WHERE id = ?1";
        let row =
            tx.first(sql, params![id], |row| Ok((row.take()?, row.take()?, row.take()?, row.take()?)))?;
        let (requests, most, rate, clock): (i64, Option<i64>, Option<i64>, i64) = row.unwrap_or_default();
        if let Some(most) = most.filter(|&most| requests >= most) {
            let refusal = Reason::LimitReached
                .because(format!("The run {id} has made the {most} requests that it may."));
            return Ok(
                Err(refusal.remedy("To allow more, raise `limits.max_requests` and start a new run.")),
            );
        }
        // A token bucket kept as one number: the time at which it will be full again.
        let step = rate.map_or(0, |rate| MINUTE_MICROS / rate.max(1));
        if clock > now + MINUTE_MICROS {
            // The wall clock was set back. Refill the bucket from now, or requests would be refused until the clock
            // caught up.
            tx.execute("UPDATE runs SET rate_clock = ?2 WHERE id = ?1", params![id, (now + MINUTE_MICROS)])?;
        }
        let full_at = clock.clamp(now, now + MINUTE_MICROS) + step;
        let wait = u64::try_from(full_at - now - MINUTE_MICROS).unwrap_or(0);
        if let Some(rate) = rate.filter(|_| wait > 0) {
            let message = format!("The run {id} may make {rate} requests a minute. Wait and try again.");
            let refusal = Reason::RateLimited
                .because(message)
                .remedy("To allow more, raise `limits.requests_per_minute`.");
            return Ok(Err(Refusal { retry_after: Some(Duration::from_micros(wait)), ..refusal }));
        }
        clocks.push((id, full_at));
    }
    for (id, full_at) in clocks {
        tx.execute(
            "UPDATE runs SET requests = requests + 1, rate_clock = ?2 WHERE id = ?1",
            params![id, full_at],
        )?;
    }
    Ok(Ok(()))
}
