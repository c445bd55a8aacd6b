//! The sections of a config file, each key with its own default.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;
use toml::Spanned;

use super::approvals::Approvals;
use super::audit::Audit;
use super::credential::{Credential, SecretSource};
use super::listener::Tls;
use super::meter::Meter;
use super::price::PriceOverride;
use super::program::Program;
use super::rule::Rule;
use super::store::Store;
use super::tool_server::{ReplyTool, ToolServer, ToolSource};
use super::values::{List, Listen, Span, Verdict, from_text};
use crate::base::money::Money;
use crate::base::target::{Target, split_port};
use crate::matcher::pattern::HostPattern;

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct File {
    pub proxy: Proxy,
    pub admin: Admin,
    #[serde(deserialize_with = "Store::checked")]
    pub store: Store,
    pub audit: Audit,
    pub upstream: Upstream,
    pub approvals: Approvals,
    pub access: super::access::Access,
    pub spend: Spend,
    pub run: super::launch::Run,
    pub isolation: super::launch::Isolation,
    pub sidecar: super::sidecar::Sidecar,
    pub price: Vec<PriceOverride>,
    pub meter: Vec<Meter>,
    #[schemars(with = "Vec<super::budget::Budget>")]
    pub budget: Vec<Spanned<super::budget::Budget>>,
    pub profile: BTreeMap<String, ProfileFile>,
    // The default profile. These repeat `ProfileFile` because flattening it would lose line numbers.
    pub limits: Limits,
    pub policy: Policy,
    #[schemars(with = "Vec<Rule>")]
    pub rule: Vec<Spanned<Rule>>,
    #[schemars(with = "Vec<Credential>")]
    pub credential: Vec<Spanned<Credential>>,
    #[schemars(with = "Vec<ToolServer>")]
    pub tool_server: Vec<Spanned<ToolServer>>,
    #[schemars(with = "Vec<ReplyTool>")]
    pub reply_tool: Vec<Spanned<ReplyTool>>,
    pub program: Vec<Program>,
    pub test: Vec<Test>,
}

/// A `[profile.NAME]` section. A preset is a file of the same shape.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ProfileFile {
    pub limits: Limits,
    pub policy: Policy,
    #[schemars(with = "Vec<Rule>")]
    pub rule: Vec<Spanned<Rule>>,
    #[schemars(with = "Vec<Credential>")]
    pub credential: Vec<Spanned<Credential>>,
    #[schemars(with = "Vec<ToolServer>")]
    pub tool_server: Vec<Spanned<ToolServer>>,
    #[schemars(with = "Vec<ReplyTool>")]
    pub reply_tool: Vec<Spanned<ReplyTool>>,
    pub program: Vec<Program>,
    pub test: Vec<Test>,
}

fn loopback(port: u16) -> Listen {
    Listen(SocketAddr::from((Ipv4Addr::LOCALHOST, port)))
}

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Proxy {
    pub listen: Listen,
    pub tls: Option<Tls>,
    pub allow_plaintext: bool,
    pub public_url: Option<Url>,
}

