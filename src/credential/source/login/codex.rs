//! Codex CLI's `auth.json`.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use serde_json::{Value, json};

use super::{Format, Tokens, set, text_at};
use crate::base::clock::Timestamp;

pub(super) const FORMAT: Format = Format {
    token_url: "https://auth.openai.com/oauth/token",
    client_id: "app_EMoamEEZ73f0CkXaXp7hrann",
    refresh_token: "/tokens/refresh_token",
    // Codex has none, so this only keeps Tollgate's processes apart.
    lock: ".tollgate-refresh.lock",
    sign_in: "codex login",
    expiry,
    update,
    stand_in,
};

fn expiry(login: &Value) -> Option<Timestamp> {
    let claims = text_at(login, "/tokens/access_token")?.split('.').nth(1)?;
    let claims: Value = serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(claims).ok()?).ok()?;
    Some(Timestamp::from_millis(claims["exp"].as_i64()?.saturating_mul(1000)))
}

fn update(login: &mut Value, tokens: &Tokens) {
    set(login, "/tokens/id_token", tokens.text("id_token"));
    set(login, "/last_refresh", Some(Timestamp::now().to_string()));
}

fn stand_in(login: &Value, stand_in: &str, until: Timestamp) -> Value {
    // Codex reads the account and the plan from it. Without its signature it proves nothing.
    let signed = text_at(login, "/tokens/id_token").and_then(|token| token.rsplit_once('.'));
    json!({
        "auth_mode": "chatgpt",
        "tokens": {
            "id_token": signed.map(|(claims, _)| format!("{claims}.tollgate")),
            "access_token": stand_in,
            "refresh_token": "tollgate",
            "account_id": login["tokens"]["account_id"],
        },
        "last_refresh": until,
    })
}
