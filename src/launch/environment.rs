//! The agent's environment: stand-ins in place of keys, and no other secret.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::sync::Arc;

use anyhow::{Result, bail};

use crate::base::redact::is_secret_name;
use crate::config::environment::Environment;
use crate::config::{Config, aws_clients};
use crate::credential::keyring::Keyring;
use crate::credential::scrub::Scrubber;
use crate::credential::stand_in::is_secret_value;
use crate::run::git::{self, GitHost};
use crate::run::variables::{self, Variables};

/// These would let an agent act as its own operator.
pub const OPERATOR: [&str; 2] = ["TOLLGATE_TOKEN", "TOLLGATE_URL"];

/// A name that ends so, such as TOKEN_LIMIT, is about a secret and does not hold one.
const SETTINGS: [&str; 10] = [
    "_LIMIT",
    "_MODE",
    "_TYPE",
    "_METHOD",
    "_TTL",
    "_LENGTH",
    "_COUNT",
    "_MINUTES",
    "_SECONDS",
    "_ALGORITHM",
];

pub type OsVariables = BTreeMap<OsString, OsString>;

pub struct Prepared {
    pub variables: OsVariables,
    /// Those that Tollgate sets.
    pub own: Variables,
    pub secrets: Secrets,
    /// The names of those that hold a stand-in.
    pub swapped: Vec<String>,
    pub withheld: Vec<String>,
}

impl Prepared {
    /// Has git log in at these hosts with the run's stand-ins, and reach them over HTTPS.
    pub fn configure_git(&mut self, hosts: &[GitHost]) {
        let of_hosts = hosts.iter().filter_map(|host| host.settings(self.own.get(&host.variable)?));
        // git hands the proxy's login to the credential helpers too, which would save it or complain.
        let proxy = self.own.get(variables::PROXY[0]).and_then(|url| url.rsplit_once('@'));
        let of_proxy =
            proxy.map(|(_, address)| (format!("credential.http://{address}.helper"), String::new()));
        let settings: Vec<_> = of_hosts.flatten().chain(of_proxy).collect();
        if hosts.iter().any(|it| it.host == "github.com") {
            // Else each `gh` command would add a refusal to the summary.
            self.variables.entry("GH_TELEMETRY".into()).or_insert("false".into());
        }
        let value = self.variables.entry(git::SETTINGS_VARIABLE.into()).or_default();
        *value = format!("{} {}", value.display(), git::quote(&settings)).trim().into();
    }
}

/// Tells which variables an agent does not get.
pub struct Secrets {
    guarded: Vec<String>,
    scrubber: Arc<Scrubber>,
    /// The names given with `--pass-env`.
    passed: Vec<String>,
}

impl Secrets {
    pub fn new(config: &Config, keyring: &Keyring, passed: &[String]) -> Self {
        let named = config.secrets().flat_map(|source| source.variables()).cloned();
        let guarded = named.chain(OPERATOR.map(str::to_owned)).collect();
        Self { guarded, scrubber: keyring.scrubber(), passed: passed.to_vec() }
    }

    fn is_guarded(&self, name: &str, value: &str) -> bool {
        self.guarded.iter().any(|guarded| guarded == name) || self.scrubber.scrub_text(value) != value
    }

    pub fn is_passed(&self, name: &str) -> bool {
        self.passed.iter().any(|passed| passed == name)
    }

    /// Overwrites every key that Tollgate knows.
    pub fn scrub(&self, text: &str) -> String {
        self.scrubber.scrub_text(text).to_string()
    }

    pub fn must_withhold(&self, name: &str, value: &str) -> bool {
        self.is_guarded(name, value) || (looks_secret(name, value) && !self.is_passed(name))
    }
}

pub fn prepare(outer: &Environment, own: Variables, secrets: Secrets) -> Result<Prepared> {
    let (mut variables, mut withheld) = (BTreeMap::new(), Vec::new());
    for (os_name, os_value) in outer.iter() {
        let (name, value) = (os_name.to_string_lossy().into_owned(), os_value.to_string_lossy());
        if secrets.is_passed(&name) && secrets.is_guarded(&name, &value) {
            bail!(
                "--pass-env {name}: it holds a secret that Tollgate guards, and that never goes to an agent"
            );
        }
        if secrets.must_withhold(&name, &value) {
            let is_news = !own.contains_key(&name) && !value.is_empty() && !OPERATOR.contains(&&*name);
            withheld.extend(is_news.then_some(name));
        } else {
            variables.insert(os_name.clone(), os_value.clone());
        }
    }
    let swapped = own.keys().filter(|name| !variables::is_plumbing(name)).cloned().collect();
    variables.extend(own.iter().map(|(name, value)| (name.into(), value.into())));
    aws_clients::adapt(&mut variables, &own, &[outer], &secrets.passed);
    Ok(Prepared { variables, own, secrets, swapped, withheld })
}

pub fn looks_secret(name: &str, value: &str) -> bool {
    let is_switch =
        matches!(value.to_ascii_lowercase().as_str(), "" | "0" | "1" | "true" | "false" | "yes" | "no");
    // git numbers its settings, and fails if one of the names is missing.
    let is_setting =
        is_switch || name.starts_with("GIT_CONFIG_KEY_") || SETTINGS.iter().any(|end| name.ends_with(end));
    (is_secret_name(name) && !is_setting) || is_secret_value(value)
}
