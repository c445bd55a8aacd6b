//! Where a secret comes from.

mod aws;
mod command;
mod git;
mod github_app;
mod login;
mod oauth;
mod vault;

use std::path::{Path, PathBuf};

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, de};

pub use self::aws::{AWS_VARIABLES, Aws, AwsKeys, AwsRole};
pub use self::command::{Command, find_program, trusted_search_path};
pub use self::git::GitLogin;
pub use self::github_app::GithubApp;
pub use self::login::{Cli, Login};
pub use self::oauth::{Client, ClientAuth, Grant, Oauth};
pub use self::vault::{Vault, VaultTls};
use super::environment::Environment;
use super::file::Url;
use super::schema::written_as;
use super::source::Source;
use super::values::List;
use crate::base::target::Target;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case", expecting = "a source such as { env = \"NAME\" } or { file = \"path\" }")]
pub enum SecretSource {
    /// The first of these variables that is set.
    Env(List<String>),
    File(PathBuf),
    Command(Command),
    Vault(Box<Vault>),
    Oauth(Box<Oauth>),
    GithubApp(Box<GithubApp>),
    Aws(Box<Aws>),
    Login(Login),
    Git(Box<GitLogin>),
}

impl SecretSource {
    /// The variables that it reads, which the agent must not get.
    pub fn variables(&self) -> Vec<&String> {
        match self {
            Self::Env(names) => names.iter().collect(),
            Self::Git(login) => login.env.iter().collect(),
            Self::Login(login) => login.variable.iter().collect(),
            _ => self.inputs().into_iter().flat_map(Self::variables).collect(),
        }
    }

    /// The files that hold its secrets, which the agent must not see.
    pub fn files(&self) -> Vec<&Path> {
        match self {
            Self::File(path) => vec![path],
            Self::Login(login) => vec![&login.file],
            Self::Vault(vault) => vault.token.files().into_iter().chain(vault.tls.key()).collect(),
            _ => self.inputs().into_iter().flat_map(Self::files).collect(),
        }
    }

    /// The files that it runs or trusts, which the agent must not change.
    pub fn programs(&self) -> Vec<&Path> {
        match self {
            Self::Command(command) => command.programs(),
            Self::Git(login) => [login.gh.programs(), login.git.programs()].concat(),
            Self::Vault(vault) => [vault.token.programs(), vault.tls.certificates()].concat(),
            _ => self.inputs().into_iter().flat_map(Self::programs).collect(),
        }
    }

    /// The directories in which a program of the same name would be taken for its own.
    pub fn searched(&self) -> Vec<&Path> {
        match self {
            Self::Command(command) => command.searched(),
            Self::Git(login) => [login.gh.searched(), login.git.searched()].concat(),
            _ => self.inputs().into_iter().flat_map(Self::searched).collect(),
        }
    }

    /// The secrets that it needs in order to fetch its own.
    pub fn inputs(&self) -> Vec<&Self> {
        match self {
            Self::Env(_) | Self::File(_) | Self::Command(_) | Self::Login(_) | Self::Git(_) => Vec::new(),
            Self::Vault(vault) => vec![&vault.token],
            Self::Oauth(oauth) => oauth.inputs(),
            Self::GithubApp(app) => vec![&app.private_key],
            Self::Aws(aws) => aws.inputs(),
        }
    }

    /// Makes a `git` source read its variables, if one is set or if it may not use the user's login.
    pub(super) fn prefer_variables(&mut self, env: &Environment, may_use_login: bool) {
        if let Self::Git(login) = self
            && (!may_use_login || env.first_of(&login.env).is_ok())
        {
            *self = Self::Env(login.env.clone());
        }
    }

    /// Makes its paths absolute.
    pub(super) fn resolve(&mut self, config: &Source) {
        match self {
            Self::Env(_) | Self::Login(_) => {}
            Self::File(path) => config.resolve(path),
            Self::Command(command) => command.resolve(config),
            Self::Git(login) => [&mut login.gh, &mut login.git].into_iter().for_each(|it| it.resolve(config)),
            Self::Vault(vault) => vault.token.resolve(config),
            Self::Oauth(oauth) => oauth.resolve(config),
            Self::GithubApp(app) => app.private_key.resolve(config),
            Self::Aws(aws) => aws.resolve(config),
        }
    }
}

written_as!(Command => List<String>, github_app::Repositories => List<String>, Login => Cli, GitLogin => git::Written, Endpoint => String);

/// A URL to which secrets are sent.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Endpoint {
    pub target: Target,
    pub path: String,
}

impl Endpoint {
    /// The path of something below it.
    pub fn join(&self, rest: &str) -> String {
        format!("{}/{rest}", self.path.trim_end_matches('/'))
    }
}

impl std::str::FromStr for Endpoint {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let Url { target, path, login } = text.parse()?;
        let is_local = target.host.ip().map_or(target.host.as_str() == "localhost", |ip| ip.is_loopback());
        if login.is_some() {
            Err("this URL takes no user or password".into())
        } else if !target.tls && !is_local {
            Err("secrets are sent to this URL, so it must start with https:// unless it is on loopback"
                .into())
        } else {
            Ok(Self { target, path })
        }
    }
}

impl<'de> Deserialize<'de> for Endpoint {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.trim().parse().map_err(de::Error::custom)
    }
}