impl Default for Proxy {
    fn default() -> Self {
        Self { listen: loopback(8899), tls: None, allow_plaintext: false, public_url: None }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Admin {
    pub listen: Listen,
    pub tls: Option<Tls>,
    pub allow_plaintext: bool,
    #[serde(deserialize_with = "site")]
    pub public_url: Option<Url>,
    pub token: Option<SecretSource>,
}

impl Default for Admin {
    fn default() -> Self {
        Self { listen: loopback(8900), tls: None, allow_plaintext: false, public_url: None, token: None }
    }
}

fn site<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Option<Url>, D::Error> {
    match Url::deserialize(deserializer)? {
        url if url.path == "/" && url.login.is_none() => Ok(Some(url)),
        _ => {
            Err(serde::de::Error::custom("expected a URL with no path, such as https://tollgate.example.com"))
        }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Upstream {
    pub ca_files: List<PathBuf>,
    pub connect_to: BTreeMap<HostPort, HostPort>,
    pub proxy: Option<Url>,
    pub proxy_by_name: bool,
    pub no_proxy: List<HostPattern>,
    pub dns: List<Listen>,
    pub connect_timeout: Span,
    pub idle_timeout: Span,
}

impl Default for Upstream {
    fn default() -> Self {
        Self {
            ca_files: List::default(),
            connect_to: BTreeMap::new(),
            proxy: None,
            proxy_by_name: false,
            no_proxy: List::default(),
            dns: List::default(),
            connect_timeout: Span(Duration::from_secs(15)),
            // Above the ten minutes for which the model SDKs wait.
            idle_timeout: Span::minutes(15),
        }
    }
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    pub budget_usd: Option<Money>,
    pub ttl: Span,
    /// Without it, `tollgate run` asks if it has a terminal, and anything else denies.
    pub at_budget: Option<AtBudget>,
    pub max_requests: Option<u32>,
    pub requests_per_minute: Option<NonZeroU32>,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            budget_usd: None,
            ttl: Span::minutes(8 * 60),
            at_budget: None,
            max_requests: None,
            requests_per_minute: None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum AtBudget {
    Deny,
    Ask,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Policy {
    #[schemars(with = "Option<Verdict>")]
    pub default: Option<Spanned<Verdict>>,
    #[schemars(with = "Option<List<String>>")]
    pub presets: Option<Spanned<List<String>>>,
    #[schemars(with = "Option<List<String>>")]
    pub disable: Option<Spanned<List<String>>>,
    /// Whether `run` adds a coding agent's presets although `presets` is set, or `default` is "ask".
    pub pick_presets: bool,
    /// The marks that a run starts with.
    pub marks: List<String>,
    /// Whether a gateway may issue runs with `--observe`.
    pub allow_observe: bool,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Spend {
    /// A newer copy of the genai-prices data.
    pub price_file: Option<PathBuf>,
    pub unlisted_models: super::price::UnlistedModels,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Test {
    /// A method and a URL.
    pub request: String,
    /// The request's body, as JSON.
    #[serde(default)]
    pub body: String,
    /// A tool call to judge with it.
    pub tool: Option<String>,
    pub toolset: Option<String>,
    pub args: Option<serde_json::Value>,
    pub source: Option<ToolSource>,
    pub server: Option<String>,
    /// The marks that the run has.
    #[serde(default)]
    pub marks: List<String>,
    /// Whether the run is isolated and has a checkpoint.
    #[serde(default)]
    pub contained: bool,
    pub expect: Verdict,
}

from_text!(HostPort, Url);

/// `host:port`, kept in its canonical spelling.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct HostPort {
    pub host: crate::base::target::Host,
    pub port: u16,
}

impl FromStr for HostPort {
    type Err = String;
    fn from_str(text: &str) -> Result<Self, String> {
        split_port(text).1.ok_or_else(|| format!("{text:?} needs a port, as in example.com:443"))?;
        Target::parse(text, true).map(|Target { host, port, .. }| Self { host, port })
    }
}

/// An `http://` or `https://` URL. It may hold a password, so it is never shown whole.
#[derive(Clone, PartialEq)]
pub struct Url {
    pub target: Target,
    /// `user:password`, decoded.
    pub login: Option<String>,
    pub path: String,
}

impl FromStr for Url {
    type Err = String;
    fn from_str(text: &str) -> Result<Self, String> {
        let url: http::Uri = text.parse().map_err(|_| "expected a URL such as http://example.com:3128")?;
        let login = url.authority().and_then(|authority| authority.as_str().rsplit_once('@'));
        Ok(Self {
            target: Target::from_url(&url)?,
            login: login
                .map(|(login, _)| percent_encoding::percent_decode_str(login).decode_utf8_lossy().into()),
            path: url.path_and_query().map_or("/", |path| path.as_str()).to_owned(),
        })
    }
}

impl std::fmt::Debug for Url {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}", self.target)
    }
}
