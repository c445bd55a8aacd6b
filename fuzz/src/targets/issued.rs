//! A token in the reply to a login is found, and nothing is that the reply does not have or that a stranger wrote.

use base64::prelude::{BASE64_STANDARD, Engine};
use http::header::AUTHORIZATION;
use http::{HeaderMap, HeaderValue};
use serde_json::{Value, json};
use tollgate::base::json::parse_unambiguous;
use tollgate::credential::issued::{in_body, in_headers, may_be_in};

use super::json::{read_plainly, texts};
use super::models::pick;

const TOKEN: &str = "Zq81xWv7Lm40pKd93RtY5";
#[rustfmt::skip]
const NAMES: [&str; 16] = [
    "access_token", "idToken", "TOKEN", "JWT", "sessionId", "SESSION_ID", "Ticket", "TICKET", "client_secret", "SECRET",
    "apiKey", "APIKey", "API_KEY", "api-key", "access", "lease_id",
];

pub fn check(input: &[u8]) {
    header(input);
    let (found, Some((text, plain))) = (in_body(input), read_plainly(input)) else { return };
    let name = *pick(&NAMES, input.len() as u8);
    let is_found = |body: String| may_be_in(body.as_bytes()) && in_body(body.as_bytes()).contains(TOKEN);

    let Some(reply) = plain else {
        let is_form = input.first().is_some_and(u8::is_ascii_alphabetic);
        assert!(found.is_empty() || is_form);
        return assert!(!is_form || is_found(format!("{text}&{name}={TOKEN}")), "{name}");
    };
    if parse_unambiguous(input).is_err() {
        return assert!(found.is_empty());
    }
    let given = texts(&reply);
    assert!(found.iter().all(|token| given.iter().any(|text| holds(text, token))), "{found:?}");
    let in_json = |value: Value| in_body(value.to_string().as_bytes());
    // A list, a user's own fields and what lies deep inside are stored data.
    for stored in [json!([reply]), json!({"metadata": reply}), json!({"a": {"b": {"c": reply}}})] {
        assert!(in_json(stored).is_empty());
    }
    let beside = json!({"data": reply, name: TOKEN}).to_string();
    assert!(parse_unambiguous(beside.as_bytes()).is_err() || is_found(beside), "{name}");
}

fn header(value: &[u8]) {
    let Ok(value) = HeaderValue::from_bytes(value) else { return };
    let found = in_headers(&HeaderMap::from_iter([(AUTHORIZATION, value.clone())]));
    assert!(found.iter().all(|token| holds(value.to_str().unwrap(), token)), "{found:?}");
}

/// As it is, or in a Basic login.
fn holds(text: &str, token: &str) -> bool {
    let login = text.split_once(' ').and_then(|(_, login)| BASE64_STANDARD.decode(login.trim()).ok());
    text.contains(token) || login.is_some_and(|login| String::from_utf8_lossy(&login).contains(token))
}
