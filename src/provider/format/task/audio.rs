//! Speech and transcription. A model bills by the token, the character or the second, so usage is given in each.

use super::bytes_of;
use crate::provider::demand::Demand;
use crate::provider::format::{Progress, number};
use crate::provider::json::{Object, Parsed};
use crate::provider::usage::{Tokens, Usage};

/// No bound, but what an approval sets aside. English at an ordinary pace takes about 1.3.
const AUDIO_TOKENS_PER_BYTE: f64 = 2.0;
const SLOWEST_SPEED: f64 = 0.25;
/// Only gives an approval something to set aside.
const UNMEASURED_SECONDS: u64 = 3600;
/// Groq bills no less.
const LEAST_SECONDS: u64 = 10;
/// Above the 1,000 a minute that OpenAI's price for a minute implies.
const HEARD_TOKENS_PER_SECOND: u64 = 20;
/// What OpenAI's models may write for one block of audio.
const WRITTEN_TOKENS_PER_BLOCK: u64 = 2000;
/// A margin, and what an approval sets aside for audio in many blocks. Fast speech takes about six.
const WRITTEN_TOKENS_PER_SECOND: u64 = 20;

pub fn most_for_speech(body: &Object<'_>) -> Parsed<Usage> {
    let text = body.get("input")?.and_then(|raw| serde_json::from_str::<String>(raw.get()).ok());
    let text = text.ok_or("`input` must be a string")?;
    let speed = body.get("speed")?.map_or(1.0, |raw| raw.get().parse().unwrap_or(SLOWEST_SPEED));
    let tokens = Tokens {
        input: text.len() as u64 + bytes_of(body, "instructions")?,
        audio_output: (text.len() as f64 * AUDIO_TOKENS_PER_BYTE / speed.clamp(SLOWEST_SPEED, 1.0)) as u64,
        ..Tokens::default()
    };
    Ok(Usage { tokens, characters: text.chars().count() as u64, ..Usage::default() })
}

/// `body` was made by [`super::form_as_json`].
pub fn most_for_transcription(body: &Object<'_>, demand: &mut Demand) -> Parsed<Usage> {
    let measured = body.count("seconds")?;
    if measured.is_none() {
        demand.cannot_bound(
            "the audio in",
            "file",
            "has a codec or a layout whose length cannot be measured",
        );
    }
    demand.is_chunked = body.has("is_chunked")?;
    let seconds = measured.unwrap_or(UNMEASURED_SECONDS).max(LEAST_SECONDS);
    let tokens = Tokens {
        input: body.count("text_bytes")?.unwrap_or(0),
        audio_input: seconds * HEARD_TOKENS_PER_SECOND,
        output: WRITTEN_TOKENS_PER_BLOCK + seconds * WRITTEN_TOKENS_PER_SECOND,
        ..Tokens::default()
    };
    Ok(Usage { tokens, seconds, ..Usage::default() })
}

pub fn read_reply(reply: &Object<'_>, progress: &mut Progress) {
    let usage = reply.tree("usage");
    // OpenAI's, Mistral's, and that of `verbose_json` everywhere.
    let durations = [&usage["seconds"], &usage["prompt_audio_seconds"], &reply.tree("duration")];
    let seconds = durations.into_iter().find(|seconds| seconds.is_number()).map(number);
    if seconds.is_none() && !usage["input_tokens"].is_number() {
        return;
    }
    let classes =
        Tokens { audio_input: number(&usage["input_token_details"]["audio_tokens"]), ..Tokens::default() };
    progress.tokens =
        Some(classes.with_totals(number(&usage["input_tokens"]), number(&usage["output_tokens"])));
    progress.usage.seconds = seconds.unwrap_or(0);
    progress.is_final = true;
}
