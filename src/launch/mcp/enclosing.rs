//! Finding the run that this process is in. MCP clients start a server with few variables, so they may be only
//! in the environment of an ancestor.

use anyhow::{Result, bail};

use crate::base::target::Target;
use crate::config::environment::Environment;
use crate::run::variables::{PROXY, Variables};
use crate::tls::TrustFiles;

const MAX_ANCESTORS: usize = 256;

pub struct Enclosing {
    pub proxy: Target,
    /// `run:token`.
    pub login: String,
    url: String,
    /// The environment that names the run.
    pub variables: Environment,
}

impl Enclosing {
    /// The nearest one. None if there is no sign of a run.
    pub fn find(own: &Environment) -> Result<Option<Self>> {
        let mut named = None;
        for variables in [own.clone()].into_iter().chain(ancestors().take(MAX_ANCESTORS)) {
            named = named.or(variables.get("TOLLGATE_RUN").map(str::to_owned));
            if let Some(run) = Self::named_by(variables) {
                return Ok(Some(run));
            }
        }
        if let Some(run) = named {
            bail!(
                "TOLLGATE_RUN names {run}, but HTTPS_PROXY is missing or is not that run's; pass both to this command"
            );
        }
        Ok(None)
    }

    fn named_by(variables: Environment) -> Option<Self> {
        let user = format!("{}:", variables.get("TOLLGATE_RUN")?);
        let (proxy, login, url) = PROXY.iter().find_map(|name| {
            let text = variables.get(name)?;
            let url: http::Uri = text.parse().ok()?;
            let (login, _) = url.authority()?.as_str().rsplit_once('@')?;
            let proxy = Target::from_url(&url).ok().filter(|_| login.starts_with(&user))?;
            Some((proxy, login.to_owned(), text.to_owned()))
        })?;
        Some(Self { proxy, login, url, variables })
    }

    /// The gate knows neither where the CA's files are on this side, nor by which address it was reached.
    pub fn as_seen_here(&self, mut set: Variables) -> Variables {
        let is_proxy = |name: &str| PROXY.iter().any(|proxy| proxy.eq_ignore_ascii_case(name));
        set.iter_mut().filter(|(name, _)| is_proxy(name)).for_each(|(_, url)| url.clone_from(&self.url));
        let files =
            TrustFiles::names().filter_map(|name| Some((name.into(), self.variables.get(name)?.into())));
        set.extend(files);
        set
    }
}

/// The environments that they were started with, nearest first. One that may not be read is passed over.
#[cfg(target_os = "linux")]
fn ancestors() -> impl Iterator<Item = Environment> {
    use crate::launch::tree::parent_of;

    std::iter::successors(parent_of("self"), |pid| parent_of(&pid.to_string()))
        .filter_map(|pid| std::fs::read(format!("/proc/{pid}/environ")).ok())
        .map(|block| Environment::from_block(&block))
}

#[cfg(not(target_os = "linux"))]
fn ancestors() -> impl Iterator<Item = Environment> {
    std::iter::empty()
}
