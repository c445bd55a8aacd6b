//! The environment variables that point a client at Tollgate.

use std::collections::BTreeMap;

use super::Run;
use crate::base::target::Target;
use crate::config::profile::Profile;
use crate::tls::TrustFiles;

pub type Variables = BTreeMap<String, String>;

/// Clients disagree on letter case, so each is set in both.
pub const PROXY: [&str; 8] = [
    "HTTPS_PROXY",
    "HTTP_PROXY",
    "ALL_PROXY",
    "GRPC_PROXY",
    "NPM_CONFIG_PROXY",
    "NPM_CONFIG_HTTPS_PROXY",
    "YARN_HTTP_PROXY",
    "YARN_HTTPS_PROXY",
];
/// Set to nothing rather than unset: a `.env` file fills in only what is unset.
const NO_PROXY: [&str; 3] = ["NO_PROXY", "NO_GRPC_PROXY", "NPM_CONFIG_NOPROXY"];

/// The variables specific to a run: the proxy URL with its token, and its stand-ins.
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

/// Whether the variable points a client at Tollgate's proxy or CA, rather than holding a credential.
pub fn is_plumbing(name: &str) -> bool {
    let mut names = PROXY.into_iter().chain(NO_PROXY).chain(TrustFiles::names());
    ["NODE_USE_ENV_PROXY", "TOLLGATE_RUN"].contains(&name)
        || names.any(|known| known.eq_ignore_ascii_case(name))
}
