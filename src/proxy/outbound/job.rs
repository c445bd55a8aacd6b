//! Background jobs: a model call that returns before it has usage. Its reservation stays open until the agent
//! fetches the result, at any process, or its run ends.

use bytes::Bytes;
use serde_json::json;

use crate::provider::{ModelCall, Outcome, Route};
use crate::proxy::admit::Permit;
use crate::proxy::exchange::Exchange;
use crate::spend::ledger;

/// Only the host that runs a job can say what it cost.
pub fn name(permit: &Permit, id: &str) -> String {
    format!("{} {id}", permit.target())
}

/// Settles the job, once, if this look at it showed its usage.
pub fn settle(exchange: &Exchange, permit: &Permit, id: &str, route: &Route, outcome: Outcome) {
    let Some(usage) = outcome.usage.filter(|_| !outcome.unfinished) else { return };
    let (root, job, route) = (exchange.run.root().to_owned(), name(permit, id), route.clone());
    let settings = permit.settings().clone();
    exchange.state.store.persist(exchange.run.lock(), move |tx| {
        let Some((reservation, record)) = ledger::of_job(tx, &root, &job)? else { return Ok(()) };
        // The rates follow from the model alone; the usage names the tier that was served.
        let bare = Bytes::from(json!({"model": record.model, "input": ""}).to_string());
        let call = ModelCall::parse(&route, &http::HeaderMap::new(), bare).ok();
        let cost = call.and_then(|call| settings.prices.quote(&call).ok()).map(|quote| quote.cost(&usage));
        ledger::settle_late(tx, &reservation, cost, serde_json::to_value(&usage).ok())
    });
    exchange.state.spenders.note(&exchange.run);
}
