//! The number and rate of a run's requests. They are counted in the store, so they hold across processes.

use std::time::Duration;

use super::Run;
use crate::base::refusal::{Reason, Refusal};
use crate::store::Store;
use crate::store::ledger::OverLimit;

/// Counts one request against the run and its ancestors, or against none of them.
pub async fn count_request(store: &Store, run: &Run) -> Result<(), Refusal> {
    if !run.is_counted {
        return Ok(());
    }
    match store.count_request(run.lineage.clone()).await? {
        None => Ok(()),
        Some(OverLimit::Requests { run, most }) => Err(Reason::LimitReached
            .because(format!("The run {run} has made the {most} requests that it may."))
            .remedy("To allow more, raise `limits.max_requests` and start a new run.")),
        Some(OverLimit::Rate { run, per_minute, wait_micros }) => {
            let refusal = Reason::RateLimited
                .because(format!(
                    "The run {run} may make {per_minute} requests a minute. Wait and try again."
                ))
                .remedy("To allow more, raise `limits.requests_per_minute`.");
            Err(Refusal { retry_after: Some(Duration::from_micros(wait_micros)), ..refusal })
        }
    }
}
