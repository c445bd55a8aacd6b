//! Gemini's `generateContent`, on Google AI and Vertex.

use serde_json::Value;

use super::{Progress, for_each, items, number, total_where};
use crate::provider::content::is_image_type;
use crate::provider::demand::Demand;
use crate::provider::endpoint::Route;
use crate::provider::json::{Object, Parsed, looks_like};
use crate::provider::usage::Tokens;

/// Keys of a part that is billed for no more than the text that it holds.
#[rustfmt::skip]
const TEXT_KEYS: &[&str] = &[
    "text", "thought", "thoughtSignature", "functionCall", "functionResponse", "executableCode",
    "codeExecutionResult",
];
const IMAGE_KEYS: &[&str] = &["inlineData", "mediaResolution"];
/// The definitions that Google supplies for `computerUse`.
const COMPUTER_USE_TOKENS: u64 = 16_384;

pub fn read_request(body: &Object<'_>, demand: &mut Demand) -> Parsed<()> {
    let config = body.object("generationConfig")?;
    demand.read_limit(&config, &["generationConfig", "maxOutputTokens"])?;
    demand.choices = config.count("candidateCount")?.unwrap_or(1);
    demand.thinking_budget = config.object("thinkingConfig")?.count("thinkingBudget")?;
    demand.unbounded_by(&config, &["routingConfig"])?;
    demand.read_tier(body, "serviceTier")?;
    demand.uncountable = body.has("continuationToken")?;
    demand.opaque_by(body, &["cachedContent", "continuationToken"])?;
    body.each("tools", |tool| {
        demand.extras.uses_tool_prompt = true;
        for (kind, _) in tool.members().filter(|(kind, _)| !looks_like(kind, "functionDeclarations")) {
            if looks_like(kind, "computerUse") {
                demand.extras.supplied_tokens =
                    demand.extras.supplied_tokens.saturating_add(COMPUTER_USE_TOKENS);
            } else {
                demand.server_tool(kind);
            }
        }
        Ok(())
    })?;
    for field in ["systemInstruction", "contents"] {
        body.each(field, |content| content.each("parts", |part| read_part(part, demand)))?;
    }
    Ok(())
}

/// Code Assist, which Gemini CLI uses on a login, has the call under `request` and each reply under `response`.
pub fn read_wrapped_request(body: &Object<'_>, demand: &mut Demand) -> Parsed<()> {
    read_request(&body.object("request")?, demand)?;
    for field in &mut demand.limit_fields {
        field.path = &["request", "generationConfig", "maxOutputTokens"];
    }
    Ok(())
}

pub fn read_embedding_request(body: &Object<'_>, demand: &mut Demand) -> Parsed<()> {
    demand.embedding = true;
    let mut read = |one: &Object<'_>| one.object("content")?.each("parts", |part| read_part(part, demand));
    read(body)?;
    body.each("requests", read)
}

/// Only the newer embedding models report usage.
pub fn read_embedding_reply(reply: &Object<'_>, progress: &mut Progress) {
    let usage = reply.tree("usageMetadata");
    progress.tokens = usage["promptTokenCount"].is_number().then(|| tokens(&usage));
}

fn read_part(part: &Object<'_>, demand: &mut Demand) -> Parsed<()> {
    let inline = part.object("inlineData").unwrap_or_default();
    let is_image = is_image_type(inline.text("mimeType").as_deref()) && !demand.embedding;
    if is_image {
        demand.add_inline_image(inline.get("data")?);
    }
    let known = TEXT_KEYS.iter().chain(if is_image { IMAGE_KEYS } else { &[] });
    demand.opaque_input |= part.members().any(|(key, _)| !known.clone().any(|known| looks_like(key, known)));
    demand.opaque_by(&part.object("functionResponse")?, &["parts"])
}

pub fn count_body(route: &Route, body: &Object<'_>) -> Parsed<Option<String>> {
    let is_vertex = route.count_path.as_ref().is_some_and(|path| path.contains("/publishers/"));
    if is_vertex {
        // Vertex cannot count cached content.
        let counted = ["contents", "systemInstruction", "tools", "generationConfig"];
        return Ok((!body.has("cachedContent")?).then(|| body.only(&counted)));
    }
    let model = Value::from(format!("models/{}", route.model.as_deref().unwrap_or_default()));
    Ok(Some(format!(r#"{{"generateContentRequest":{}}}"#, body.with(&["model"], &model.to_string())?)))
}

pub fn read_reply(reply: &Object<'_>, progress: &mut Progress) {
    progress.identify(reply, "responseId", "modelVersion");
    let mut queries = 0_u64;
    for_each(reply, "candidates", |candidate| {
        let reason = candidate.text("finishReason");
        progress.note_choice(candidate, reason.is_some());
        progress.hit_limit |= reason.as_deref() == Some("MAX_TOKENS");
        let grounding = candidate.object("groundingMetadata").unwrap_or_default();
        queries = queries.saturating_add(items(&grounding.tree("webSearchQueries")).count() as u64);
    });
    progress.usage.web_searches = progress.usage.web_searches.max(billed_searches(queries, progress));

    let usage = reply.tree("usageMetadata");
    if reply.has("candidates") == Ok(true) {
        progress.counts_as_it_goes =
            usage["totalTokenCount"].is_number() && usage["candidatesTokenCount"].is_number();
    }
    // A caller can filter the reply's fields. The total shows up any count that was left out.
    if usage["totalTokenCount"].is_number() {
        progress.tokens = Some(tokens(&usage));
        progress.serve_at(usage["serviceTier"].as_str().or(usage["trafficType"].as_str()));
        let blocked = reply.tree("promptFeedback")["blockReason"].is_string();
        progress.is_final = blocked || progress.choices_have_finished();
    }
}

/// Before Gemini 3, a grounded prompt is billed once however many queries it makes.
pub fn billed_searches(queries: u64, progress: &Progress) -> u64 {
    let model = progress.usage.model.as_deref().unwrap_or_default();
    if model.contains("gemini-1.") || model.contains("gemini-2.") { queries.min(1) } else { queries }
}

fn tokens(usage: &Value) -> Tokens {
    let of =
        |list: &str, modalities: &[&str]| total_where(&usage[list], "modality", modalities, "tokenCount");
    let prompt = number(&usage["promptTokenCount"]).saturating_add(number(&usage["toolUsePromptTokenCount"]));
    let output = number(&usage["candidatesTokenCount"]).saturating_add(number(&usage["thoughtsTokenCount"]));
    let audio_cache_read = of("cacheTokensDetails", &["audio"]);
    let classes = Tokens {
        cache_read: number(&usage["cachedContentTokenCount"]).saturating_sub(audio_cache_read),
        audio_cache_read,
        audio_input: of("promptTokensDetails", &["audio"]).saturating_sub(audio_cache_read),
        audio_output: of("candidatesTokensDetails", &["audio"]),
        image_output: of("candidatesTokensDetails", &["image", "video"]),
        ..Tokens::default()
    };
    classes.with_totals(prompt, output.max(number(&usage["totalTokenCount"]).saturating_sub(prompt)))
}
