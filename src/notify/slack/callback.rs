//! Clicks that Slack posts to the admin listener.

use std::sync::Arc;

use axum::Router;
use axum::extract::State;
use axum::routing::post;
use bytes::Bytes;
use http::{HeaderMap, StatusCode};
use secrecy::ExposeSecret;
use serde_json::Value;

use crate::base::clock::Timestamp;
use crate::base::crypto::same_secret;
use crate::notify::{Notifier, hmac_sha256};

/// As Slack advises. A replay within it changes nothing, since an approval is decided only once.
const REPLAY_WINDOW_SECONDS: u64 = 300;

pub fn routes() -> Router<Arc<Notifier>> {
    Router::new().route("/slack/interactions", post(receive))
}

async fn receive(
    State(notifier): State<Arc<Notifier>>,
    headers: HeaderMap,
    body: Bytes,
) -> (StatusCode, &'static str) {
    let config = notifier.gate.settings().config.approvals.slack.clone();
    let secret = config.as_ref().and_then(|config| notifier.secret(config.signing_secret.as_ref()?).ok());
    let Some((config, secret)) = config.zip(secret) else {
        return (StatusCode::NOT_FOUND, "`approvals.slack.signing_secret` is not set\n");
    };
    let header = |name| headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
    let (timestamp, signature) = (header("x-slack-request-timestamp"), header("x-slack-signature"));
    if !is_signed(secret.expose_secret(), timestamp, &body, signature, Timestamp::now()) {
        return (StatusCode::UNAUTHORIZED, "the signature is wrong, or more than five minutes off\n");
    }
    let field = form_urlencoded::parse(&body).find(|(name, _)| name == "payload");
    let Some(payload) = field.and_then(|(_, json)| serde_json::from_str::<Value>(&json).ok()) else {
        return (StatusCode::BAD_REQUEST, "expected a form with JSON in `payload`\n");
    };
    // Slack wants its answer within three seconds.
    notifier.senders.clone().spawn(async move { super::clicked(&notifier, &config, &payload).await });
    (StatusCode::OK, "")
}

fn is_signed(secret: &str, timestamp: &str, body: &[u8], signature: &str, now: Timestamp) -> bool {
    let is_fresh =
        timestamp.parse().is_ok_and(|then: i64| then.abs_diff(now.millis() / 1000) <= REPLAY_WINDOW_SECONDS);
    let tag = hmac_sha256(secret.as_bytes(), &[b"v0:", timestamp.as_bytes(), b":", body].concat());
    is_fresh && same_secret(format!("v0={}", hex::encode(tag)).as_bytes(), signature.as_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn accepts_slacks_published_example_for_five_minutes() {
        let body = "token=xyzz0WbapA4vBCDEFasx0q6G&team_id=T1DC2JH3J&team_domain=testteamnow&channel_id=G8PSS9T3V\
                    &channel_name=foobar&user_id=U2CERLKJA&user_name=roadrunner&command=%2Fwebhook-collect&text=\
                    &response_url=https%3A%2F%2Fhooks.slack.com%2Fcommands%2FT1DC2JH3J%2F397700885554%2F96rGlfmibIGlgcZRskXaIFfN\
                    &trigger_id=398738663015.47445629121.803a0bc887a14d10d2c447fce8b6703c";
        let check = |body: &str, seconds_later: i64| {
            let signature = "v0=a2114d57b48eac39b9ad189dd8316235a7b4a8d21a10bd27519666489c69b503";
            let now = Timestamp::from_millis((1_531_420_618 + seconds_later) * 1000);
            is_signed("8f742231b10e8888abcd99yyyzzz85a5", "1531420618", body.as_bytes(), signature, now)
        };
        assert!(check(body, 0) && check(body, 300));
        assert!(!check(body, 301) && !check(body, -301) && !check(&body[1..], 0));
    }
}
