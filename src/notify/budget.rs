//! Noticing that a daily or monthly budget is nearly used up, away from the request path, and saying so.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use futures_util::future::try_join_all;
use serde_json::json;

use super::{Channel, LEASE, Notifier, POLL_INTERVAL, Retry, slack, webhook};
use crate::base::clock::{Timestamp, roughly};
use crate::base::redact;
use crate::proxy::state::ProxyState;
use crate::report::spend::budgets::Kind;
use crate::report::spend::warning::{self, PERCENT, Reach, Spender, Warning};
use crate::store::Lock;
use crate::store::tables::budget_warnings;

/// For what no call here announces: a lowered budget, or the reservations of a process that died.
const LOOK_EVERY: Duration = Duration::from_secs(5);

/// Looks after a call has been settled, at most once a second, and a last time when the process finishes.
pub(super) async fn watch(notifier: Arc<Notifier>) {
    let (gate, closing) = (&notifier.gate, &notifier.closing);
    let mut spenders = Vec::new();
    loop {
        closing.run_until_cancelled(tokio::time::timeout(LOOK_EVERY, gate.spenders.noted())).await;
        let is_last_round = closing.is_cancelled();
        let mut noted = gate.spenders.take();
        spenders.retain(|old: &Spender| noted.iter().all(|new| new.run != old.run));
        noted.append(&mut spenders);
        // The store logs its own errors.
        if look(gate, &noted).await.is_err() {
            spenders = noted;
        }
        if is_last_round {
            return notifier.finishing.cancel();
        }
        closing.run_until_cancelled(tokio::time::sleep(POLL_INTERVAL)).await;
    }
}

pub async fn look(gate: &ProxyState, spenders: &[Spender]) -> crate::store::Result<()> {
    let (settings, reach) = (gate.settings(), if gate.is_attached { Reach::OfSpenders } else { Reach::All });
    if settings.config.budgets.is_empty() || (spenders.is_empty() && reach == Reach::OfSpenders) {
        return Ok(());
    }
    // Their settlements may still be queued.
    try_join_all(spenders.iter().map(|spender| gate.store.flush_under(Lock::run(&spender.run)))).await?;
    for raised in warning::raise(&gate.store, &settings.config, spenders, reach).await? {
        tracing::warn!("{}", warning::describe(&raised));
    }
    Ok(())
}

/// Returns whether there was anything to send.
pub(super) async fn send_next(notifier: &Notifier, channel: &Channel) -> Result<bool> {
    let (store, (name, destination)) = (&notifier.gate.store, channel.names());
    let wanted = destination.clone();
    if store.read(move |tx| tx.due_budget_notice(&wanted)).await?.is_none() {
        return Ok(false);
    }
    let wanted = destination.clone();
    let claiming = store.write(budget_warnings::lock(), move |tx| {
        let (notice, leased_until) = (tx.due_budget_notice(&wanted)?, Timestamp::now().after(LEASE));
        notice.iter().try_for_each(|notice| tx.postpone_budget_notice(notice, &wanted, leased_until))?;
        Ok(notice)
    });
    let Some(notice) = claiming.await? else { return Ok(false) };
    let mut retry = Retry::default();
    if let Err(error) = send(notifier, channel, &notice.warning).await {
        retry = Retry::after(&error, notice.attempts);
        let failure = format!("cannot tell {name} about a budget: {}", notifier.describe(&error));
        match retry.wait {
            Some(wait) => tracing::warn!("{failure}; trying again in {}", roughly(wait)),
            None => tracing::error!("{failure}; giving up"),
        }
    }
    let finishing = store.write(budget_warnings::lock(), move |tx| match retry.wait {
        Some(wait) => tx.postpone_budget_notice(&notice, &destination, Timestamp::now().after(wait)),
        None => tx.remove_budget_notice(&notice, &destination),
    });
    finishing.await?;
    tokio::time::sleep(retry.asked_for).await;
    Ok(true)
}

async fn send(notifier: &Notifier, channel: &Channel, warning: &Warning) -> Result<()> {
    let url = &format!("{}/spend", notifier.console_url);
    let warning = &Warning { account: redact::text(&warning.account).into(), ..warning.clone() };
    match channel {
        Channel::Slack(config) => {
            let text = warning::describe(warning).replacen("the", "The", 1) + ".";
            slack::announce(notifier, config, &format!("A budget has passed {PERCENT}%"), &text, url).await
        }
        Channel::Webhook(config) => {
            let Warning { id, account, period, budget_usd, spent_usd, at, .. } = warning;
            let data = json!({
                "id": id, "of": account, "kind": Kind::of_period(period), "period": period,
                "budget_usd": budget_usd, "spent_usd": spent_usd, "url": url,
            });
            webhook::post(notifier, config, &format!("{id}_warning"), ("budget.warning", *at), data).await
        }
    }
}
