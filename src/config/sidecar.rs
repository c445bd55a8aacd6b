//! `[sidecar]`: the one run of `serve --sidecar`.

use schemars::JsonSchema;
use serde::Deserialize;

use super::values::Span;
use crate::base::labels::Labels;

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Sidecar {
    /// What a restart finds the run by. It is also the run's owner.
    pub name: String,
    /// How long each run lasts before the next takes over. Left out for one run, of `limits.ttl`.
    pub renew: Option<Span>,
    /// The labels of its runs, such as `{ team = "search" }`.
    #[schemars(with = "std::collections::BTreeMap<String, String>")]
    pub labels: Labels,
}

impl Default for Sidecar {
    fn default() -> Self {
        Self { name: "sidecar".into(), renew: None, labels: Labels::default() }
    }
}
