//! The hosts that are metered, and the ways in which their servers differ.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// A family of paths and error shapes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Api {
    OpenAi,
    Azure,
    Anthropic,
    /// Also Vertex AI.
    Gemini,
    Bedrock,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Service {
    pub api: Api,
    /// Whose price list applies, as a genai-prices id. With none, the model's name decides.
    pub provider: Option<String>,
    /// The model behind each deployment name or alias.
    pub models: BTreeMap<String, String>,
}

pub(super) struct KnownHost {
    /// A `*` stands for one label or part of one.
    names: &'static [&'static str],
    api: Api,
    provider: &'static str,
    /// The paths under which it serves the OpenAI and Anthropic formats.
    pub bases: &'static [&'static str],
    /// Keeps data in one region, for a surcharge.
    pub regional: bool,
    /// Takes no output limit, and counts no input.
    pub is_bare: bool,
}

const fn host(
    names: &'static [&'static str],
    api: Api,
    provider: &'static str,
    bases: &'static [&'static str],
) -> KnownHost {
    KnownHost { names, api, provider, bases, regional: false, is_bare: false }
}

const fn regional(host: KnownHost) -> KnownHost {
    KnownHost { regional: true, ..host }
}

const AZURE: &[&str] = &["*.openai.azure.com", "*.cognitiveservices.azure.com", "*.services.ai.azure.com"];
const VERTEX_REGIONS: &[&str] = &["*-aiplatform.googleapis.com", "aiplatform.*.rep.googleapis.com"];
const BEDROCK: &[&str] =
    &["bedrock-runtime.*.amazonaws.com", "bedrock-runtime-fips.*.amazonaws.com", "bedrock-mantle.*.api.aws"];
const DASHSCOPE: &[&str] =
    &["dashscope.aliyuncs.com", "dashscope-intl.aliyuncs.com", "dashscope-us.aliyuncs.com"];

const KNOWN_HOSTS: &[KnownHost] = &[
    host(&["api.openai.com"], Api::OpenAi, "openai", &["/v1"]),
    regional(host(&["*.api.openai.com"], Api::OpenAi, "openai", &["/v1"])),
    KnownHost { is_bare: true, ..host(&["chatgpt.com"], Api::OpenAi, "openai", &["/backend-api/codex"]) },
    host(AZURE, Api::Azure, "azure", &["/openai/v1", "/openai", "/anthropic/v1", "/models"]),
    host(&["api.anthropic.com", "aws-external-anthropic.*.api.aws"], Api::Anthropic, "anthropic", &["/v1"]),
    host(&["generativelanguage.googleapis.com"], Api::Gemini, "google", &["/v1beta/openai"]),
    host(&["aiplatform.googleapis.com"], Api::Gemini, "google-vertex", &[]),
    regional(host(VERTEX_REGIONS, Api::Gemini, "google-vertex", &[])),
    host(BEDROCK, Api::Bedrock, "aws", &["/v1", "/openai/v1", "/anthropic/v1"]),
    host(&["openrouter.ai", "*.openrouter.ai"], Api::OpenAi, "openrouter", &["/api/v1"]),
    host(&["api.groq.com"], Api::OpenAi, "groq", &["/openai/v1"]),
    host(&["api.mistral.ai"], Api::OpenAi, "mistral", &["/v1"]),
    host(&["api.deepseek.com"], Api::OpenAi, "deepseek", &["", "/v1", "/beta", "/anthropic/v1"]),
    host(&["api.x.ai", "*.api.x.ai"], Api::OpenAi, "x-ai", &["/v1"]),
    host(&["api.together.xyz", "api.together.ai"], Api::OpenAi, "together", &["/v1"]),
    host(DASHSCOPE, Api::OpenAi, "dashscope", &["/compatible-mode/v1"]),
];

/// The service at a provider's public host, given in lower case.
pub fn known_service(host: &str) -> Option<Service> {
    let known = known_host(host)?;
    Some(Service { api: known.api, provider: Some(known.provider.to_owned()), models: BTreeMap::new() })
}

pub(super) fn known_host(host: &str) -> Option<&'static KnownHost> {
    let matches = |name: &&str| match name.split_once('*') {
        None => *name == host,
        Some((start, end)) => (host.strip_prefix(start).and_then(|rest| rest.strip_suffix(end)))
            .is_some_and(|label| !label.is_empty() && !label.contains('.')),
    };
    KNOWN_HOSTS.iter().find(|known| known.names.iter().any(matches))
}

/// Which of Chat's two output limits a server obeys.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ChatLimit {
    /// Both, but some models refuse `max_tokens`.
    Either,
    /// `max_tokens`; the other may be ignored.
    OnlyMaxTokens,
    /// `max_tokens` is the one that nearly every server knows.
    Unknown,
}

/// How a provider departs from the wire format that it speaks.
#[derive(Clone, Copy, Debug)]
pub(super) struct Dialect {
    pub chat_limit: ChatLimit,
    /// Chat streams end with usage unasked. Mistral refuses the option that asks.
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
