//! Anthropic's Messages API.

use serde_json::Value;

use super::{Progress, items, number};
use crate::provider::content::{note_compaction, read_blocks, read_cache_mark, read_tools};
use crate::provider::demand::{CacheWrite, Demand, LimitField};
use crate::provider::endpoint::Route;
use crate::provider::json::{Object, Parsed};
use crate::provider::usage::Tokens;

#[rustfmt::skip]
const COUNTED_FIELDS: &[&str] = &[
    "model", "messages", "system", "tools", "tool_choice", "thinking", "output_config", "output_format",
    "context_management", "anthropic_version",
];

#[rustfmt::skip]
const USAGE_FIELDS: &[&str] = &[
    "input_tokens", "output_tokens", "cache_read_input_tokens", "cache_creation_input_tokens", "cache_creation",
    "server_tool_use", "iterations", "speed", "inference_geo", "cost", "cost_details", "is_byok",
];

pub fn read_request(body: &Object<'_>, demand: &mut Demand) -> Parsed<()> {
    // Zero is a real limit here: it only warms the cache.
    demand.limit_fields.push(LimitField { path: &["max_tokens"], value: body.count("max_tokens")? });
    demand.cache_write = CacheWrite::Never;
    read_options(body, demand)?;
    read_blocks(body, "system", demand)?;
    read_blocks(body, "messages", demand)
}

/// The fields that Converse also passes on.
pub fn read_options(body: &Object<'_>, demand: &mut Demand) -> Parsed<()> {
    demand.thinking_budget = body.object("thinking")?.count("budget_tokens")?;
    demand.read_tier(body, "speed")?;
    demand.read_tier(body, "service_tier")?;
    demand.regional |= body.name("inference_geo")?.is_some_and(|geo| geo != "global");
    // An escape could spell the name too.
    let betas = body.get("anthropic_beta")?.map_or("", |raw| raw.get());
    demand.million_token_context = betas.contains("context-1m") || betas.contains('\\');
    demand.unbounded_by(body, &["mcp_servers", "fallbacks"])?;
    if body.has("compaction")? {
        note_compaction(demand);
    }
    let mut edits = 0;
    body.object("context_management")?.each("edits", |edit| {
        let kind = edit.name("type")?.unwrap_or_default();
        let clears_thinking = kind.starts_with("clear_thinking_");
        edits += 1;
        demand.keeps_reasoning = edits == 1 && clears_thinking && edit.text("keep").as_deref() == Some("all");
        demand.usage_omits_input |= !clears_thinking;
        if !kind.starts_with("clear_") {
            demand.cannot_bound("the context edit", &kind, "adds passes of the model");
        }
        Ok(())
    })?;
    if body.has("thread")? {
        let thread = body.object("thread")?;
        demand.read_continuation(&thread, "previous_message_id")?;
        let is_new = thread.name("type")?.as_deref() == Some("create");
        demand.opaque_input |= !is_new && demand.continues.is_none();
        demand.uncountable |= !is_new || demand.continues.is_some();
    }
    // The token holds the unfinished output that the turn goes on from, so its bytes bound that.
    demand.uncountable |= body.object("resumption")?.has("token")?;
    demand.extras.uses_tool_prompt |=
        body.has("output_format")? || body.object("output_config")?.has("format")?;
    read_cache_mark(body, "cache_control", demand)?;
    read_tools(body, demand)
}

pub fn count_body(route: &Route, body: &Object<'_>) -> Parsed<String> {
    let counted = body.only(COUNTED_FIELDS);
    match &route.model {
        Some(model) => {
            Object::parse(counted.as_bytes())?.with(&["model"], &Value::from(model.as_str()).to_string())
        }
        None => Ok(counted),
    }
}

pub fn read_reply(reply: &Object<'_>, progress: &mut Progress) {
    match reply.text("type").as_deref() {
        Some("message_start") => read_message(&reply.object("message").unwrap_or_default(), progress),
        Some("message_delta") => {
            read_stop_reason(&reply.object("delta").unwrap_or_default(), progress);
            let usage = reply.tree("usage");
            progress.is_final |= usage["output_tokens"].is_number();
            merge_usage(usage, progress);
        }
        Some("message") | None => read_message(reply, progress),
        Some(_) => {}
    }
}

fn read_message(message: &Object<'_>, progress: &mut Progress) {
    progress.identify(message, "id", "model");
    read_stop_reason(message, progress);
    merge_usage(message.tree("usage"), progress);
}

fn read_stop_reason(holder: &Object<'_>, progress: &mut Progress) {
    progress.hit_limit |= holder.text("stop_reason").as_deref() == Some("max_tokens");
}

/// A delta repeats some counts as running totals, and leaves the others out or null.
fn merge_usage(update: Value, progress: &mut Progress) {
    let Value::Object(update) = update else { return };
    progress.merged.extend(
        update.into_iter().filter(|(key, value)| USAGE_FIELDS.contains(&key.as_str()) && !value.is_null()),
    );
    let usage = Value::Object(progress.merged.clone());
    progress.tokens = usage["input_tokens"].is_number().then(|| tokens(&usage));
    progress.read_reported_cost(&usage);
    // Anthropic's own `service_tier` names prepaid capacity. Only the speed changes the rate.
    progress.serve_at(usage["speed"].as_str());
    progress.usage.regional =
        usage["inference_geo"].as_str().is_some_and(|geo| !matches!(geo, "global" | "not_available" | ""));
    progress.usage.web_searches = number(&usage["server_tool_use"]["web_search_requests"]);

    // The top-level counts cover only the passes of the model that answered.
    let fell_back = items(&usage["iterations"]).any(|pass| pass["type"] == "fallback_message");
    let answered = if fell_back { "fallback_message" } else { "message" };
    progress.usage.extra_passes.clear();
    for pass in items(&usage["iterations"]).filter(|pass| pass["type"] != answered) {
        progress.add_pass(pass["model"].as_str(), tokens(pass));
    }
}

fn tokens(usage: &Value) -> Tokens {
    let split = &usage["cache_creation"];
    let long_writes = number(&split["ephemeral_1h_input_tokens"]);
    let short_writes = number(&usage["cache_creation_input_tokens"]).saturating_sub(long_writes);
    Tokens {
        input: number(&usage["input_tokens"]),
        cache_read: number(&usage["cache_read_input_tokens"]),
        cache_write: short_writes.max(number(&split["ephemeral_5m_input_tokens"])),
        cache_write_long: long_writes,
        output: number(&usage["output_tokens"]),
        ..Tokens::default()
    }
}
