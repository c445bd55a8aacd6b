//! Reading and checking the config. Nothing here looks in the working directory unless the user named a file there.

pub mod access;
pub mod agent;
pub mod approvals;
pub mod audit;
pub mod aws_clients;
pub mod budget;
pub mod credential;
pub mod dotenv;
pub mod environment;
pub mod file;
pub mod launch;
pub mod listener;
pub mod meter;
pub mod preset;
pub mod price;
pub mod profile;
pub mod program;
pub mod rule;
mod rule_digest;
pub mod rule_index;
pub mod schema;
pub mod secret;
pub mod sidecar;
pub mod source;
pub mod store;
pub mod tool_server;
pub mod values;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{Context, Result};

use self::credential::SecretSource;
use self::environment::Environment;
use self::file::{File, ProfileFile};
use self::profile::Profile;
use self::source::Source;
use crate::base::text::did_you_mean;
use crate::matcher::pattern::HostPattern;

pub const DEFAULT_PROFILE: &str = "default";

/// Everything besides the file's text that shapes a config. It is kept, so that a reload gives the same shape.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// None for the built-in defaults.
    pub path: Option<PathBuf>,
    pub env: Environment,
    /// `run` has friendlier defaults than `serve`.
    pub for_run: bool,
    /// The coding agent that a local run starts, if its command names one.
    pub agent: Option<agent::Agent>,
    /// The profile that the next four add to.
    pub profile: Option<String>,
    pub presets: Vec<String>,
    pub allow: Vec<HostPattern>,
    pub allow_internal: Vec<HostPattern>,
    pub allow_tcp: Vec<HostPattern>,
}

impl Options {
    /// Uses the named file, else the one in the user's config directory if there is one.
    pub fn new(named: Option<PathBuf>) -> Self {
        let env = Environment::of_process();
        Self { path: named.or(Self::usual_file().filter(|path| path.exists())), env, ..Self::default() }
    }

    /// Where the config is, unless another is named. It need not exist.
    pub fn usual_file() -> Option<PathBuf> {
        let [directory, _] = Self::usual_directories();
        Some(directory?.join("config.toml"))
    }

    pub fn profile(&self) -> &str {
        self.profile.as_deref().unwrap_or(DEFAULT_PROFILE)
    }

    /// Where the config and the state are, unless others are named.
    pub fn usual_directories() -> [Option<PathBuf>; 2] {
        let env = Environment::of_process();
        [("XDG_CONFIG_HOME", ".config"), ("XDG_STATE_HOME", ".local/state")]
            .map(|(variable, in_home)| user_directory(&env, variable, in_home))
    }

    pub fn state_directory() -> Result<PathBuf> {
        // Not `self.env`: a .env file must not be able to move it.
        let env = Environment::of_process();
        let named = env.get("TOLLGATE_STATE_DIR").map(PathBuf::from);
        let directory = named.or_else(|| Self::usual_directories()[1].take());
        Ok(std::path::absolute(directory.context("there is no home directory; set TOLLGATE_STATE_DIR")?)?)
    }

    pub fn fetched_prices() -> Result<PathBuf> {
        Ok(Self::state_directory()?.join("prices.json"))
    }

    pub fn read(&self) -> Result<Source> {
        self.path.as_deref().map_or_else(|| Ok(Source::default()), Source::read)
    }

    pub fn load(&self) -> Result<Config> {
        Config::parse(&self.read()?, self)
    }
}

/// A relative value is ignored: it would point into the working directory, which is not trusted.
fn user_directory(env: &Environment, variable: &str, in_home: &str) -> Option<PathBuf> {
    let named = env.get(variable).map(PathBuf::from);
    let base = named
        .into_iter()
        .chain(std::env::home_dir().map(|home| home.join(in_home)))
        .find(|p| p.is_absolute());
    Some(base?.join("tollgate"))
}

#[derive(Debug)]
pub struct Config {
    pub proxy: file::Proxy,
    pub admin: file::Admin,
    pub store: store::Store,
    pub audit: audit::Audit,
    pub upstream: file::Upstream,
    pub approvals: approvals::Approvals,
    pub access: access::Access,
    pub spend: file::Spend,
    pub isolation: launch::Isolation,
    pub sidecar: sidecar::Sidecar,
    pub prices: Vec<price::PriceOverride>,
    pub meters: Vec<meter::Meter>,
    pub budgets: Vec<budget::Budget>,
    pub profiles: BTreeMap<String, Arc<Profile>>,
}

