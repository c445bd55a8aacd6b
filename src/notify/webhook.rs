//! Events signed as Standard Webhooks (standardwebhooks.com) lays down.

use anyhow::{Context, Result};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use secrecy::ExposeSecret;
use serde_json::{Value, json};

use super::{Notifier, hmac_sha256};
use crate::approval::{Approval, State};
use crate::base::basic;
use crate::base::clock::Timestamp;
use crate::base::redact::Redacted;
use crate::config::approvals::Webhook;

const SHORTEST_KEY: usize = 24;

pub async fn send(
    notifier: &Notifier,
    config: &Webhook,
    approval: &Redacted<Approval>,
    is_outcome: bool,
) -> Result<Option<String>> {
    // The request may be large and private. A receiver that needs it asks the admin API.
    let mut approval = Approval { request: None, ..Approval::clone(approval) };
    let (event, at) = match &approval.decision {
        _ if !is_outcome => ("asked", approval.created_at),
        Some(decision) => ("decided", decision.at),
        None => ("decided", approval.expires_at.min(Timestamp::now())),
    };
    if !is_outcome {
        // An event says what was so when it happened, however late it is sent.
        (approval.state, approval.decision) = (State::Pending, None);
    }
    let mut data = serde_json::to_value(&approval)?;
    // These go on changing after the event.
    if let Some(fields) = data.as_object_mut() {
        fields.retain(|name, _| !["copies", "delivered", "delivery", "expires_at"].contains(&name.as_str()));
    }
    data["url"] = crate::control::approval_url(&notifier.console_url, &approval.id).into();
    post(notifier, config, &format!("{}_{event}", approval.id), (&format!("approval.{event}"), at), data)
        .await?;
    Ok((!is_outcome).then(String::new))
}

/// Sends one event: its type, when it happened, and its data.
pub async fn post(
    notifier: &Notifier,
    config: &Webhook,
    id: &str,
    (kind, at): (&str, Timestamp),
    data: Value,
) -> Result<()> {
    let body = json!({"type": kind, "timestamp": at, "data": data}).to_string();
    let now = (Timestamp::now().millis() / 1000).to_string();
    let signature = sign(&key(notifier, config)?, id, &now, &body);
    let login = config.url.login.as_deref().map(basic::header);
    let mut headers =
        vec![("webhook-id", id), ("webhook-timestamp", &now), ("webhook-signature", &signature)];
    headers.extend(login.as_deref().map(|login| ("authorization", login)));
    notifier.post(&config.url.target, &config.url.path, &headers, body).await.map(drop)
}

pub fn key(notifier: &Notifier, config: &Webhook) -> Result<Vec<u8>> {
    decode(notifier.secret(&config.secret)?.expose_secret()).context(
        "`approvals.webhook.secret` must be whsec_ and then at least 24 bytes in base64; \
         make one with: echo whsec_$(openssl rand -base64 32)",
    )
}

fn decode(secret: &str) -> Option<Vec<u8>> {
    let key = BASE64_STANDARD.decode(secret.strip_prefix("whsec_").unwrap_or(secret)).ok();
    key.filter(|key| key.len() >= SHORTEST_KEY)
}

fn sign(key: &[u8], id: &str, timestamp: &str, body: &str) -> String {
    format!("v1,{}", BASE64_STANDARD.encode(hmac_sha256(key, format!("{id}.{timestamp}.{body}").as_bytes())))
}

#[cfg(test)]
mod tests {
    #[test]
    fn signs_the_published_example() {
        let key = super::decode(concat!("whsec", "_MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw")).unwrap();
        assert_eq!(
            super::sign(&key, "msg_p5jXN8AQM9LWM0D4loKWxJek", "1614265330", r#"{"test": 2432232314}"#),
            "v1,g0hM9SsE+OTPJTGt/tmIKtSyZlE3uFJELVlNIOLJ1OE="
        );
    }
}
