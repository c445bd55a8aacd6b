//! `[[credential]]`.

use schemars::JsonSchema;
use serde::Deserialize;

use super::environment::Environment;
use super::secret::AWS_VARIABLES;
pub use super::secret::SecretSource;
use super::values::{Header, List, Span};
use crate::base::target::Target;
use crate::matcher::pattern::{HostPattern, PathPattern};
use crate::matcher::scope::MethodName;
use crate::matcher::scope::{PathReadings, host_matches, method_matches, methods_of};

const KEY_IN_PATH: &str = "{key}";

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Credential {
    pub name: String,
    /// The variables in which the agent finds its stand-in.
    #[serde(default)]
    pub env: List<String>,
    pub secret: SecretSource,
    /// How long a secret from a command or from Vault is kept.
    #[serde(default = "usual_refresh")]
    pub refresh: Span,
    pub host: List<HostPattern>,
    pub method: Option<List<MethodName>>,
    pub path: Option<List<PathPattern>>,
    header: Option<List<Header>>,
    pub query: Option<String>,
    /// How a path begins that has the key in it, such as `/bot{key}`.
    #[serde(default)]
    path_key: List<String>,
    /// The paths whose replies issue tokens that the run may send back. By default logins are recognised.
    pub token_path: Option<List<PathPattern>>,
    /// How stand-ins begin where the real key cannot be looked at.
    pub prefix: Option<String>,
    #[serde(default)]
    pub allow_plaintext: bool,
    /// Variables that point an SDK at another server. The first that is set adds its URL to the scope.
    #[serde(default)]
    base_url_env: List<String>,
    #[serde(skip)]
    base_url: Option<BaseUrl>,
    /// Why the base URL that is set was not followed.
    #[serde(skip)]
    pub base_url_warning: Option<String>,
    #[serde(skip)]
    pub is_from_preset: bool,
    /// In a preset, the hosts that it has a rule on pushes for. Otherwise any of `host` may serve git.
    #[serde(skip)]
    pub git_hosts: Option<Vec<HostPattern>>,
}

#[derive(Debug)]
struct BaseUrl {
    target: Target,
    /// A gateway may serve other people's accounts under other paths.
    paths: List<PathPattern>,
}

fn usual_refresh() -> Span {
    Span::minutes(5)
}

impl Credential {
    /// Its calls are paid for by a subscription.
    pub fn is_login(&self) -> bool {
        matches!(self.secret, SecretSource::Login(_))
    }

    pub fn is_for_host(&self, target: &Target) -> bool {
        host_matches(&self.host, target)
    }

    /// Whether the request is in scope however the server reads its method and path.
    pub fn covers(&self, target: &Target, head: &http::request::Parts) -> bool {
        let path_matches = |patterns: &List<PathPattern>| {
            let readings = PathReadings::of(head.uri.path());
            let matches = |reading: &str| patterns.iter().any(|pattern| pattern.matches(reading));
            readings.ambiguity.is_none() && matches(readings.first()) && readings.second().is_none_or(matches)
        };
        let is_under_base = |base: &BaseUrl| base.target == *target && path_matches(&base.paths);
        let base_here = self.base_url.as_ref().filter(|base| base.target.host == target.host);
        self.is_for_host(target)
            && base_here.is_none_or(is_under_base)
            && methods_of(head)
                .is_ok_and(|all| all.iter().all(|method| method_matches(self.method.as_ref(), method)))
            && self.path.as_ref().is_none_or(path_matches)
    }

    /// Plain HTTP to a base URL is followed only on this machine, where no network can read it.
    pub fn may_be_sent_to(&self, target: &Target) -> bool {
        target.tls
            || self.allow_plaintext
            || self.base_url.as_ref().is_some_and(|base| base.target == *target)
    }

    pub fn is_base_url(&self, target: &Target) -> bool {
        self.base_url.as_ref().is_some_and(|base| base.target.host == target.host)
    }

    /// The server besides its own hosts that gets the key.
    pub fn base_url(&self) -> Option<&Target> {
        self.base_url.as_ref().map(|base| &base.target)
    }

    /// Whether the key may go to the URL in the variable `name`.
    pub(super) fn check_destination(&self, env: &Environment, name: &str) -> anyhow::Result<()> {
        match &self.secret {
            // One that is not set goes nowhere.
            SecretSource::Env(names) => {
                env.first_of(names).map_or(Ok(()), |key| env.check_destination(name, Some(key)))
            }
            _ => env.check_destination(name, None),
        }
    }

    /// Adds the user's base URL to the scope. One that cannot be followed safely is left out.
    pub(super) fn follow_base_url(&mut self, env: &Environment) -> Option<()> {
        let (name, url) = self.base_url_env.iter().find_map(|name| Some((name, env.get(name)?)))?;
        let url: http::Uri = url.parse().ok()?;
        let target = Target::from_url(&url).ok()?;
        let is_in_scope = self.host.iter().any(|host| host.matches_host(&target.host));
        if is_in_scope || url.path().contains('*') {
            return None;
        }
        if !target.tls && !target.is_loopback() {
            self.base_url_warning =
                Some(format!("the {} key does not follow {name}, since that is not HTTPS", self.name));
            return None;
        }
        if let Err(why) = self.check_destination(env, name) {
            self.base_url_warning = Some(why.to_string());
            return None;
        }
        let paths = List(vec![format!("{}/**", url.path().trim_end_matches('/')).parse().ok()?]);
        self.host.0.push(target.authority().parse().ok()?);
        self.base_url = Some(BaseUrl { target, paths });
        Some(())
    }

    /// The headers in which the key is swapped: Authorization, unless the credential names another place.
    pub fn headers(&self) -> &[Header] {
        static AUTHORIZATION: [Header; 1] = [Header(http::header::AUTHORIZATION)];
        match &self.header {
            Some(headers) => headers,
            None if self.query.is_some() || !self.path_key.is_empty() => &[],
            None => &AUTHORIZATION,
        }
    }

    /// What may stand before the key in a path. The key ends with its segment.
    pub fn path_starts(&self) -> impl Iterator<Item = &str> {
        self.path_key.iter().filter_map(|start| start.strip_suffix(KEY_IN_PATH))
    }

    /// AWS's clients need both variables, so naming one or none of them means both.
    pub(super) fn complete_env(&mut self) {
        let is_usual = self.env.iter().all(|name| AWS_VARIABLES.contains(&name.as_str()));
        if is_usual && matches!(self.secret, SecretSource::Aws(_)) {
            self.env = List(AWS_VARIABLES.map(str::to_owned).into());
        }
    }

    pub(super) fn validate(&self) -> Result<(), String> {
        let is_name = |name: &String| !name.is_empty() && !name.contains(['=', '\0', ' ', '$']);
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.:".contains(c);
        let is_start = |text: &String| {
            let start = text.strip_suffix(KEY_IN_PATH).filter(|start| start.starts_with('/'));
            start.is_some_and(|start| start.chars().all(|c| is_plain(c) || c == '/'))
        };
        if (self.env.is_empty() && !self.is_login()) || !self.env.iter().all(is_name) {
            Err("`env` must name the variable in which the agent finds its stand-in".into())
        } else if self.prefix.as_ref().is_some_and(|prefix| !prefix.chars().all(is_plain)) {
            Err("`prefix` may hold only letters, digits, '-', '_', ':' and '.'".into())
        } else if !self.path_key.iter().all(is_start) {
            Err("`path_key` is the start of a path, with no wildcard, up to and with `{key}`, as in \"/bot{key}\"".into())
        } else {
            Ok(())
        }
    }
}
