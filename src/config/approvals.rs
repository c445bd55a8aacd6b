//! `[approvals]`, and the services that are told about held calls.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, de};

use super::access::Name;
use super::credential::SecretSource;
use super::file::Url;
use super::values::{List, Span};
use crate::base::crypto::hash;

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Approvals {
    pub expire: Span,
    pub unattended: Unattended,
    /// For one run and its children together.
    pub max_pending: u32,
    /// How long an MCP call is held before it is told to call again.
    pub mcp_wait: Span,
    #[serde(deserialize_with = "answerable")]
    pub slack: Option<Slack>,
    pub webhook: Option<Webhook>,
}

impl Default for Approvals {
    fn default() -> Self {
        Self {
            expire: Span::minutes(15),
            unattended: Unattended::Deny,
            max_pending: 100,
            mcp_wait: Span(std::time::Duration::from_secs(45)),
            slack: None,
            webhook: None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Unattended {
    Deny,
    Wait,
}

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Slack {
    /// The bot token.
    pub token: SecretSource,
    /// For clicks that come to the admin listener.
    pub signing_secret: Option<SecretSource>,
    /// For clicks that come over Socket Mode.
    pub app_token: Option<SecretSource>,
    pub channel: String,
    pub approvers: List<String>,
    /// Who a member is elsewhere, by member id.
    #[serde(default)]
    pub names: BTreeMap<String, Name>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Webhook {
    pub url: Url,
    pub secret: SecretSource,
}

fn answerable<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Slack>, D::Error> {
    let slack = Slack::deserialize(deserializer)?;
    let is_user_id = |id: &String| {
        id.starts_with(['U', 'W'])
            && id.bytes().all(|byte| byte.is_ascii_uppercase() || byte.is_ascii_digit())
    };
    if slack.signing_secret.is_none() && slack.app_token.is_none() {
        Err(de::Error::custom(
            "the buttons need `app_token` (Socket Mode) or `signing_secret` (a public URL)",
        ))
    } else if slack.approvers.is_empty() || !slack.approvers.iter().all(is_user_id) {
        Err(de::Error::custom("`approvers` must list Slack member ids, such as U024BE7LH, and not names"))
    } else if let Some(id) = slack.names.keys().find(|id| !slack.approvers.contains(id)) {
        Err(de::Error::custom(format!("{id} is in `names` and not in `approvers`")))
    } else {
        Ok(Some(slack))
    }
}

impl Slack {
    pub fn destination(&self) -> String {
        format!("slack {}", self.channel)
    }
}

impl Webhook {
    /// A hash, since the path may be a secret and this is stored.
    pub fn destination(&self) -> String {
        let url = format!("{}{}", self.url.target, self.url.path);
        format!("webhook {}", hex::encode(hash([url.as_bytes()])))
    }
}

impl Approvals {
    /// Names for where notices go. Processes with the same settings come to the same names, and share the work.
    pub fn destinations(&self) -> Vec<String> {
        self.slack
            .iter()
            .map(Slack::destination)
            .chain(self.webhook.iter().map(Webhook::destination))
            .collect()
    }

    pub fn secrets(&self) -> impl Iterator<Item = &SecretSource> {
        let of_slack = (self.slack.iter()).flat_map(|slack| {
            [&slack.token].into_iter().chain(&slack.signing_secret).chain(&slack.app_token)
        });
        of_slack.chain(self.webhook.iter().map(|webhook| &webhook.secret))
    }

    pub(super) fn secrets_mut(&mut self) -> impl Iterator<Item = &mut SecretSource> {
        let of_slack = self.slack.iter_mut().flat_map(|slack| {
            [&mut slack.token].into_iter().chain(&mut slack.signing_secret).chain(&mut slack.app_token)
        });
        of_slack.chain(self.webhook.iter_mut().map(|webhook| &mut webhook.secret))
    }
}
