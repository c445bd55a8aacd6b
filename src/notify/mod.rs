//! Telling Slack and a webhook about held calls and budgets, and a collector about every record. All processes on a store
//! share the work.

pub mod budget;
mod otlp;
mod slack;
mod view;
mod webhook;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use bytes::Bytes;
use http::header::RETRY_AFTER;
use http::{Method, Response};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use self::view::View;
use crate::approval::delivery::Delivery;
use crate::approval::{QUEUE_CHANGED, decide};
use crate::base::clock::roughly;
use crate::base::target::Target;
use crate::config::approvals::{Approvals, Slack, Webhook};
use crate::config::credential::SecretSource;
use crate::control::Control;
use crate::control::client;
use crate::credential::keyring::Secret;
use crate::proxy::state::ProxyState;
use crate::store::tables::notices::{self, Notice};

const TIMEOUT: Duration = Duration::from_secs(15);
/// Longer than any attempt. After it, another process takes over from one that died while sending.
const LEASE: Duration = Duration::from_secs(30);
const RETRY_AFTER_SECONDS: [u64; 7] = [1, 5, 15, 60, 300, 900, 1800];
const LONGEST_WAIT: Duration = Duration::from_secs(3600);
const POLL_INTERVAL: Duration = Duration::from_secs(1);
const USUALLY_SENT_WITHIN: Duration = Duration::from_secs(2);
const FINISH_WITHIN: Duration = Duration::from_secs(5);

pub struct Notifier {
    gate: Arc<ProxyState>,
    console_url: String,
    control: Control,
    closing: CancellationToken,
    /// Follows `closing`, once the last warnings about budgets are stored for the senders to find.
    finishing: CancellationToken,
    senders: TaskTracker,
}

enum Channel {
    Slack(Slack),
    Webhook(Webhook),
}

/// A reply that is not a success.
#[derive(Debug, thiserror::Error)]
#[error("{target} answered with status {status}")]
struct Rejected {
    target: Target,
    status: u16,
    retry_after: Option<Duration>,
}

#[derive(Clone, Copy, Default)]
struct Retry {
    /// None if there is to be no further attempt.
    wait: Option<Duration>,
    /// What the destination's `Retry-After` said.
    asked_for: Duration,
}

impl Retry {
    fn after(error: &anyhow::Error, attempts: u32) -> Self {
        let asked_for = error.downcast_ref::<Rejected>().and_then(|rejected| rejected.retry_after);
        let asked_for = asked_for.unwrap_or_default().min(LONGEST_WAIT);
        let seconds = RETRY_AFTER_SECONDS.get(attempts as usize - 1);
        Self { wait: seconds.map(|seconds| Duration::from_secs(*seconds).max(asked_for)), asked_for }
    }
}

impl Notifier {
    /// Fails if a secret is missing: calls would wait for someone who was never told.
    pub fn start(gate: &Arc<ProxyState>, console_url: &str) -> Result<Arc<Self>> {
        let notifier = Arc::new(Self {
            gate: gate.clone(),
            console_url: console_url.to_owned(),
            control: Control::Local(gate.store.clone()),
            closing: CancellationToken::new(),
            finishing: CancellationToken::new(),
            senders: TaskTracker::new(),
        });
        let config = &gate.settings().config.approvals;
        config.secrets().try_for_each(|source| notifier.secret(source).map(drop))?;
        config.webhook.iter().try_for_each(|config| webhook::key(&notifier, config).map(drop))?;
        let collector = &gate.settings().config.audit.otlp;
        collector.iter().try_for_each(|config| otlp::headers(&notifier, config).map(drop))?;
        // One task for each destination, so that one service being down does not delay the other.
        notifier.senders.spawn(notifier.clone().send_all(|config| config.slack.clone().map(Channel::Slack)));
        notifier
            .senders
            .spawn(notifier.clone().send_all(|config| config.webhook.clone().map(Channel::Webhook)));
        notifier.senders.spawn(otlp::export_all(notifier.clone()));
        notifier.senders.spawn(budget::watch(notifier.clone()));
        gate.spawn_background(slack::socket::stay_connected(notifier.clone()));
        Ok(notifier)
    }

    /// For the admin listener. They verify a signature of their own.
    pub fn routes(self: &Arc<Self>) -> axum::Router {
        slack::callback::routes().with_state(self.clone())
    }

    /// Sends what is due now. The rest stays in the store for the next process.
    pub async fn finish(&self) {
        self.closing.cancel();
        self.senders.close();
        tokio::time::timeout(FINISH_WITHIN, self.senders.wait()).await.ok();
    }

    async fn send_all(self: Arc<Self>, choose: fn(&Approvals) -> Option<Channel>) {
        let mut changes = self.gate.store.subscribe(QUEUE_CHANGED);
        loop {
            let is_last_round = self.finishing.is_cancelled();
            // Store errors are ignored here, since the store logs them itself.
            while let Some(channel) = choose(&self.gate.settings().config.approvals)
                && let Ok(true) = self.send_next(&channel).await
            {}
            if is_last_round {
                return;
            }
            tokio::select! {
                () = changes.changed() => {}
                () = tokio::time::sleep(POLL_INTERVAL) => {}
                () = self.finishing.cancelled() => {}
            }
        }
    }