impl Config {
    pub fn parse(source: &Source, options: &Options) -> Result<Self> {
        let mut file: File = source.parse()?;
        let key_file = file
            .store
            .secrets_mut()
            .chain(&mut file.admin.token)
            .chain(file.approvals.secrets_mut())
            .chain(file.audit.secrets_mut())
            .chain(file.access.secret_mut())
            .filter_map(|key| match key {
                SecretSource::File(path) => Some(path),
                _ => None,
            });
        let paths = file.upstream.ca_files.0.iter_mut().chain(&mut file.spend.price_file).chain(key_file);
        paths.for_each(|path| source.resolve(path));

        file.isolation.paths_mut().for_each(|path| source.resolve(path));
        let listeners = file.proxy.tls.iter_mut().chain(&mut file.admin.tls);
        listeners.flat_map(listener::Tls::paths_mut).for_each(|path| source.resolve(path));

        let File { limits, policy, rule, credential, tool_server, reply_tool, program, test, .. } = file;
        let top = ProfileFile { limits, policy, rule, credential, tool_server, reply_tool, program, test };
        let top = Profile::assemble(DEFAULT_PROFILE, top, None, source, options)?;
        let top = Arc::new(top);
        let mut profiles = BTreeMap::from([(DEFAULT_PROFILE.to_owned(), top.clone())]);
        for (name, section) in file.profile {
            let profile = Profile::assemble(&name, section, Some(&top), source, options)?;
            if profiles.insert(name, Arc::new(profile)).is_some() {
                let start = source.text.find("profile.default").unwrap_or(0);
                return Err(
                    source.error(start..start, "the top level is the default profile; use another name")
                );
            }
        }
        for rule in profiles.values().flat_map(|profile| &profile.rules) {
            meter::check_unread(rule, &file.meter).map_err(anyhow::Error::msg)?;
        }
        for budget in &file.budget {
            let checked = budget.get_ref().validate(&Vec::from_iter(profiles.keys()));
            checked.map_err(|problem| source.error(budget.span(), problem))?;
        }
        let launched = file.access.launcher.iter().flat_map(|launcher| launcher.profiles.iter());
        for name in launched {
            if !profiles.contains_key(name) {
                let start = source.text.find(&format!("{name:?}")).unwrap_or(0);
                let suggestion = did_you_mean(name, profiles.keys().map(String::as_str));
                return Err(source.error(start..start, &format!("there is no profile {name:?}.{suggestion}")));
            }
        }
        Ok(Self {
            proxy: file.proxy,
            admin: file.admin,
            store: file.store,
            audit: file.audit,
            upstream: file.upstream,
            approvals: file.approvals,
            access: file.access,
            spend: file.spend,
            isolation: file.isolation,
            sidecar: file.sidecar,
            prices: file.price,
            meters: file.meter,
            budgets: file.budget.into_iter().map(toml::Spanned::into_inner).collect(),
            profiles,
        })
    }

    /// The price data to use in place of the bundled data: the file that the config names, else the one that
    /// `tollgate prices update` fetched after `bundled_on`.
    pub fn price_file(&self, bundled_on: Option<SystemTime>) -> Option<PathBuf> {
        let is_newer = |path: &PathBuf| path.metadata().and_then(|file| file.modified()).ok() > bundled_on;
        self.spend.price_file.clone().or_else(|| Options::fetched_prices().ok().filter(is_newer))
    }

    /// They are read before the rest, since the keys in them choose the presets.
    pub fn env_files(source: &Source) -> Result<Vec<PathBuf>> {
        let mut paths = source.parse::<File>()?.run.env_files.0;
        paths.iter_mut().for_each(|path| source.resolve(path));
        Ok(paths)
    }

    pub fn profile(&self, name: &str) -> Result<&Arc<Profile>> {
        self.profiles.get(name).with_context(|| {
            format!(
                "the config has no profile {name:?}.{}",
                did_you_mean(name, self.profiles.keys().map(String::as_str))
            )
        })
    }

    /// The credentials of every profile.
    pub fn credentials(&self) -> impl Iterator<Item = &Arc<credential::Credential>> {
        self.profiles.values().flat_map(|profile| &profile.credentials)
    }

    /// Every secret that the config names.
    pub fn secrets(&self) -> impl Iterator<Item = &SecretSource> {
        let keys = self.credentials().map(|credential| &credential.secret);
        keys.chain(self.store.secrets())
            .chain(&self.admin.token)
            .chain(self.approvals.secrets())
            .chain(self.audit.secrets())
            .chain(self.access.secret())
    }

    #[cfg(test)]
    pub fn from_text(text: &str) -> Result<Self> {
        Self::parse(
            &Source { name: "test.toml".into(), text: text.into(), ..Source::default() },
            &Options::default(),
        )
    }
}
