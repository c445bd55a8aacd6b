//! The audit log as OpenTelemetry logs: OTLP over HTTP, in JSON.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use secrecy::ExposeSecret;
use serde_json::{Value, json};

use super::{LEASE, LONGEST_WAIT, Notifier, POLL_INTERVAL, Rejected};
use crate::audit::name_of;
use crate::audit::query::{self, Filter, Stored};
use crate::base::basic;
use crate::base::clock::{Timestamp, roughly};
use crate::config::audit::Otlp;
use crate::credential::keyring::Secret;
use crate::store::Lock;

/// Bytes of record text in one request. Collectors take 4 MiB or more.
const MAX_BATCH: usize = 1 << 20;
const LONGEST_BACKOFF: Duration = Duration::from_secs(30);
const SEVERITY_INFO: u8 = 9;
const SEVERITY_WARN: u8 = 13;

pub async fn export_all(notifier: Arc<Notifier>) {
    let mut backoff = POLL_INTERVAL;
    loop {
        let is_last_round = notifier.finishing.is_cancelled();
        // Store errors are ignored here, since the store logs them itself.
        while let Some(config) = &notifier.gate.settings().config.audit.otlp
            && (!is_last_round
                || (notifier.gate.store.flush().await.is_ok()
                    && notifier.gate.store.chain_records().await.is_ok()))
            && let Ok(true) = export_next(&notifier, config, &mut backoff).await
        {}
        if is_last_round {
            return;
        }
        notifier.finishing.run_until_cancelled(tokio::time::sleep(POLL_INTERVAL)).await;
    }
}

/// Returns whether more is waiting. The log itself is the queue.
async fn export_next(notifier: &Notifier, config: &Otlp, backoff: &mut Duration) -> Result<bool> {
    let store = &notifier.gate.store;
    let [looked_at, claimed, destination] = [(); 3].map(|()| config.destination());
    if !store.read(move |tx| tx.is_export_due(&looked_at)).await? {
        return Ok(false);
    }
    let Some(after) = store.write(Lock::named("exports"), move |tx| tx.claim_export(&claimed, LEASE)).await?
    else {
        return Ok(false);
    };
    let page =
        store.browse(move |tx| query::page(tx, &Filter { after: Some(after), ..Filter::default() })).await?;
    let mut size = 0;
    let has_room = |stored: &&Stored| {
        size += stored.record.len();
        size - stored.record.len() < MAX_BATCH
    };
    let batch = &page[..page.iter().take_while(has_room).count()];
    let last = batch.last().map_or(after, |last| last.seq);
    let (delivered, due) = match send(notifier, config, batch).await {
        Ok(()) => {
            *backoff = POLL_INTERVAL;
            (last, Timestamp::default())
        }
        Err(error) if error.downcast_ref().is_some_and(is_final) => {
            let (first, cause) = (batch.first().map_or(after, |first| first.seq), notifier.describe(&error));
            tracing::error!(
                "records {first} to {last} were not exported, and are not sent again: {cause}. \
                 `tollgate audit export --after {after}` prints them until retention removes them"
            );
            (last, Timestamp::default())
        }
        Err(error) => {
            let asked_for = error.downcast_ref::<Rejected>().and_then(|rejected| rejected.retry_after);
            let wait = asked_for.unwrap_or_default().clamp(*backoff, LONGEST_WAIT);
            *backoff = LONGEST_BACKOFF.min(*backoff * 2);
            let cause = notifier.describe(&error);
            tracing::warn!("cannot export the audit log: {cause}; trying again in {}", roughly(wait));
            (after, Timestamp::now().after(wait))
        }
    };
    store.write(Lock::named("exports"), move |tx| tx.advance_export(&destination, delivered, due)).await?;
    Ok(delivered > after && (batch.len() < page.len() || page.len() == query::MAX_PAGE as usize))
}

/// OTLP forbids sending a batch again after any error status but these four.
fn is_final(rejected: &Rejected) -> bool {
    rejected.status >= 400 && ![429, 502, 503, 504].contains(&rejected.status)
}

pub fn headers<'a>(notifier: &Notifier, config: &'a Otlp) -> Result<Vec<(&'a str, Secret)>> {
    let keyring = &notifier.gate.keyring;
    let headers = config.headers.iter().map(|(name, source)| Ok((name.as_str(), keyring.read(source)?)));
    headers.collect::<Result<_>>().context("cannot read a secret of `audit.otlp.headers`")
}

async fn send(notifier: &Notifier, config: &Otlp, batch: &[Stored]) -> Result<()> {
    let secrets = headers(notifier, config)?;
    let login = config.url.login.as_deref().map(basic::header);
    let mut headers: Vec<_> = secrets.iter().map(|(name, value)| (*name, value.expose_secret())).collect();
    headers.extend(login.as_deref().map(|login| ("authorization", login)));
    let logs = json!({"resourceLogs": [{
        "resource": {"attributes": [text("service.name", "tollgate")]},
        "scopeLogs": [{
            "scope": {"name": "tollgate.audit", "version": env!("CARGO_PKG_VERSION")},
            "logRecords": batch.iter().map(log_record).collect::<Vec<_>>(),
        }],
    }]});
    let reply = notifier.post(&config.url.target, config.path(), &headers, logs.to_string()).await?;
    // OTLP forbids sending these again. The count is a number, or a number in a string.
    let reply: Value = serde_json::from_slice(&reply).unwrap_or_default();
    let rejected = reply["partialSuccess"]["rejectedLogRecords"].to_string();
    if let (Ok(rejected @ 1..), Some(last)) = (rejected.trim_matches('"').parse::<u64>(), batch.last()) {
        tracing::error!(
            "the collector rejected {rejected} of the {} records up to {}",
            batch.len(),
            last.seq
        );
    }
    Ok(())
}

/// The body is the record exactly as it was hashed, so the chain can be checked at the other end.
fn log_record(stored: &Stored) -> Value {
    let record = stored.parsed().record;
    let mut attributes = vec![
        json!({"key": "tollgate.seq", "value": {"intValue": stored.seq.to_string()}}),
        text("tollgate.hash", &stored.hash),
        text("tollgate.kind", &name_of(&record.kind)),
    ];
    attributes.extend(stored.run.as_deref().map(|run| text("tollgate.run", run)));
    attributes.extend(record.reason.as_deref().map(|reason| text("tollgate.reason", reason)));
    json!({
        "timeUnixNano": record.at.millis().saturating_mul(1_000_000).to_string(),
        "severityNumber": if record.reason.is_some() { SEVERITY_WARN } else { SEVERITY_INFO },
        "body": {"stringValue": stored.record},
        "attributes": attributes,
    })
}

fn text(key: &str, value: &str) -> Value {
    json!({"key": key, "value": {"stringValue": value}})
}
