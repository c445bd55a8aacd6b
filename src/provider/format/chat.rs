//! OpenAI's Chat Completions and Embeddings, and the servers that copy them.

use serde_json::Value;

use super::{Progress, for_each, number};
use crate::provider::content::{read_blocks, read_cache_mark, read_tools};
use crate::provider::demand::Demand;
use crate::provider::json::{Object, Parsed, each_item};
use crate::provider::service::{ChatLimit, Dialect};
use crate::provider::usage::Tokens;

const MAX_TOKENS: &[&str] = &["max_tokens"];
const MAX_COMPLETION_TOKENS: &[&str] = &["max_completion_tokens"];
/// llama.cpp prefers this to the other two.
const N_PREDICT: &[&str] = &["n_predict"];

pub fn read_request(dialect: Dialect, model: &str, body: &Object<'_>, demand: &mut Demand) -> Parsed<()> {
    read_limits(dialect.chat_limit, body, demand)?;
    demand.choices = body.count("n")?.max(body.count("best_of")?).unwrap_or(1);
    demand.predicted_tokens = body.get("prediction")?.map_or(0, |raw| raw.get().len() as u64);
    demand.thinking_budget = (body.count("thinking_budget")?)
        .max(budget(body, "reasoning", "max_tokens")?)
        .max(budget(body, "thinking", "budget_tokens")?);
    demand.ask_for_usage = body.flag("stream")?
        && !body.object("stream_options")?.flag("include_usage")?
        && !dialect.streams_usage
        // Azure rejects the two together.
        && !body.has("data_sources")?;
    demand.read_tier(body, "service_tier")?;
    // xAI's, DashScope's and Azure's searches; vLLM's templates, which can repeat text without end.
    demand.unbounded_by(
        body,
        &["search_parameters", "enable_search", "enable_code_interpreter", "data_sources", "chat_template"],
    )?;
    // OpenRouter can cut the middle out of a conversation.
    demand.usage_omits_input = body.first_of(&["transforms", "truncate_prompt_tokens"])?.is_some();
    demand.searches_once = body.has("web_search_options")? || model.contains("-search-");
    demand.opaque_input |= demand.searches_once;
    // Gemini takes `cached_content` in here.
    demand.opaque_by(body, &["extra_body"])?;
    demand.extras.uses_tool_prompt = body.first_of(&["functions", "response_format"])?.is_some();
    read_cache_mark(body, "cache_control", demand)?;
    read_cache_mark(body, "prompt_cache_options", demand)?;
    read_tools(body, demand)?;
    read_blocks(body, "messages", demand)
}

/// The older endpoint has only `max_tokens`, and completes each of a list of prompts.
pub fn read_completion_request(
    dialect: Dialect,
    model: &str,
    body: &Object<'_>,
    demand: &mut Demand,
) -> Parsed<()> {
    read_request(Dialect { chat_limit: ChatLimit::OnlyMaxTokens, ..dialect }, model, body, demand)?;
    demand.unbounded_by(body, &["prompt_embeds"])?;
    if demand.opaque_input || demand.extras.inline_images > 0 || demand.linked_images > 0 {
        demand.cannot_bound("the field", "prompt", "comes with media, and each prompt may fill the context");
    }
    let mut prompts = 0_u64;
    if let Some(prompt) = body.get("prompt")? {
        each_item(prompt, |item| {
            if item.get().starts_with('{') {
                demand.cannot_bound("the field", "prompt", "holds something other than text or tokens");
            }
            // A list of numbers is one prompt, given as tokens.
            prompts += u64::from(item.get().starts_with(['"', '[']));
            Ok(())
        })?;
    }
    let suffix = body.get("suffix")?.map_or(0, |suffix| suffix.get().len() as u64);
    demand.extras.supplied_tokens =
        demand.extras.supplied_tokens.saturating_add(suffix.saturating_mul(prompts));
    demand.choices = demand.choices.max(1).saturating_mul(prompts.max(1));
    Ok(())
}

