//! Socket Mode: clicks come over a WebSocket that Tollgate opens, so it needs no public URL.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use futures_util::{SinkExt, StreamExt};
use serde_json::{Value, json};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message;

use crate::base::clock::roughly;
use crate::config::approvals::Slack;
use crate::config::credential::SecretSource;
use crate::config::file::Url;
use crate::notify::{Notifier, POLL_INTERVAL, TIMEOUT};
use crate::upstream::dial::Duplex;

/// A connection that is silent for this long gets a ping, and after twice this is given up.
const SILENCE: Duration = Duration::from_secs(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

type Socket = WebSocketStream<Box<dyn Duplex>>;

pub async fn stay_connected(notifier: Arc<Notifier>) {
    let mut pause = POLL_INTERVAL;
    loop {
        if let Some(token) = current(&notifier).and_then(|config| config.app_token) {
            let started = Instant::now();
            let ended = listen(&notifier, &token).await;
            // Slack closes healthy connections every few hours, so a long-lived one resets the backoff.
            if started.elapsed() > LONGEST_PAUSE {
                pause = POLL_INTERVAL;
                continue;
            }
            pause = if ended.is_ok() { POLL_INTERVAL } else { (pause * 2).min(LONGEST_PAUSE) };
            if let Err(error) = ended {
                let why = notifier.describe(&error);
                tracing::warn!("cannot receive clicks from Slack: {why}; trying again in {}", roughly(pause));
            }
        }
        tokio::time::sleep(pause).await;
    }
}

fn current(notifier: &Notifier) -> Option<Slack> {
    notifier.gate.settings().config.approvals.slack.clone()
}

async fn connect(notifier: &Notifier, token: &SecretSource) -> Result<Socket> {
    let opened = super::call(notifier, token, "apps.connections.open", json!({})).await?;
    // The address holds a ticket, so no error shows it.
    let address = opened["url"].as_str().filter(|url| url.starts_with("wss://"));
    let (address, url) = (address.and_then(|address| Some((address, address.parse::<Url>().ok()?))))
        .context("Slack gave no wss:// address")?;
    let upstream = &notifier.gate.settings().upstream;
    let stream = upstream.connect_secured(&upstream.router.vet(&url.target, |_| false).await?).await?;
    Ok(tokio_tungstenite::client_async(address, stream).await?.0)
}

/// Returns when Slack asks for a new connection, or the config no longer has this token.
async fn listen(notifier: &Arc<Notifier>, token: &SecretSource) -> Result<()> {
    let connecting = tokio::time::timeout(TIMEOUT, connect(notifier, token));
    let mut socket = connecting.await.context("it did not answer in time")??;
    loop {
        let message = receive(&mut socket).await?;
        // Read anew for each click, so that a reload that takes an approver off the list holds at once.
        let config = current(notifier).filter(|config| config.app_token.as_ref() == Some(token));
        let Some(config) = config else { return Ok(()) };
        let Message::Text(text) = message else { continue };
        let envelope: Value = serde_json::from_str(&text).context("it sent something other than JSON")?;
        if let Some(id) = envelope["envelope_id"].as_str() {
            socket.send(Message::text(json!({"envelope_id": id}).to_string())).await?;
        }
        match envelope["type"].as_str() {
            Some("disconnect") if envelope["reason"] == "link_disabled" => bail!("Socket Mode is turned off"),
            Some("disconnect") => return Ok(()),
            Some("interactive") => {
                let own = notifier.clone();
                notifier
                    .senders
                    .spawn(async move { super::clicked(&own, &config, &envelope["payload"]).await });
            }
            _ => {}
        }
    }
}

async fn receive(socket: &mut Socket) -> Result<Message> {
    for _ in 0..2 {
        match tokio::time::timeout(SILENCE, socket.next()).await {
            Ok(message) => return Ok(message.context("it closed the connection")??),
            Err(_) => socket.send(Message::Ping(Default::default())).await?,
        }
    }
    bail!("the connection went silent")
}
