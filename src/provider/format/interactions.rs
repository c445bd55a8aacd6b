//! Gemini's Interactions API.

use serde_json::Value;

use super::generate_content::billed_searches;
use super::{Progress, items, number, total_where};
use crate::provider::content::{read_blocks, read_tools};
use crate::provider::demand::Demand;
use crate::provider::json::{Object, Parsed};
use crate::provider::usage::Tokens;

pub fn read_request(body: &Object<'_>, demand: &mut Demand) -> Parsed<()> {
    demand.read_limit(&body.object("generation_config")?, &["generation_config", "max_output_tokens"])?;
    demand.read_tier(body, "service_tier")?;
    demand.background = body.flag("background")?;
    demand.read_continuation(body, "previous_interaction_id")?;
    demand.opaque_by(body, &["cached_content", "continuation_token"])?;
    demand.unbounded_by(body, &["agent", "environment"])?;
    read_tools(body, demand)?;
    read_blocks(body, "system_instruction", demand)?;
    read_blocks(body, "input", demand)
}

pub fn read_reply(reply: &Object<'_>, progress: &mut Progress) {
    match (reply.text("event_type"), reply.object("interaction")) {
        (None, _) => read_interaction(reply, true, progress),
        (Some(event), Ok(interaction)) if reply.has("interaction") == Ok(true) => {
            read_interaction(&interaction, event.starts_with("interaction.complete"), progress);
        }
        _ => {}
    }
}

fn read_interaction(interaction: &Object<'_>, is_last: bool, progress: &mut Progress) {
    progress.identify(interaction, "id", "model");
    progress.serve_at(interaction.text("service_tier").as_deref());
    let status = interaction.text("status");
    progress.pending = !is_last || matches!(status.as_deref(), Some("queued" | "in_progress"));
    progress.hit_limit = status.as_deref() == Some("incomplete");
    let usage = interaction.tree("usage");
    if !progress.pending && usage["total_tokens"].is_number() {
        progress.is_final = true;
        progress.tokens = Some(tokens(&usage));
        let queries = items(&usage["grounding_tool_count"]).map(|tool| number(&tool["count"]));
        progress.usage.web_searches = billed_searches(queries.fold(0, u64::saturating_add), progress);
    }
}

fn tokens(usage: &Value) -> Tokens {
    let of = |list: &str, modalities: &[&str]| total_where(&usage[list], "modality", modalities, "tokens");
    let prompt = number(&usage["total_input_tokens"]).saturating_add(number(&usage["total_tool_use_tokens"]));
    let output = number(&usage["total_output_tokens"]).saturating_add(number(&usage["total_thought_tokens"]));
    let audio_cache_read = of("cached_tokens_by_modality", &["audio"]);
    let classes = Tokens {
        cache_read: number(&usage["total_cached_tokens"]).saturating_sub(audio_cache_read),
        audio_cache_read,
        audio_input: of("input_tokens_by_modality", &["audio"]).saturating_sub(audio_cache_read),
        audio_output: of("output_tokens_by_modality", &["audio"]),
        image_output: of("output_tokens_by_modality", &["image", "video"]),
        ..Tokens::default()
    };
    classes.with_totals(prompt, output.max(number(&usage["total_tokens"]).saturating_sub(prompt)))
}
