//! Bedrock's Invoke with a vendor's own body. Vendors name their limits differently, so none is
//! read or set: the bound is the model's maximum, and the usage is Bedrock's own count.

use http::HeaderMap;

use super::{Format, Progress, number};
use crate::provider::demand::Demand;
use crate::provider::json::{Object, Parsed};
use crate::provider::usage::Tokens;

pub fn read_request(model: &str, body: &Object<'_>, demand: &mut Demand) -> Parsed<()> {
    demand.embedding = model.contains("embed");
    demand.choices = body.count("n")?.max(body.count("num_generations")?).unwrap_or(1);
    demand.read_tier(body, "service_tier")?;
    demand.unbounded_by(body, &["toolConfig"])?;
    let is_text = body.first_of(&["prompt", "inputText", "texts"])?.is_some()
        && body.first_of(&["messages", "images", "inputImage", "inputs"])?.is_none();
    demand.opaque_input = !is_text;
    if demand.embedding && !is_text {
        demand.cannot_bound("the model", model, "bills for media by the item");
    }
    Ok(())
}

/// A whole reply has its counts in headers. Claude's body says more, and is read instead.
pub fn read_headers(format: Format, headers: &HeaderMap, progress: &mut Progress) {
    let text = |name: &str| headers.get(name)?.to_str().ok();
    progress.serve_at(text("x-amzn-bedrock-service-tier"));
    if format != Format::Invoke {
        return;
    }
    let count = |class: &str| text(&format!("x-amzn-bedrock-{class}-token-count"))?.parse().ok();
    progress.tokens = count("input").map(|input| Tokens {
        input,
        cache_read: count("cache-read-input").unwrap_or(0),
        cache_write: count("cache-write-input").unwrap_or(0),
        output: count("output").unwrap_or(0),
        ..Tokens::default()
    });
    progress.is_final = progress.tokens.is_some();
}

/// A stream has its counts in its last event.
pub fn read_reply(reply: &Object<'_>, progress: &mut Progress) {
    let metrics = reply.tree("amazon-bedrock-invocationMetrics");
    if metrics["inputTokenCount"].is_number() {
        progress.is_final = true;
        progress.tokens = Some(Tokens {
            input: number(&metrics["inputTokenCount"]),
            cache_read: number(&metrics["cacheReadInputTokenCount"]),
            cache_write: number(&metrics["cacheWriteInputTokenCount"]),
            output: number(&metrics["outputTokenCount"]),
            ..Tokens::default()
        });
    }
}
