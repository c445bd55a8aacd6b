//! Approvals for always, and whether their rules still stand.

use std::borrow::Borrow;
use std::collections::HashSet;

use anyhow::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::remote::segment;
use super::{Control, NotFound};
use crate::approval::grant::{self, Grant};
use crate::config::{Config, Options, preset};

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct ListedGrant {
    #[serde(flatten)]
    pub grant: Grant,
    /// Those of its rules that have been edited or removed since. It no longer answers them.
    pub changed_rules: Vec<String>,
}

/// A rule is unchanged if any config has its digest. `configs` is read only until every digest is found.
pub fn listed<C: Borrow<Config>>(
    grants: Vec<Grant>,
    configs: impl IntoIterator<Item = C>,
) -> Vec<ListedGrant> {
    // A default is no rule that could be edited, and has no digest.
    let mut missing: HashSet<_> = grants
        .iter()
        .flat_map(|grant| &grant.rule_digests)
        .filter(|digest| !digest.is_empty())
        .cloned()
        .collect();
    let mut configs = configs.into_iter();
    while !missing.is_empty()
        && let Some(config) = configs.next()
    {
        for rule in config.borrow().profiles.values().flat_map(|profile| &profile.rules) {
            missing.remove(&rule.digest());
        }
    }
    let list = |grant: Grant| {
        let changed =
            grant.rules.iter().zip(&grant.rule_digests).filter(|(_, digest)| missing.contains(*digest));
        ListedGrant { changed_rules: changed.map(|(name, _)| name.clone()).collect(), grant }
    };
    grants.into_iter().map(list).collect()
}

impl Control {
    /// A gateway goes by its own config. A run on this machine can add any preset to the config here.
    pub async fn grants(&self, options: &Options) -> Result<Vec<ListedGrant>> {
        match self {
            Self::Local(store) => {
                let grants = store.browse(|tx| grant::list(tx, None)).await?;
                let with = |name: &str| Options { presets: vec![name.into()], ..options.clone() }.load().ok();
                let with_presets = preset::PRESETS.iter().filter_map(|(name, _)| with(name));
                Ok(listed(grants, [options.load()?].into_iter().chain(with_presets)))
            }
            Self::Remote(api) => api.get("/grants").await,
        }
    }

    pub async fn revoke_grant(&self, id: &str, by: &str) -> Result<Grant> {
        let (wanted, by) = (id.to_owned(), by.to_owned());
        match self {
            Self::Local(store) => {
                let found = grant::revoke(store, wanted, by).await?;
                Ok(found.ok_or_else(|| NotFound("grant", id.to_owned()))?)
            }
            Self::Remote(api) => {
                api.post(&format!("/grants/{}/revoke", segment(id)), &json!({"by": by})).await
            }
        }
    }
}
