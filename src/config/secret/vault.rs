//! `secret = { vault = {..} }`.

use schemars::JsonSchema;
use serde::Deserialize;

use super::{Endpoint, SecretSource};
use crate::config::environment::Environment;
use crate::config::values::List;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Vault {
    #[serde(default = "usual_url")]
    pub url: Option<Endpoint>,
    /// As `vault kv get` takes it, with the mount.
    pub path: String,
    pub field: String,
    #[serde(default = "usual_token")]
    pub token: SecretSource,
    pub namespace: Option<String>,
}

/// Only the process's own variables count: a `.env` file must not say where the token is sent.
fn usual_url() -> Option<Endpoint> {
    let env = Environment::of_process();
    env.get("VAULT_ADDR").or(env.get("BAO_ADDR"))?.parse().ok()
}

/// Where Vault's own client looks.
fn usual_token() -> SecretSource {
    let names = List(vec!["VAULT_TOKEN".to_owned(), "BAO_TOKEN".to_owned()]);
    let file = std::env::home_dir().map(|home| home.join(".vault-token")).filter(|file| file.exists());
    match file {
        Some(file) if Environment::of_process().first_of(&names).is_err() => SecretSource::File(file),
        _ => SecretSource::Env(names),
    }
}
