//! The config as the proxy uses it. A reload replaces the whole of it at once.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Context;

use crate::base::refusal::{Reason, Refusal};
use crate::base::target::Target;
use crate::config::Config;
use crate::config::profile::Profile;
use crate::matcher::scope::host_matches;
use crate::provider::{Prices, Service, bundled, known_service};
use crate::run::Run;
use crate::upstream::Upstream;

pub struct Settings {
    pub config: Config,
    pub upstream: Arc<Upstream>,
    pub prices: Prices,
}

/// The config that one call is judged under.
pub struct Snapshot {
    pub settings: Arc<Settings>,
    /// The run's profile, then its ancestors'.
    pub profiles: Vec<Arc<Profile>>,
}

impl Snapshot {
    pub fn of(settings: Arc<Settings>, run: &Run) -> Result<Self, Refusal> {
        Ok(Self { profiles: settings.profiles_of(run)?, settings })
    }
}

impl Settings {
    /// `listeners` are the addresses that this process is bound to.
    pub fn new(config: Config, listeners: &[SocketAddr]) -> anyhow::Result<Self> {
        let read = |path: PathBuf| {
            let source = if config.spend.price_file.is_some() {
                "`spend.price_file`"
            } else {
                "from `tollgate prices update`"
            };
            std::fs::read(&path).with_context(|| format!("cannot read {} ({source})", path.display()))
        };
        let newer = config.price_file(bundled::made_on()).map(read).transpose()?;
        let prices = Prices::new(config.prices.clone(), newer.as_deref()).map_err(anyhow::Error::msg)?;
        let own = [listeners, &[config.proxy.listen.0, config.admin.listen.0]].concat();
        Ok(Self { upstream: Upstream::new(&config.upstream, own)?.into(), prices, config })
    }

    /// The run's profile, then its ancestors'.
    pub fn profiles_of(&self, run: &Run) -> Result<Vec<Arc<Profile>>, Refusal> {
        let gone = |name| {
            Reason::PolicyDenied
                .because(format!("The run's profile {name:?} is not in the config, so nothing is allowed."))
        };
        run.profiles
            .iter()
            .map(|name| self.config.profiles.get(name).cloned().ok_or_else(|| gone(name)))
            .collect()
    }

    /// The model API at this destination, if it is metered.
    pub fn service(&self, target: &Target) -> Option<Service> {
        service_at(&self.config, target)
    }

    /// Whether this destination gets a real key under any profile, and so could send one back.
    pub fn gets_keys(&self, target: &Target) -> bool {
        self.config.credentials().any(|credential| credential.is_for_host(target))
    }
}

pub fn service_at(config: &Config, target: &Target) -> Option<Service> {
    match config.meters.iter().find(|meter| host_matches(&meter.host, target)) {
        Some(meter) => {
            let provider = meter.provider.clone().or_else(|| known_service(target.host.as_str())?.provider);
            Some(Service { api: meter.api, provider, models: meter.models.clone() })
        }
        None => known_service(target.host.as_str()),
    }
}
