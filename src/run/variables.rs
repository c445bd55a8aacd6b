//! The environment variables that point a client at Tollgate.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::Run;
use crate::base::target::Target;
use crate::config::profile::Profile;

pub type Variables = BTreeMap<String, String>;

/// Clients disagree on letter case, so each is set in both.
pub const PROXY: [&str; 6] =
    ["HTTPS_PROXY", "HTTP_PROXY", "ALL_PROXY", "GRPC_PROXY", "NPM_CONFIG_PROXY", "NPM_CONFIG_HTTPS_PROXY"];
/// Set to nothing rather than unset: a `.env` file fills in only what is unset.
const NO_PROXY: [&str; 3] = ["NO_PROXY", "NO_GRPC_PROXY", "NPM_CONFIG_NOPROXY"];
/// These replace a client's roots, so they get the system's as well.
#[rustfmt::skip]
const BUNDLE: [&str; 14] = [
    "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "PIP_CERT", "DENO_CERT",
    "CARGO_HTTP_CAINFO", "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH", "AWS_CA_BUNDLE", "CODEX_CA_CERTIFICATE",
    "HTTPLIB2_CA_CERTS", "CLOUDSDK_CORE_CUSTOM_CA_CERTS_FILE", "NIX_SSL_CERT_FILE", "GIT_PROXY_SSL_CAINFO",
];

/// The run's own part: its way in, and its stand-ins.
pub fn of_run(run: &Run, profile: &Profile, proxy: &Target) -> Variables {
    let url = format!("{}://{}:{}@{}:{}", proxy.scheme(), run.id, run.keys.token, proxy.host, proxy.port);
    let mut variables = of_proxy(&url);
    variables.insert("TOLLGATE_RUN".into(), run.id.clone());
    for credential in &profile.credentials {
        if let Some(stand_in) = run.keys.stand_ins.get(&credential.name) {
            variables.extend(credential.env.iter().map(|name| (name.clone(), stand_in.clone())));
        }
    }
    variables
}

pub fn of_proxy(url: &str) -> Variables {
    let mut variables = Variables::from([("NODE_USE_ENV_PROXY".into(), "1".into())]);
    for (name, value) in PROXY.map(|name| (name, url)).into_iter().chain(NO_PROXY.map(|name| (name, ""))) {
        variables.extend([name.to_owned(), name.to_lowercase()].map(|name| (name, value.to_owned())));
    }
    variables
}

/// Whether it is one of those that point a client at Tollgate, rather than a credential's.
pub fn is_plumbing(name: &str) -> bool {
    let mut names = PROXY.into_iter().chain(NO_PROXY).chain(TrustFiles::names());
    ["NODE_USE_ENV_PROXY", "TOLLGATE_RUN"].contains(&name)
        || names.any(|known| known.eq_ignore_ascii_case(name))
}

/// Where a client finds the CA.
pub struct TrustFiles {
    pub ca: PathBuf,
    pub bundle: PathBuf,
    /// wget has no variable for its roots.
    pub wgetrc: PathBuf,
}

impl TrustFiles {
    pub fn within(directory: &Path) -> Self {
        Self {
            ca: directory.join("ca.pem"),
            bundle: directory.join("ca-bundle.pem"),
            wgetrc: directory.join("wgetrc"),
        }
    }

    pub fn names() -> impl Iterator<Item = &'static str> {
        ["NODE_EXTRA_CA_CERTS", "WGETRC"].into_iter().chain(BUNDLE)
    }

    pub fn variables(&self) -> Variables {
        let all =
            Self::names().zip([&self.ca, &self.wgetrc].into_iter().chain(std::iter::repeat(&self.bundle)));
        all.map(|(name, path)| (name.to_owned(), path.display().to_string())).collect()
    }
}
