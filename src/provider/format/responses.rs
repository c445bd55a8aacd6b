//! OpenAI's Responses API.

use serde_json::Value;

use super::{Progress, for_each, number};
use crate::provider::content::{read_blocks, read_cache_mark, read_tools};
use crate::provider::demand::Demand;
use crate::provider::json::{Object, Parsed};
use crate::provider::usage::Tokens;

/// What the image generation tool uses unless the request says otherwise.
const IMAGE_MODEL: &str = "gpt-image-1";

#[rustfmt::skip]
const COUNTED_FIELDS: &[&str] = &[
    "model", "input", "instructions", "conversation", "previous_response_id", "tools", "tool_choice",
    "parallel_tool_calls", "personality", "reasoning", "text", "truncation",
];

pub fn read_request(body: &Object<'_>, demand: &mut Demand) -> Parsed<()> {
    demand.read_limit(body, &["max_output_tokens"])?;
    demand.read_tier(body, "service_tier")?;
    demand.background = body.flag("background")?;
    demand.max_tool_calls = body.count("max_tool_calls")?.filter(|calls| *calls > 0);
    if body.has("conversation")? {
        let in_object = || body.object("conversation").ok()?.text("id");
        (demand.opaque_input, demand.conversation) = (true, body.text("conversation").or_else(in_object));
    }
    demand.read_continuation(body, "previous_response_id")?;
    demand.keeps_reasoning = body.object("reasoning")?.text("context").as_deref() == Some("all_turns");
    // A call that only warms up may report none of its input.
    demand.usage_omits_input = body.get("generate")?.is_some()
        || body.object("prompt_cache_options")?.has("prewarm")?
        || body.name("truncation")?.is_some_and(|truncation| truncation != "disabled");
    // A stored prompt can bring tools of its own.
    demand.unbounded_by(body, &["prompt", "multi_agent", "context_management", "search_parameters"])?;
    demand.unbounded_by(&body.object("background_options")?, &["continuation_id"])?;
    if let Some(mode) = body.object("reasoning")?.name("mode")?.filter(|mode| mode != "standard") {
        demand.cannot_bound("the reasoning mode", &mode, "runs the model several times");
    }
    // The count takes no option for how images are compressed.
    demand.uncountable = body.has("image")?;
    demand.extras.uses_tool_prompt = body.object("text")?.has("format")?;
    read_cache_mark(body, "cache_control", demand)?;
    read_cache_mark(body, "prompt_cache_options", demand)?;
    read_tools(body, demand)?;
    read_blocks(body, "instructions", demand)?;
    read_blocks(body, "input", demand)
}

pub fn count_body(body: &Object<'_>) -> String {
    body.only(COUNTED_FIELDS)
}

pub fn read_reply(reply: &Object<'_>, progress: &mut Progress) {
    match (reply.text("type"), reply.object("response")) {
        (None, _) => read_response(reply, reply.text("status").as_deref(), progress),
        (Some(event), Ok(response)) if reply.has("response") == Ok(true) => {
            read_response(&response, event.strip_prefix("response."), progress);
        }
        _ => {}
    }
}

fn read_response(response: &Object<'_>, status: Option<&str>, progress: &mut Progress) {
    progress.identify(response, "id", "model");
    progress.pending = matches!(status, Some("created" | "queued" | "in_progress"));
    progress.hit_limit = response.tree("incomplete_details")["reason"] == "max_output_tokens";
    let usage = response.tree("usage");
    if progress.pending || !usage["input_tokens"].is_number() {
        return;
    }
    progress.is_final = true;
    progress.tokens = Some(tokens(&usage));
    progress.read_reported_cost(&usage);
    progress.serve_at(response.text("service_tier").as_deref());
    read_tool_use(response, progress);
}

fn read_tool_use(response: &Object<'_>, progress: &mut Progress) {
    let (mut web_searches, mut file_searches, mut containers) = (0_u64, 0_u64, 0);
    for_each(response, "output", |item| match item.text("type").as_deref() {
        Some("web_search_call") => web_searches = web_searches.saturating_add(1),
        Some("file_search_call") => file_searches = file_searches.saturating_add(1),
        Some("code_interpreter_call") => containers = 1,
        _ => {}
    });
    let reported = response.tree("tool_usage");
    progress.usage.web_searches = reported["web_search"]["num_requests"].as_u64().unwrap_or(web_searches);
    progress.usage.file_searches = file_searches;
    progress.usage.containers = containers;

    let images = &reported["image_gen"];
    let (input, image_output) = (number(&images["input_tokens"]), number(&images["output_tokens"]));
    progress.usage.extra_passes.clear();
    if image_output > 0 {
        let mut model = None;
        for_each(response, "tools", |tool| model = tool.text("model").or(model.take()));
        progress.add_pass(
            model.as_deref().or(Some(IMAGE_MODEL)),
            Tokens { input, image_output, ..Tokens::default() },
        );
    }
}

fn tokens(usage: &Value) -> Tokens {
    let details = &usage["input_tokens_details"];
    let long_writes = number(&details["cache_write_tokens_details"]["ttl_12h_tokens"]);
    let classes = Tokens {
        cache_read: number(&details["cached_tokens"]),
        cache_write: number(&details["cache_write_tokens"]).saturating_sub(long_writes),
        cache_write_long: long_writes,
        ..Tokens::default()
    };
    classes.with_totals(number(&usage["input_tokens"]), number(&usage["output_tokens"]))
}
