//! What a provider says that a call used.

use serde::{Deserialize, Serialize};

use super::failure::Failure;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Outcome {
    /// Only final usage: none if the reply broke off before it.
    pub usage: Option<Usage>,
    pub id: Option<String>,
    /// A background job that is still queued or running.
    pub unfinished: bool,
    /// The output limit cut the reply short.
    pub hit_limit: bool,
    /// The stream ended in an error, with no final usage.
    pub failure: Option<Failure>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Usage {
    /// The model that served the call, which may not be the one asked for.
    #[serde(skip_serializing_if = "is_default")]
    pub model: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub tier: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub regional: bool,
    pub tokens: Tokens,
    /// Billed on top of `tokens`: compaction, advisors, image generation.
    #[serde(skip_serializing_if = "is_default")]
    pub extra_passes: Vec<Pass>,
    #[serde(skip_serializing_if = "is_default")]
    pub web_searches: u64,
    #[serde(skip_serializing_if = "is_default")]
    pub file_searches: u64,
    #[serde(skip_serializing_if = "is_default")]
    pub containers: u64,
    /// Of text that was spoken.
    #[serde(skip_serializing_if = "is_default")]
    pub characters: u64,
    /// Of audio that was transcribed.
    #[serde(skip_serializing_if = "is_default")]
    pub seconds: u64,
    /// In a batch, whose `tokens` are their total.
    #[serde(skip_serializing_if = "is_default")]
    pub requests: u64,
    /// What the provider says that it charged.
    #[serde(skip_serializing_if = "is_default")]
    pub reported_usd: Option<f64>,
}

impl Usage {
    /// With those of the extra passes.
    pub fn all_tokens(&self) -> Tokens {
        self.extra_passes.iter().fold(self.tokens, |all, pass| all.plus(pass.tokens))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Pass {
    #[serde(default, skip_serializing_if = "is_default")]
    pub model: Option<String>,
    pub tokens: Tokens,
}

/// Each token is in exactly one class, whichever way the provider nests its counts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Tokens {
    pub input: u64,
    #[serde(skip_serializing_if = "is_default")]
    pub cache_read: u64,
    #[serde(skip_serializing_if = "is_default")]
    pub cache_write: u64,
    /// Kept for an hour or more.
    #[serde(skip_serializing_if = "is_default")]
    pub cache_write_long: u64,
    #[serde(skip_serializing_if = "is_default")]
    pub audio_input: u64,
    #[serde(skip_serializing_if = "is_default")]
    pub audio_cache_read: u64,
    /// Only where images have a rate of their own.
    #[serde(skip_serializing_if = "is_default")]
    pub image_input: u64,
    /// Includes reasoning.
    pub output: u64,
    #[serde(skip_serializing_if = "is_default")]
    pub audio_output: u64,
    /// Includes video.
    #[serde(skip_serializing_if = "is_default")]
    pub image_output: u64,
}

impl Tokens {
    /// The whole prompt, which decides whether long-context rates apply.
    pub fn prompt(&self) -> u64 {
        let cached = [self.cache_read, self.cache_write, self.cache_write_long, self.audio_cache_read];
        cached.into_iter().chain([self.audio_input, self.image_input]).fold(self.input, u64::saturating_add)
    }

    pub fn read_from_cache(&self) -> u64 {
        self.cache_read.saturating_add(self.audio_cache_read)
    }

    pub fn written_to_cache(&self) -> u64 {
        self.cache_write.saturating_add(self.cache_write_long)
    }

    /// All the output.
    pub fn generated(&self) -> u64 {
        self.output.saturating_add(self.audio_output).saturating_add(self.image_output)
    }

    pub(super) fn plus(self, other: Self) -> Self {
        let sum = |class: fn(&Self) -> u64| class(&self).saturating_add(class(&other));
        Self {
            input: sum(|tokens| tokens.input),
            cache_read: sum(|tokens| tokens.cache_read),
            cache_write: sum(|tokens| tokens.cache_write),
            cache_write_long: sum(|tokens| tokens.cache_write_long),
            audio_input: sum(|tokens| tokens.audio_input),
            audio_cache_read: sum(|tokens| tokens.audio_cache_read),
            image_input: sum(|tokens| tokens.image_input),
            output: sum(|tokens| tokens.output),
            audio_output: sum(|tokens| tokens.audio_output),
            image_output: sum(|tokens| tokens.image_output),
        }
    }

    /// Sets the plain input and output counts to these totals minus the special classes.
    pub(super) fn with_totals(self, prompt: u64, output: u64) -> Self {
        let input = prompt.saturating_sub(Self { input: 0, ..self }.prompt());
        Self {
            input,
            output: output.saturating_sub(self.audio_output).saturating_sub(self.image_output),
            ..self
        }
    }
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
