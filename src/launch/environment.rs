//! The agent's environment: stand-ins in place of keys, and no other secret.

use std::collections::BTreeMap;
use std::ffi::OsString;

use anyhow::{Result, bail};

use crate::config::Config;
use crate::config::credential::SecretSource;
use crate::config::environment::Environment;
use crate::credential::keyring::Keyring;
use crate::credential::stand_in::{is_secret_name, is_secret_value};
use crate::run::variables::Variables;

/// These would let an agent act as its own operator.
pub const OPERATOR: [&str; 2] = ["TOLLGATE_TOKEN", "TOLLGATE_URL"];

pub struct Prepared {
    pub variables: BTreeMap<OsString, OsString>,
    /// The names of those that hold a stand-in.
    pub swapped: Vec<String>,
    pub withheld: Vec<String>,
}

/// `own` holds the variables that Tollgate sets, and `pass` the names given with `--pass-env`.
pub fn prepare(
    outer: &Environment,
    own: Variables,
    config: &Config,
    keyring: &Keyring,
    pass: &[String],
) -> Result<Prepared> {
    let sources = config
        .credentials()
        .map(|credential| &credential.secret)
        .chain(&config.store.key)
        .chain(config.approvals.secrets());
    let guarded: Vec<&str> =
        sources.flat_map(SecretSource::variables).map(String::as_str).chain(OPERATOR).collect();
    let scrubber = keyring.scrubber();
    let (mut variables, mut withheld) = (BTreeMap::new(), Vec::new());
    for (os_name, os_value) in outer.iter() {
        let (name, value) = (os_name.to_string_lossy().into_owned(), os_value.to_string_lossy());
        let is_guarded = guarded.contains(&name.as_str()) || scrubber.scrub_text(&value) != value;
        if is_guarded && pass.contains(&name) {
            bail!(
                "--pass-env {name}: it holds a secret that Tollgate guards, and that never goes to an agent"
            );
        }
        if is_guarded || (looks_secret(&name, &value) && !pass.contains(&name)) {
            withheld.extend((!own.contains_key(&name) && !value.is_empty()).then_some(name));
        } else {
            variables.insert(os_name.clone(), os_value.clone());
        }
    }
    let has_stand_in = |name: &&String| config.credentials().any(|credential| credential.env.contains(name));
    let swapped = own.keys().filter(has_stand_in).cloned().collect();
    variables.extend(own.into_iter().map(|(name, value)| (name.into(), value.into())));
    Ok(Prepared { variables, swapped, withheld })
}

pub fn looks_secret(name: &str, value: &str) -> bool {
    let is_switch =
        matches!(value.to_ascii_lowercase().as_str(), "" | "0" | "1" | "true" | "false" | "yes" | "no");
    // git numbers its settings, and fails if one of the names is missing.
    let is_setting = is_switch || name.starts_with("GIT_CONFIG_KEY_");
    (is_secret_name(name) && !is_setting) || is_secret_value(value)
}
