//! The spend cap in depth: every provider, every way of fitting and settling a call, limits and the kill switch.

mod batches;
mod bounds;
mod cap;
mod ending;
mod families;
mod fitting;
mod limits;
mod media;
mod new_models;
mod ollama;
mod periods;
mod presets;
mod pricing;
mod realtime;
mod recordings;
mod routers;
pub mod settling;
pub mod socket;
mod tasks;

use http::Response;
use serde_json::Value;
use tokio::sync::watch;

use crate::support::*;

async fn start(config: &str, origin: &Origin) -> Gateway {
    Tollgate::with_providers(config, origin).start().await
}

async fn provider() -> Origin {
    Origin::new(Transport::Tls, bill_the_limit).await
}

/// Bills the limit, but answers no call until the switch is set. Counts every input as 10 tokens.
async fn held_provider() -> (Origin, watch::Sender<bool>) {
    let (switch, released) = watch::channel(false);
    let origin = Origin::new(Transport::Tls, move |seen: Seen| {
        let mut released = released.clone();
        async move {
            if seen.is_token_count() {
                return ok(r#"{"input_tokens":10}"#);
            }
            released.wait_for(|released| *released).await.ok();
            bill_the_limit(seen).await
        }
    });
    (origin.await, switch)
}

fn json_reply(body: &Value) -> Response<Body> {
    respond(200, &[("content-type", "application/json")], full(body.to_string()))
}

fn openai(gate: &Gateway, path: &str, body: Value) -> Call {
    post_json(&format!("https://api.openai.com/v1/{path}"), body).bearer(&gate.agent.env["OPENAI_API_KEY"])
}

/// A form with these fields and a file, for OpenAI.
fn upload(path: &str, fields: &[(&str, &str)], file: &[u8]) -> Call {
    let part = "--boundary\r\nContent-Disposition: form-data; name=";
    let fields: String =
        fields.iter().map(|(name, value)| format!("{part}\"{name}\"\r\n\r\n{value}\r\n")).collect();
    let start = format!("{fields}{part}\"file\"; filename=\"a\"\r\n\r\n");
    post(
        &format!("https://api.openai.com/v1/{path}"),
        [start.as_bytes(), file, b"\r\n--boundary--\r\n"].concat(),
    )
    .header("content-type", "multipart/form-data; boundary=boundary")
}

fn sse(events: &[Value]) -> String {
    events.iter().map(|event| format!("data: {event}\n\n")).collect()
}

/// `base`, with the members of `changes` laid over it.
fn with(mut base: Value, changes: Value) -> Value {
    base.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    base
}

fn usd(amount: &Value) -> f64 {
    amount.as_f64().unwrap_or_else(|| panic!("{amount} is not an amount"))
}

fn has_flag(record: &Value, flag: &str) -> bool {
    record["flags"].as_array().is_some_and(|flags| flags.contains(&flag.into()))
}

fn chat_limit(seen: &Seen) -> u64 {
    seen.json()["max_completion_tokens"].as_u64().unwrap()
}
