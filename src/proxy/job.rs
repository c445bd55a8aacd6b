//! Background jobs: a model call that returns before it has usage. Its reservation stays open until the agent
//! fetches the result, at any process, or its run ends.

use bytes::Bytes;
use serde_json::json;

use super::exchange::Exchange;
use super::request::Cleared;
use crate::provider::{ModelCall, Outcome, Route};
use crate::spend::ledger;

/// Only the host that runs a job can say what it cost.
pub fn name(cleared: &Cleared, id: &str) -> String {
    format!("{} {id}", cleared.vetted.target())
}

/// Settles the job, once, if this look at it showed its usage.
pub fn settle(exchange: &Exchange, cleared: &Cleared, id: &str, route: &Route, outcome: Outcome) {
    let Some(usage) = outcome.usage.filter(|_| !outcome.unfinished) else { return };
    let (root, job, route) = (exchange.run.root().to_owned(), name(cleared, id), route.clone());
    let settings = cleared.permit.judged().settings.clone();
    exchange.gate.store.persist(move |tx| {
        let Some((reservation, record)) = ledger::of_job(tx, &root, &job)? else { return Ok(()) };
        // The rates follow from the model alone; the usage names the tier that was served.
        let bare = Bytes::from(json!({"model": record.model, "input": ""}).to_string());
        let call = ModelCall::parse(&route, &http::HeaderMap::new(), bare).ok();
        let cost = call.and_then(|call| settings.prices.quote(&call).ok()).map(|quote| quote.cost(&usage));
        ledger::settle_late(tx, &reservation, cost, serde_json::to_value(&usage).ok())
    });
}