/// Servers give these options different types, and only the object holds a budget.
fn budget(body: &Object<'_>, option: &str, name: &str) -> Parsed<Option<u64>> {
    let is_object = body.get(option)?.is_some_and(|raw| raw.get().starts_with('{'));
    if is_object { body.object(option)?.count(name) } else { Ok(None) }
}

fn read_limits(obeyed: ChatLimit, body: &Object<'_>, demand: &mut Demand) -> Parsed<()> {
    for path in [MAX_COMPLETION_TOKENS, MAX_TOKENS, N_PREDICT] {
        if body.first_of(path)?.is_some() {
            demand.read_limit(body, path)?;
        }
    }
    // "No limit" in one field might win over a limit in another.
    demand.copy_limit = demand.limit_fields.iter().any(|field| field.value.is_none());
    let gives = |path| demand.limit_fields.iter().any(|field| field.path == path);
    let missing = match obeyed {
        _ if gives(MAX_TOKENS) => return Ok(()),
        ChatLimit::Either | ChatLimit::PreferMaxTokens if gives(MAX_COMPLETION_TOKENS) => return Ok(()),
        ChatLimit::Either => MAX_COMPLETION_TOKENS,
        ChatLimit::PreferMaxTokens | ChatLimit::OnlyMaxTokens | ChatLimit::Unknown => MAX_TOKENS,
    };
    demand.copy_limit |= obeyed != ChatLimit::Unknown || !gives(MAX_COMPLETION_TOKENS);
    demand.read_limit(body, missing)
}

pub fn read_embedding_request(body: &Object<'_>, demand: &mut Demand) -> Parsed<()> {
    demand.embedding = true;
    let Some(input) = body.get("input")? else { return Ok(()) };
    each_item(input, |item| {
        if item.get().starts_with('{') {
            demand.cannot_bound("the field", "input", "holds something other than text or tokens");
        }
        Ok(())
    })
}

pub fn read_reply(reply: &Object<'_>, progress: &mut Progress) {
    progress.identify(reply, "id", "model");
    progress.serve_at(reply.text("service_tier").as_deref());
    let mut has_choices = false;
    for_each(reply, "choices", |choice| {
        let reason = choice.text("finish_reason");
        progress.note_choice(choice, reason.is_some());
        progress.hit_limit |= reason.as_deref() == Some("length");
        has_choices = true;
    });

    let (usage, groq) = (reply.tree("usage"), reply.tree("x_groq"));
    let usage = if usage.is_object() { &usage } else { &groq["usage"] };
    progress.only_usage = usage.is_object() && !has_choices && reply.has("error") == Ok(false);
    if has_choices {
        progress.counts_as_it_goes = number(&usage["completion_tokens"]) > 0;
    }
    // Some servers put zeros in every chunk.
    if let Some(tokens) = Some(tokens(usage)).filter(|tokens| *tokens != Tokens::default()) {
        progress.tokens = Some(tokens);
        progress.read_reported_cost(usage);
        // vLLM can send running totals, which are final only once every choice has finished.
        progress.is_final = !has_choices || progress.choices_have_finished();
    }
}

fn tokens(usage: &Value) -> Tokens {
    let (input, output) = (&usage["prompt_tokens_details"], &usage["completion_tokens_details"]);
    let total = number(&usage["total_tokens"]);
    let completion = number(&usage["completion_tokens"]);
    let prompt = usage.get("prompt_tokens").map_or(total.saturating_sub(completion), number);
    let long_writes = number(&input["cache_write_tokens_details"]["ttl_12h_tokens"]);
    let classes = Tokens {
        cache_read: number(&input["cached_tokens"]).max(number(&usage["prompt_cache_hit_tokens"])),
        cache_write: number(&input["cache_write_tokens"]).saturating_sub(long_writes),
        cache_write_long: long_writes,
        audio_input: number(&input["audio_tokens"]),
        audio_output: number(&output["audio_tokens"]),
        image_output: number(&output["image_tokens"]),
        ..Tokens::default()
    };
    // Gemini and xAI count reasoning only in the total.
    classes.with_totals(prompt, completion.max(total.saturating_sub(prompt)))
}
