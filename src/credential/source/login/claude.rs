//! Claude Code's `.credentials.json`.

use std::time::Duration;

use serde_json::{Value, json};

use super::{Format, Tokens, set};
use crate::base::clock::Timestamp;

const DAY: Duration = Duration::from_secs(24 * 3600);

pub(super) const FORMAT: Format = Format {
    token_url: "https://platform.claude.com/v1/oauth/token",
    client_id: "9d1c250a-e61b-44d9-88ed-5944d1962f5e",
    refresh_token: "/claudeAiOauth/refreshToken",
    // The same lock that Claude Code takes.
    lock: ".oauth_refresh.lock",
    sign_in: "claude auth login",
    expiry,
    update,
    stand_in,
};

fn expiry(login: &Value) -> Option<Timestamp> {
    login["claudeAiOauth"]["expiresAt"].as_i64().map(Timestamp::from_millis)
}

fn update(login: &mut Value, tokens: &Tokens) {
    let after = |life| Timestamp::now().after(life).millis();
    // Left in the past, it would have the token refreshed for every call.
    set(login, "/claudeAiOauth/expiresAt", Some(after(tokens.seconds("expires_in").unwrap_or(DAY / 24))));
    set(login, "/claudeAiOauth/refreshTokenExpiresAt", tokens.seconds("refresh_token_expires_in").map(after));
}

fn stand_in(login: &Value, stand_in: &str, until: Timestamp) -> Value {
    let real = &login["claudeAiOauth"];
    json!({"claudeAiOauth": {
        "accessToken": stand_in,
        "refreshToken": null,
        "expiresAt": until.after(DAY).millis(),
        "scopes": real["scopes"],
        "subscriptionType": real["subscriptionType"],
        "rateLimitTier": real["rateLimitTier"],
    }})
}
