//! Bedrock's Converse API.

use super::{Progress, messages, number, total_where};
use crate::provider::content::{deeper, read_cache_mark};
use crate::provider::demand::Demand;
use crate::provider::json::{Object, Parsed};
use crate::provider::usage::Tokens;

/// Keys of a block that is billed for no more than the text that it holds.
const TEXT_KEYS: &[&str] = &["text", "json", "toolUse", "toolResult", "reasoningContent", "cachePoint"];
/// Vendors' own fields, which could override the limit or multiply the reply.
const OVERRIDES: &[&str] = &["max_tokens", "max_completion_tokens", "max_gen_len", "max_new_tokens", "n"];

pub fn read_request(model: &str, body: &Object<'_>, demand: &mut Demand) -> Parsed<()> {
    demand.read_limit(&body.object("inferenceConfig")?, &["inferenceConfig", "maxTokens"])?;
    demand.read_tier(&body.object("serviceTier")?, "type")?;
    demand.read_tier(&body.object("performanceConfig")?, "latency")?;
    if model.contains(":prompt/") {
        demand.cannot_bound("the stored prompt", model, "sets its own limit and tools");
    }
    let vendor = body.object("additionalModelRequestFields")?;
    messages::read_options(&vendor, demand)?;
    demand.unbounded_by(&vendor, OVERRIDES)?;
    demand.unbounded_by(&vendor.object("inferenceConfig")?, &["maxTokens", "max_new_tokens"])?;
    demand.opaque_by(&vendor, &["system", "messages"])?;
    demand.uncountable |=
        vendor.first_of(&["system", "messages", "tools"])?.is_some() || body.has("outputConfig")?;
    demand.extras.uses_tool_prompt |= body.first_of(&["toolConfig", "outputConfig"])?.is_some();

    body.object("toolConfig")?.each("tools", |tool| {
        for (kind, _) in tool.members().filter(|(kind, _)| !matches!(*kind, "toolSpec" | "cachePoint")) {
            demand.server_tool(kind);
        }
        read_cache_mark(tool, "cachePoint", demand)
    })?;
    body.each("system", |block| read_block(block, demand, 0))?;
    body.each("messages", |message| message.each("content", |block| read_block(block, demand, 0)))
}

fn read_block(block: &Object<'_>, demand: &mut Demand, depth: u8) -> Parsed<()> {
    let depth = deeper(depth)?;
    let image =
        block.object("image").and_then(|image| image.object("source")?.get("bytes")).unwrap_or_default();
    if image.is_some() {
        demand.add_inline_image(image);
    }
    demand.opaque_input |=
        !block.members().all(|(key, _)| TEXT_KEYS.contains(&key) || (key == "image" && image.is_some()));
    read_cache_mark(block, "cachePoint", demand)?;
    block.object("toolResult")?.each("content", |inner| read_block(inner, demand, depth))
}

pub fn count_body(body: &Object<'_>) -> String {
    let counted = body.only(&["messages", "system", "toolConfig", "additionalModelRequestFields"]);
    format!(r#"{{"input":{{"converse":{counted}}}}}"#)
}

/// A stream has the same fields as a whole reply, in its `messageStop` and `metadata` events.
pub fn read_reply(reply: &Object<'_>, progress: &mut Progress) {
    progress.hit_limit |= reply.text("stopReason").as_deref() == Some("max_tokens");
    let usage = reply.tree("usage");
    if !usage["inputTokens"].is_number() {
        return;
    }
    let long_writes = total_where(&usage["cacheDetails"], "ttl", &["1h"], "inputTokens");
    progress.is_final = true;
    progress.serve_at(reply.tree("serviceTier")["type"].as_str());
    progress.tokens = Some(Tokens {
        input: number(&usage["inputTokens"]),
        cache_read: number(&usage["cacheReadInputTokens"]),
        cache_write: number(&usage["cacheWriteInputTokens"]).saturating_sub(long_writes),
        cache_write_long: long_writes,
        output: number(&usage["outputTokens"]),
        ..Tokens::default()
    });
}
