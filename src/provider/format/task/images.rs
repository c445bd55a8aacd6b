//! OpenAI's Images API. It bills by the token, and publishes no most for an image, so these are allowances.

use super::{bytes_of, count_of};
use crate::provider::demand::Demand;
use crate::provider::format::{Progress, number};
use crate::provider::json::{Object, Parsed};
use crate::provider::usage::{Tokens, Usage};

const LOW_QUALITY_TOKENS: u64 = 1024;
const MEDIUM_QUALITY_TOKENS: u64 = 6144;
/// Four times what gpt-image-1's largest image takes, since newer models draw five times the pixels.
const ANY_QUALITY_TOKENS: u64 = 24_576;
const PARTIAL_IMAGE_TOKENS: u64 = 100;
const INPUT_IMAGE_TOKENS: u64 = 8192;
/// For a form, whose prompt is not measured: the longest that the API takes, at one token a character.
const PROMPT_TOKENS: u64 = 32_000;

pub fn most_usage(body: &Object<'_>, demand: &mut Demand) -> Parsed<Usage> {
    if let Some(format) = body.name("output_format")?.filter(|format| matches!(&**format, "gif" | "svg")) {
        demand.cannot_bound("the output format", &format, "takes several images or a second model");
    }
    let per_image = match body.name("quality")?.as_deref() {
        Some("low") => LOW_QUALITY_TOKENS,
        Some("medium") => MEDIUM_QUALITY_TOKENS,
        _ => ANY_QUALITY_TOKENS,
    };
    let previews = body.count("partial_images")?.unwrap_or(0) * PARTIAL_IMAGE_TOKENS;
    let mut inputs = body.count("files")?.unwrap_or(0);
    for field in ["images", "mask", "previous_request_id", "encrypted_edit_state"] {
        inputs += count_of(body, field)?;
    }
    let tokens = Tokens {
        input: bytes_of(body, "prompt")?.max(body.count("bytes")?.unwrap_or(0).min(PROMPT_TOKENS)),
        image_input: inputs * INPUT_IMAGE_TOKENS,
        image_output: (per_image + previews).saturating_mul(body.count("n")?.unwrap_or(1).max(1)),
        ..Tokens::default()
    };
    Ok(Usage { tokens, ..Usage::default() })
}

/// A whole reply, or the event that completes one image of a stream.
pub fn read_reply(reply: &Object<'_>, progress: &mut Progress) {
    let usage = reply.tree("usage");
    if !usage["output_tokens"].is_number() {
        return;
    }
    progress.identify(reply, "id", "model");
    let image_input = number(&usage["input_tokens_details"]["image_tokens"]);
    let output = number(&usage["output_tokens_details"]["text_tokens"]);
    let tokens = Tokens {
        input: number(&usage["input_tokens"]).saturating_sub(image_input),
        image_input,
        output,
        image_output: number(&usage["output_tokens"]).saturating_sub(output),
        ..Tokens::default()
    };
    progress.tokens = Some(progress.tokens.unwrap_or_default().plus(tokens));
    progress.is_final = true;

    let svg = reply.tree("svg_usage");
    if svg.is_object() {
        let (input, output) = (number(&svg["input_tokens"]), number(&svg["output_tokens"]));
        progress.add_pass(svg["model"].as_str(), Tokens { input, output, ..Tokens::default() });
    }
}
