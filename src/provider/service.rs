//! The model API at a host, and the ways in which servers differ.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::config::meter::{Api, known_host};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Service {
    pub api: Api,
    /// Whose price list applies, as a genai-prices id. With none, the model's name decides.
    pub provider: Option<String>,
    /// The model behind each deployment name or alias.
    pub models: BTreeMap<String, String>,
}

impl Service {
    /// Servers may take a deployment's name in any letter case, so another spelling must not escape its price.
    pub fn model_behind<'a>(&'a self, name: &'a str) -> &'a str {
        let in_any_case = || self.models.iter().find(|(known, _)| known.eq_ignore_ascii_case(name));
        self.models.get_key_value(name).or_else(in_any_case).map_or(name, |(_, model)| model)
    }
}

/// The service at a provider's public host, given in lower case.
pub fn known_service(host: &str) -> Option<Service> {
    let known = known_host(host)?;
    Some(Service { api: known.api, provider: Some(known.provider.to_owned()), models: BTreeMap::new() })
}

/// Which of Chat's two output limits a server obeys.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ChatLimit {
    /// Obeys both, but some models refuse `max_tokens`.
    Either,
    /// Both, but older versions of the API refuse `max_completion_tokens`.
    PreferMaxTokens,
    /// `max_tokens`; the other may be ignored.
    OnlyMaxTokens,
    /// Not known, so `max_tokens` is used: nearly every server supports it.
    Unknown,
}

/// How a provider departs from the wire format that it speaks.
#[derive(Clone, Copy, Debug)]
pub(super) struct Dialect {
    pub chat_limit: ChatLimit,
    /// Chat streams end with usage without `stream_options.include_usage`, which Mistral refuses.
    pub streams_usage: bool,
    /// A reply with no limit may run until the context is full.
    pub fills_context: bool,
    /// Room for the chat template and any system prompt of the provider's own.
    pub prompt_overhead: u64,
}

impl Dialect {
    pub fn of(provider: Option<&str>) -> Self {
        use ChatLimit::{Either, OnlyMaxTokens, Unknown};
        let (chat_limit, streams_usage, fills_context, prompt_overhead) = match provider.unwrap_or_default() {
            "openai" | "azure" | "anthropic" | "google" | "google-vertex" => (Either, false, false, 256),
            "aws" => (Either, false, false, 1024),
            "groq" => (Either, true, false, 1024),
            "openrouter" => (Either, true, true, 1024),
            "x-ai" => (Either, false, true, 1024),
            "mistral" => (OnlyMaxTokens, true, true, 1024),
            "together" => (OnlyMaxTokens, false, true, 1024),
            "deepseek" | "dashscope" => (OnlyMaxTokens, false, false, 256),
            _ => (Unknown, false, false, 256),
        };
        Self { chat_limit, streams_usage, fills_context, prompt_overhead }
    }

    /// On Azure the fields that Chat takes depend on the model. Only OpenAI's reasoning models refuse `max_tokens`.
    pub fn on_azure(self, model: &str) -> Self {
        let model = model.to_ascii_lowercase();
        let is_one_of = |families: &[&str]| families.iter().any(|family| model.starts_with(family));
        let reasons = is_one_of(&["gpt-", "o1", "o3", "o4", "codex", "model-router"])
            && !is_one_of(&["gpt-3", "gpt-4", "gpt-oss"]);
        let chat_limit = if reasons { ChatLimit::Either } else { ChatLimit::PreferMaxTokens };
        Self { chat_limit, streams_usage: is_one_of(&["mistral", "ministral", "codestral"]), ..self }
    }
}

impl Api {
    /// An error in the shape whose message this API's SDKs display.
    pub fn error_body(self, status: u16, code: &str, message: &str) -> Value {
        let (kind, google_status) = match status {
            401 | 407 => ("authentication_error", "UNAUTHENTICATED"),
            402 => ("billing_error", "FAILED_PRECONDITION"),
            403 => ("permission_error", "PERMISSION_DENIED"),
            404 => ("not_found_error", "NOT_FOUND"),
            429 => ("rate_limit_error", "RESOURCE_EXHAUSTED"),
            504 => ("timeout_error", "DEADLINE_EXCEEDED"),
            500.. => ("api_error", "UNAVAILABLE"),
            _ => ("invalid_request_error", "INVALID_ARGUMENT"),
        };
        match self {
            Self::OpenAi | Self::Azure => {
                json!({"error": {"message": message, "type": kind, "param": null, "code": code}})
            }
            Self::Anthropic => {
                json!({"type": "error", "error": {"type": kind, "message": message, "code": code}})
            }
            Self::Gemini => {
                json!({"error": {"code": status, "status": google_status, "message": message, "reason": code}})
            }
            Self::Bedrock => json!({"message": message, "code": code}),
        }
    }
}
