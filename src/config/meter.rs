//! `[[meter]]`, and the hosts that are metered without one.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::rule::Rule;
use super::values::{List, Verdict};
use crate::matcher::pattern::HostPattern;

/// Says that a host speaks a model API, so that its calls are metered.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Meter {
    pub host: List<HostPattern>,
    pub api: Api,
    pub provider: Option<String>,
    #[serde(default)]
    pub models: BTreeMap<String, String>,
}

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

pub struct KnownHost {
    /// A `*` stands for one label or part of one.
    names: &'static [&'static str],
    pub api: Api,
    pub provider: &'static str,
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

/// A server for one name of a wildcard often serves its other names too, and the `Host` header that picks one is not
/// seen on an unread connection.
pub(super) fn check_unread(rule: &Rule, meters: &[Meter]) -> Result<(), String> {
    if rule.intercept && !(rule.is_tcp() && rule.can_admit() && rule.action == Verdict::Allow) {
        return Ok(());
    }
    for wildcard in rule.host.iter().flat_map(|hosts| hosts.iter()).filter(|host| host.host().is_none()) {
        // So that `*.us-east-1.amazonaws.com` meets `bedrock-runtime.*.amazonaws.com`.
        let region = wildcard.glob().split('.').find(|label| label.contains('-')).unwrap_or("*");
        let names = KNOWN_HOSTS.iter().flat_map(|known| known.names);
        let known = names.filter_map(|name| name.replace('*', region).parse().ok());
        let declared = meters.iter().flat_map(|meter| meter.host.iter()).cloned();
        if let Some(metered) = declared.chain(known).find(|metered| wildcard.overlaps(metered)) {
            return Err(format!(
                "rule {:?}: \"{wildcard}\" covers the metered host {metered}, which an unread connection to another \
                 of its names could reach. Name each host that is to pass unread",
                rule.name
            ));
        }
    }
    Ok(())
}

pub fn known_host(host: &str) -> Option<&'static KnownHost> {
    /// Each name, split at its `*`.
    type Pattern = (&'static str, Option<&'static str>, &'static KnownHost);
    static PATTERNS: LazyLock<Vec<Pattern>> = LazyLock::new(|| {
        let names = KNOWN_HOSTS.iter().flat_map(|known| known.names.iter().map(move |name| (*name, known)));
        let split =
            |name: &'static str| name.split_once('*').map_or((name, None), |(start, end)| (start, Some(end)));
        names.map(|(name, known)| (split(name).0, split(name).1, known)).collect()
    });
    let matches = |(start, end, _): &&Pattern| match end {
        None => *start == host,
        Some(end) => (host.strip_suffix(end).and_then(|rest| rest.strip_prefix(start)))
            .is_some_and(|label| !label.is_empty() && !label.contains('.')),
    };
    PATTERNS.iter().find(matches).map(|(.., known)| *known)
}
