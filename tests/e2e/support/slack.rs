//! Slack on loopback, after docs.slack.dev: the Web API, Block Kit's limits, signed clicks and Socket Mode.

use std::sync::Arc;

use aws_lc_rs::hmac;
use futures_util::{SinkExt, StreamExt};
use serde_json::{Value, json};
use tokio::sync::{Mutex, mpsc};
use tokio_tungstenite::tungstenite::Message;

use super::{Call, Journal, Origin, Seen, Tollgate, Transport, eventually, ok, post};

pub const BOT_TOKEN: &str = "bot-token-for-the-tests";
pub const APP_TOKEN: &str = "app-token-for-the-tests";
pub const SIGNING_SECRET: &str = "signing-secret-for-the-tests";
pub const MESSAGE_TS: &str = "1503435956.000247";

pub struct Slack {
    pub api: Origin,
    pub sockets: Origin,
    /// What the app sent over Socket Mode.
    pub acknowledged: Journal<Value>,
    envelopes: mpsc::UnboundedSender<Value>,
}

impl Slack {
    pub async fn start() -> Self {
        let (envelopes, queue) = mpsc::unbounded_channel::<Value>();
        let (queue, acknowledged) = (Arc::new(Mutex::new(queue)), Journal::default());
        let journal = acknowledged.clone();
        let sockets = Origin::raw(Transport::TlsHttp1Only, move |wire| {
            let (queue, journal) = (queue.clone(), journal.clone());
            async move {
                let mut socket = tokio_tungstenite::accept_async(wire.0).await.unwrap();
                let (mut queue, mut next) = (queue.lock().await, Some(json!({"type": "hello"})));
                while let Some(envelope) = next {
                    socket.send(Message::text(envelope.to_string())).await.unwrap();
                    if envelope["type"] == "disconnect" {
                        return;
                    } else if envelope["type"] != "hello" {
                        journal
                            .push(socket.next().await.unwrap().unwrap().to_text().unwrap().parse().unwrap());
                    }
                    next = queue.recv().await;
                }
            }
        });
        let api = Origin::new(Transport::Tls, async |seen| ok(answer(&seen).to_string()));
        Self { api: api.await, sockets: sockets.await, acknowledged, envelopes }
    }

    pub fn serve(&self, tollgate: Tollgate) -> Tollgate {
        let routed = tollgate.route("slack.com:443", &self.api).route("wss.slack.com:443", &self.sockets);
        routed.env("BOT", BOT_TOKEN).env("APP", APP_TOKEN).env("SIGNING", SIGNING_SECRET)
    }

    pub fn push(&self, envelope: Value) {
        self.envelopes.send(envelope).unwrap();
    }

    /// The arguments of each call of this method that Slack accepted.
    pub fn calls(&self, method: &str) -> Vec<Value> {
        let is_wanted = |seen: &Seen| seen.target == format!("/api/{method}") && answer(seen)["ok"] == true;
        self.api.requests().into_iter().filter(is_wanted).map(|seen| seen.json()).collect()
    }

    pub async fn call(&self, method: &str, index: usize) -> Value {
        eventually(method, async || self.calls(method).into_iter().nth(index)).await
    }
}

/// Slack reports a failure with status 200.
fn answer(seen: &Seen) -> Value {
    let (arguments, method) = (seen.json(), seen.target.trim_start_matches("/api/"));
    let token = if method == "apps.connections.open" { APP_TOKEN } else { BOT_TOKEN };
    let is_block = |block: &Value| {
        let limit = if block["type"] == "header" { 150 } else { 3000 };
        block["text"]["text"].as_str().is_none_or(|text| (1..=limit).contains(&text.chars().count()))
    };
    let blocks = arguments["blocks"].as_array().cloned().unwrap_or_default();
    let error = match method {
        _ if seen.header("authorization") != Some(&format!("Bearer {token}")) => "invalid_auth",
        _ if blocks.len() > 50 || !blocks.iter().all(is_block) => "invalid_blocks",
        _ if arguments["blocks"].to_string().len() > 13_000 => "msg_blocks_too_long",
        "apps.connections.open" => {
            return json!({"ok": true, "url": "wss://wss.slack.com/link/?ticket=1234-5678"});
        }
        "chat.update" | "chat.postEphemeral" if arguments["channel"] != "C123ABC456" => "channel_not_found",
        "chat.update" if arguments["ts"] != MESSAGE_TS => "message_not_found",
        "chat.postMessage" | "chat.update" | "chat.postEphemeral" => {
            return json!({"ok": true, "channel": "C123ABC456", "ts": MESSAGE_TS});
        }
        _ => "unknown_method",
    };
    json!({"ok": false, "error": error})
}

pub fn buttons(message: &Value) -> Vec<Value> {
    let actions = message["blocks"].as_array().unwrap().iter().find(|block| block["type"] == "actions");
    actions.map(|block| block["elements"].as_array().unwrap().clone()).unwrap_or_default()
}

/// The payload for `user` typing into the message's field and clicking the button with this label.
pub fn click(message: &Value, label: &str, user: &str, typed: Option<&str>) -> Value {
    let button = buttons(message).into_iter().find(|button| button["text"]["text"] == label).unwrap();
    let input = message["blocks"].as_array().unwrap().iter().find(|block| block["type"] == "input").unwrap();
    let (block, field) =
        (input["block_id"].as_str().unwrap(), input["element"]["action_id"].as_str().unwrap());
    json!({
        "type": "block_actions",
        "user": {"id": user, "username": "approver", "team_id": "T123"},
        "channel": {"id": "C123ABC456", "name": "approvals"},
        "container": {"type": "message", "message_ts": MESSAGE_TS, "channel_id": "C123ABC456"},
        "state": {"values": {block: {field: {"type": "plain_text_input", "value": typed}}}},
        "actions": [button],
    })
}

pub fn hmac_sha256(key: &[u8], message: &str) -> hmac::Tag {
    hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), message.as_bytes())
}

pub fn signed_click(url: &str, payload: &Value, secret: &str, seconds_ago: u64) -> Call {
    let body =
        form_urlencoded::Serializer::new(String::new()).append_pair("payload", &payload.to_string()).finish();
    let timestamp = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs() - seconds_ago;
    let signature = hex::encode(hmac_sha256(secret.as_bytes(), &format!("v0:{timestamp}:{body}")));
    post(url, body)
        .header("content-type", "application/x-www-form-urlencoded")
        .header("x-slack-request-timestamp", &timestamp.to_string())
        .header("x-slack-signature", &format!("v0={signature}"))
}
