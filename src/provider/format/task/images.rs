//! OpenAI's Images API. An image's tokens follow from its quality and size, by the formula of OpenAI's calculator.

use super::{bytes_of, count_of};
use crate::provider::demand::{Demand, ImageOrder};
use crate::provider::format::{Progress, number};
use crate::provider::json::{Object, Parsed};
use crate::provider::usage::{Tokens, Usage};

/// The cells of a square image's grid, for the model that has the most at each quality.
const LOW_QUALITY_CELLS: u64 = 1076;
const MEDIUM_QUALITY_CELLS: u64 = 48 * 48;
const ANY_QUALITY_CELLS: u64 = 96 * 96;
const MAX_PIXELS: u64 = 3840 * 2160;
const MAX_PIXELS_OF_GPT_IMAGE_1: u64 = 1536 * 1024;
/// Some models also write text as they plan an image.
const PLANNING_TOKENS: u64 = 2048;
const PARTIAL_IMAGE_TOKENS: u64 = 100;
const INPUT_IMAGE_TOKENS: u64 = 8192;

pub fn most_usage(model: &str, body: &Object<'_>, demand: &mut Demand) -> Parsed<Usage> {
    if let Some(format) = body.name("output_format")?.filter(|format| matches!(&**format, "gif" | "svg")) {
        demand.cannot_bound("the output format", &format, "takes several images or a second model");
    }
    let quality = body.name("quality")?;
    let cells = match quality.as_deref() {
        Some("low") => LOW_QUALITY_CELLS,
        Some("medium") => MEDIUM_QUALITY_CELLS,
        _ => ANY_QUALITY_CELLS,
    };
    let size = body.name("size")?.filter(|size| size != "auto");
    let pixels = size.map(|size| pixels(&size).unwrap_or(MAX_PIXELS));
    let is_version_1 =
        model.strip_prefix("gpt-image-1").is_some_and(|rest| !rest.starts_with(char::is_numeric));
    let largest = if is_version_1 { MAX_PIXELS_OF_GPT_IMAGE_1 } else { MAX_PIXELS };
    let per_image =
        cells.saturating_mul(pixels.unwrap_or(largest).saturating_add(2_000_000)).div_ceil(4_000_000);
    let count = body.count("n")?.unwrap_or(1).max(1);
    let is_hd = quality.is_some_and(|quality| !matches!(&*quality, "standard" | "auto"));
    demand.images = Some(ImageOrder { count, pixels, is_hd });
    let previews = body.count("partial_images")?.unwrap_or(0) * PARTIAL_IMAGE_TOKENS;
    let mut inputs = body.count("files")?.unwrap_or(0);
    for field in ["images", "mask", "previous_request_id", "encrypted_edit_state"] {
        inputs += count_of(body, field)?;
    }
    let tokens = Tokens {
        input: bytes_of(body, "prompt")? + body.count("text_bytes")?.unwrap_or(0),
        output: PLANNING_TOKENS * count,
        image_input: inputs * INPUT_IMAGE_TOKENS,
        image_output: (per_image + previews).saturating_mul(count),
        ..Tokens::default()
    };
    Ok(Usage { tokens, ..Usage::default() })
}

fn pixels(size: &str) -> Option<u64> {
    let (width, height) = size.split_once('x')?;
    Some(u64::from(width.parse::<u32>().ok()?) * u64::from(height.parse::<u32>().ok()?))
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
