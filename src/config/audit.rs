//! `[audit]`.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;

use super::credential::SecretSource;
use super::file::Url;
use super::values::Span;
use crate::base::crypto::hash;

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Audit {
    /// Left out to keep everything.
    pub retention: Option<Span>,
    /// Whether the arguments of tool calls are recorded, and the calls that no rule looks at. The default is true.
    tool_arguments: Option<bool>,
    /// Left out to keep arguments for as long as their records.
    pub argument_retention: Option<Span>,
    pub otlp: Option<Otlp>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Otlp {
    pub url: Url,
    #[serde(default)]
    pub headers: BTreeMap<String, SecretSource>,
}

impl Otlp {
    pub fn path(&self) -> &str {
        if self.url.path == "/" { "/v1/logs" } else { &self.url.path }
    }

    /// A hash, since the path may be a secret and this is stored.
    pub fn destination(&self) -> String {
        hex::encode(hash([self.url.target.to_string().as_bytes(), self.path().as_bytes()]))
    }
}

impl Audit {
    pub fn records_arguments(&self) -> bool {
        self.tool_arguments != Some(false)
    }

    pub fn destination(&self) -> Option<String> {
        self.otlp.as_ref().map(Otlp::destination)
    }

    pub fn secrets(&self) -> impl Iterator<Item = &SecretSource> {
        self.otlp.iter().flat_map(|otlp| otlp.headers.values())
    }

    pub(super) fn secrets_mut(&mut self) -> impl Iterator<Item = &mut SecretSource> {
        self.otlp.iter_mut().flat_map(|otlp| otlp.headers.values_mut())
    }
}