    /// Returns whether there was anything to send.
    async fn send_next(&self, channel: &Channel) -> Result<bool> {
        let (store, (name, destination)) = (&self.gate.store, channel.names());
        let wanted = destination.clone();
        if store.read(move |tx| tx.due_notice(&wanted)).await?.is_none() {
            return budget::send_next(self, channel).await;
        }
        let claimed = store.write(notices::lock(), move |tx| tx.claim_notice(&destination, LEASE)).await?;
        let Some(notice) = claimed else { return Ok(false) };
        let error = match self.send(channel, &notice).await {
            Ok(receipt) => {
                let follows = matches!(channel, Channel::Slack(_));
                let completing = store.write(notices::lock(), move |tx| {
                    notice.complete(tx, receipt.as_deref())?;
                    if follows { notice.follow_stages(tx) } else { Ok(()) }
                });
                completing.await?;
                return Ok(true);
            }
            Err(error) => error,
        };
        let failure = format!("cannot tell {name} about {}: {}", notice.approval, self.describe(&error));
        let Retry { wait, asked_for } = Retry::after(&error, notice.attempts);
        if let Some(wait) = wait {
            store.write(notices::lock(), move |tx| notice.postpone(tx, wait)).await?;
            tracing::warn!("{failure}; trying again in {}", roughly(wait));
        } else {
            // A webhook can still use the outcome, but in Slack there is no message to update.
            let goes_on = matches!(channel, Channel::Webhook(_)) && notice.receipt.is_none();
            store.write(notices::lock(), move |tx| notice.complete(tx, goes_on.then_some(""))).await?;
            tracing::error!("{failure}; giving up");
        }
        // A rate limit is on the destination, so the other notices wait too.
        tokio::time::sleep(asked_for).await;
        Ok(true)
    }

    /// Returns a receipt if the outcome is still to be told.
    async fn send(&self, channel: &Channel, notice: &Notice) -> Result<Option<String>> {
        if matches!(channel, Channel::Slack(_)) {
            self.await_delivery(&notice.approval).await?;
        }
        let view = View::of(self.control.approval(&notice.approval).await?)?;
        match channel {
            Channel::Slack(config) => slack::send(self, config, &view, notice.receipt.as_deref()).await,
            Channel::Webhook(config) => {
                webhook::send(self, config, &view.approval, notice.receipt.is_some()).await
            }
        }
    }

    /// An approved call usually leaves at once, and then one update of its message can say so.
    async fn await_delivery(&self, id: &str) -> Result<()> {
        let mut changes = self.gate.store.subscribe(id);
        loop {
            let id = id.to_owned();
            let approval = self.gate.store.read(move |tx| decide::find(tx, &id)).await?;
            let open =
                approval.filter(|approval| approval.delivery.as_ref().is_some_and(Delivery::may_change));
            let Some(decision) = open.and_then(|approval| approval.decision) else { return Ok(()) };
            let left = decision.at.after(USUALLY_SENT_WITHIN).remaining().min(USUALLY_SENT_WITHIN);
            if tokio::time::timeout(left, changes.changed()).await.is_err() {
                return Ok(());
            }
        }
    }

    async fn post(
        &self,
        target: &Target,
        path: &str,
        headers: &[(&str, &str)],
        json: String,
    ) -> Result<Bytes> {
        let upstream = &self.gate.settings().upstream;
        let reply =
            client::send(upstream, TIMEOUT, Method::POST, target, path, headers, Some(json.into())).await?;
        if reply.status().is_success() {
            return Ok(reply.into_body());
        }
        Err(Rejected {
            target: target.clone(),
            status: reply.status().as_u16(),
            retry_after: retry_after(&reply),
        }
        .into())
    }

    fn secret(&self, source: &SecretSource) -> Result<Secret> {
        self.gate.keyring.read(source).context("cannot read a secret of `[approvals]`")
    }

    fn describe(&self, error: &anyhow::Error) -> String {
        self.gate.broker.describe(error)
    }
}

impl Channel {
    /// The destination's name for messages, and its key in the outbox.
    fn names(&self) -> (&'static str, String) {
        match self {
            Self::Slack(config) => ("Slack", config.destination()),
            Self::Webhook(config) => ("the webhook", config.destination()),
        }
    }
}

fn retry_after(reply: &Response<Bytes>) -> Option<Duration> {
    reply.headers().get(RETRY_AFTER)?.to_str().ok()?.parse().ok().map(Duration::from_secs)
}

fn hmac_sha256(key: &[u8], message: &[u8]) -> aws_lc_rs::hmac::Tag {
    aws_lc_rs::hmac::sign(&aws_lc_rs::hmac::Key::new(aws_lc_rs::hmac::HMAC_SHA256, key), message)
}
