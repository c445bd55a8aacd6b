//! `secret = { vault = {..} }`.

use std::path::{Path, PathBuf};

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
    #[serde(default = "usual_namespace")]
    pub namespace: Option<String>,
    #[serde(skip, default = "VaultTls::from_variables")]
    pub tls: VaultTls,
}

/// What the variables of Vault's own client say about TLS.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct VaultTls {
    /// A file or a directory.
    pub ca_path: Option<PathBuf>,
    pub ca_pem: Option<String>,
    /// The certificate and the key.
    pub client: Option<[PathBuf; 2]>,
    pub server_name: Option<String>,
    /// The server that the variables are about.
    pub url: Option<Endpoint>,
}

impl VaultTls {
    fn from_variables() -> Self {
        // A relative path would let a cloned repository choose whom the token is sent to.
        let path = |name| variable(name).map(PathBuf::from).filter(|path| path.is_absolute());
        Self {
            ca_path: path("CACERT").or_else(|| path("CAPATH")),
            ca_pem: variable("CACERT_BYTES"),
            client: path("CLIENT_CERT").zip(path("CLIENT_KEY")).map(Into::into),
            server_name: variable("TLS_SERVER_NAME"),
            url: usual_url(),
        }
    }

    pub(super) fn certificates(&self) -> Vec<&Path> {
        let client = self.client.iter().map(|[certificate, _]| certificate);
        self.ca_path.iter().chain(client).map(PathBuf::as_path).collect()
    }

    pub(super) fn key(&self) -> Option<&Path> {
        self.client.as_ref().map(|[_, key]| key.as_path())
    }
}

/// Only the process's own variables count: a `.env` file must not say where the token is sent.
fn variable(name: &str) -> Option<String> {
    let env = Environment::of_process();
    ["VAULT", "BAO"].into_iter().find_map(|prefix| env.get(&format!("{prefix}_{name}")).map(str::to_owned))
}

fn usual_url() -> Option<Endpoint> {
    variable("ADDR").or_else(|| variable("AGENT_ADDR"))?.parse().ok()
}

fn usual_namespace() -> Option<String> {
    variable("NAMESPACE")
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
