//! Batches. Each is a background job: it stays reserved until the agent fetches its usage.

use crate::provider::demand::{CacheWrite, Demand};
use crate::provider::format::{Progress, messages, number};
use crate::provider::json::{Object, Parsed};
use crate::provider::usage::{Tokens, Usage};

/// The service tier whose rates apply.
const TIER: &str = "batch";
/// Anthropic's own limit.
pub const MAX_REQUESTS: u64 = 100_000;
/// Room for the chat template.
const PROMPT_OVERHEAD: u64 = 256;
/// For each request with media or stored context: the widest window of any Claude model.
const WINDOW_TOKENS: u64 = 1_000_000;

/// Unless the file was read as it was uploaded, this only gives an approval something to set aside.
pub fn most_for_file(body: &Object<'_>, demand: &mut Demand) -> Parsed<Usage> {
    demand.background = true;
    let file = body.name("input_file_id")?.unwrap_or_default();
    demand.input_file = Some(file.to_string());
    demand.cannot_bound(
        "the batch in the file",
        &file,
        "may hold 50,000 requests that Tollgate has not seen, with any model and any of the provider's tools",
    );
    Ok(usage(Tokens { input: WINDOW_TOKENS, ..Tokens::default() }, 1))
}

pub fn first_model(body: &Object<'_>) -> Parsed<Option<String>> {
    let mut first = None;
    body.each("requests", |request| {
        if first.is_none() {
            first = request.object("params")?.name("model")?.map(String::from);
        }
        Ok(())
    })?;
    Ok(first)
}

pub fn most_for_messages(model: &str, body: &Object<'_>, demand: &mut Demand) -> Parsed<Usage> {
    demand.background = true;
    let (mut total, mut requests, mut longest) = (Tokens::default(), 0, 0);
    body.each("requests", |request| {
        requests += 1;
        if requests > MAX_REQUESTS {
            return Err(format!("a batch may have {MAX_REQUESTS} requests"));
        }
        let params = request.object("params")?;
        if let Some(other) = params.name("model")?.filter(|other| other != model) {
            demand.cannot_bound("the second model", &other, "makes the batch's rates uncertain");
        }
        let tokens = most_for_one(&params, super::bytes_of(request, "params")?, demand)?;
        (total, longest) = (total.plus(tokens), longest.max(tokens.prompt()));
        Ok(())
    })?;
    // A band is chosen by the mean prompt, so this count puts all of them in the band of the longest.
    Ok(usage(total, total.prompt() / longest.max(1)))
}

fn most_for_one(params: &Object<'_>, bytes: u64, batch: &mut Demand) -> Parsed<Tokens> {
    let mut one = Demand::default();
    messages::read_request(params, &mut one)?;
    let output = one.limit().ok_or("each request of a batch needs `max_tokens`")?;
    if one.tool_search.is_some() || one.tier.is_some() {
        batch.cannot_bound("the field", "params", "asks for a tool search or a service tier");
    }
    let has_images = one.extras.inline_images > 0 || one.linked_images > 0;
    let is_opaque = one.opaque_input || one.continues.is_some() || has_images;
    let prompt = if is_opaque {
        WINDOW_TOKENS
    } else {
        (bytes + PROMPT_OVERHEAD).saturating_add(one.extras.added_tokens(one.largest_tool_bytes))
    };
    batch.regional |= one.regional;
    batch.unbounded = batch.unbounded.take().or(one.unbounded);
    let tokens = Tokens { output, ..Tokens::default() };
    Ok(match one.cache_write {
        // The stored turns may carry cache marks of their own.
        _ if one.continues.is_some() => Tokens { cache_write_long: prompt, ..tokens },
        CacheWrite::Never => Tokens { input: prompt, ..tokens },
        CacheWrite::Short => Tokens { cache_write: prompt, ..tokens },
        CacheWrite::Long => Tokens { cache_write_long: prompt, ..tokens },
    })
}

pub fn usage(tokens: Tokens, requests: u64) -> Usage {
    Usage { tokens, requests, tier: Some(TIER.to_owned()), ..Usage::default() }
}

/// OpenAI's batch object, which has the usage of all its requests.
pub fn read_status(reply: &Object<'_>, progress: &mut Progress) {
    progress.identify(reply, "id", "model");
    let status = reply.text("status");
    progress.pending = !matches!(status.as_deref(), Some("completed" | "expired" | "cancelled" | "failed"));
    let (counts, usage) = (reply.tree("request_counts"), reply.tree("usage"));
    // A batch fails while its file is validated, before any request is run.
    if usage["input_tokens"].is_number() || status.as_deref() == Some("failed") {
        let cache_read = number(&usage["input_tokens_details"]["cached_tokens"]);
        let classes = Tokens { cache_read, ..Tokens::default() };
        progress.tokens =
            Some(classes.with_totals(number(&usage["input_tokens"]), number(&usage["output_tokens"])));
        progress.usage.requests = number(&counts["completed"]);
        progress.serve_at(Some(TIER));
    }
}

/// Anthropic's batch object, which has no usage, or one line of its results.
pub fn read_result(reply: &Object<'_>, progress: &mut Progress) {
    let Some(result) = reply.object("result").ok().filter(|result| result.has("type") == Ok(true)) else {
        progress.identify(reply, "id", "model");
        progress.pending = true;
        return;
    };
    let mut one = Progress::default();
    messages::read_reply(&result.object("message").unwrap_or_default(), &mut one);
    let (tokens, total) = (one.tokens.unwrap_or_default(), &mut progress.usage);
    total.requests += u64::from(one.tokens.is_some());
    total.web_searches = total.web_searches.saturating_add(one.usage.web_searches);
    total.regional |= one.usage.regional;
    total.model = total.model.take().or(one.usage.model.clone());
    let is_other_model = one.tokens.is_some() && one.usage.model != total.model;
    total.extra_passes.append(&mut one.usage.extra_passes);
    if is_other_model {
        progress.add_pass(one.usage.model.as_deref(), tokens);
    } else {
        progress.tokens = Some(progress.tokens.unwrap_or_default().plus(tokens));
    }
    progress.serve_at(Some(TIER));
}
