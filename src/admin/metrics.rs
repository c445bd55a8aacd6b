//! `/metrics`. It needs no credential, and names no run, person or host.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::response::IntoResponse;
use http::header::CONTENT_TYPE;
use tokio::sync::Mutex;

use super::listener::Admin;
use crate::base::metrics::METRICS;
use crate::proxy::state::ProxyState;
use crate::store::Result;

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
const COUNT_WITHIN: Duration = Duration::from_secs(2);

pub async fn scrape(State(admin): State<Arc<Admin>>) -> impl IntoResponse {
    // `/metrics` is unauthenticated, so it may use only one of the store's readers at a time.
    static COUNTING: Mutex<()> = Mutex::const_new(());
    let is_up = admin.gate.store.is_keeping_up().unwrap_or(false);
    METRICS.store_up.set(is_up.into());
    if is_up && let Ok(turn) = COUNTING.try_lock() {
        let counting = tokio::spawn(async move {
            // On a failure, the previous counts are served.
            count(&admin.gate).await.ok();
            drop(turn);
        });
        tokio::time::timeout(COUNT_WITHIN, counting).await.ok();
    }
    ([(CONTENT_TYPE, OPEN_METRICS)], METRICS.text())
}

async fn count(gate: &ProxyState) -> Result<()> {
    let destination = gate.settings().config.audit.destination();
    let counting = gate.store.browse(move |tx| {
        METRICS.runs_active.set(tx.count_active_runs()?);
        METRICS.approvals_pending.set(tx.count_pending_approvals()?);
        METRICS.export_backlog.set(destination.map_or(Ok(0), |name| tx.export_backlog(&name))?);
        Ok(())
    });
    counting.await
}
