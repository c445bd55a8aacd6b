//! The settings with which the agent's git uses the run's stand-ins, over HTTPS.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Run;
use crate::base::target::{Target, split_port};
use crate::config::credential::{Credential, SecretSource};
use crate::config::meter::known_host;
use crate::config::profile::Profile;

/// Holds settings as `git -c` passes them on. `GIT_CONFIG_COUNT` would stop git in an agent that drops every variable
/// with `KEY` in its name.
pub const SETTINGS_VARIABLE: &str = "GIT_CONFIG_PARAMETERS";

/// A host at which git may log in with a stand-in.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct GitHost {
    /// With its port, unless that is 443.
    pub host: String,
    /// The variable that holds the stand-in.
    pub variable: String,
    /// Its other names in the SSH config of the user who starts the agent.
    #[serde(skip)]
    pub aliases: Vec<String>,
}

pub fn hosts(run: &Run, profile: &Profile) -> Vec<GitHost> {
    let suits_git = |credential: &Credential| {
        run.keys.stand_ins.contains_key(&credential.name)
            && !matches!(credential.secret, SecretSource::Aws(_) | SecretSource::Login(_))
            && credential.headers().iter().any(|header| header.0 == http::header::AUTHORIZATION)
            && !credential.host.iter().any(|host| known_host(&host.to_string()).is_some())
    };
    let mut hosts: Vec<GitHost> = Vec::new();
    for credential in profile.credentials.iter().filter(|credential| suits_git(credential)) {
        let Some(variable) = credential.env.first() else { continue };
        let patterns = credential.git_hosts.as_ref().unwrap_or(&credential.host.0);
        let targets = patterns.iter().filter_map(|host| Target::parse(&host.to_string(), true).ok());
        for host in targets.map(|target| target.authority()).filter(|host| !host.contains('*')) {
            if !hosts.iter().any(|known| known.host == host) {
                hosts.push(GitHost { host, variable: variable.clone(), aliases: Vec::new() });
            }
        }
    }
    hosts
}

impl GitHost {
    pub fn url(&self) -> String {
        format!("https://{}/", self.host)
    }

    /// How its remotes start if they do not use HTTPS. Of two that match, the longer comes first.
    pub fn other_urls(&self) -> Vec<String> {
        let name = split_port(&self.host).0;
        let starts = [
            "git@H:/",
            "git@H:",
            "ssh://git@H/",
            "ssh://git@H:22/",
            "ssh://H/",
            "git+ssh://git@H/",
            "git://H/",
        ];
        let over_443 = (name == "github.com").then(|| "ssh://git@ssh.github.com:443/".to_owned());
        // An alias often has its user in the SSH config too.
        let with_alias = |alias: &String| {
            ["git@H:/", "git@H:", "ssh://git@H/", "ssh://H/", "H:/", "H:"]
                .map(|start| start.replace('H', alias))
        };
        let of_aliases = self.aliases.iter().flat_map(with_alias);
        starts.iter().map(|start| start.replace('H', name)).chain(over_443).chain(of_aliases).collect()
    }

    /// None if a name or the stand-in is not plain, since a shell reads the helper.
    pub fn settings(&self, stand_in: &str) -> Option<Vec<(String, String)>> {
        let Self { host, variable, .. } = self;
        let is_plain =
            |text: &str, others: &str| text.chars().all(|c| c.is_ascii_alphanumeric() || others.contains(c));
        Target::parse(host, true).ok()?;
        (is_plain(variable, "_") && is_plain(stand_in, "_-.:")).then_some(())?;
        // The variable comes first, since a child run has a stand-in of its own.
        let helper = format!(
            "!f() {{ test \"$1\" != get || printf 'username=x-access-token\\npassword=%s\\n' \"${{{variable}:-{stand_in}}}\"; }}; f"
        );
        // An empty helper drops the user's, which would hand out the real token or save the stand-in.
        let helpers =
            [String::new(), helper].map(|value| (format!("credential.https://{host}.helper"), value));
        let rewrites =
            self.other_urls().into_iter().map(|start| (format!("url.{}.insteadOf", self.url()), start));
        Some(helpers.into_iter().chain(rewrites).collect())
    }
}

/// The value of [`SETTINGS_VARIABLE`].
pub fn quote(settings: &[(String, String)]) -> String {
    let quoted =
        settings.iter().map(|(key, value)| format!("'{}'", format!("{key}={value}").replace('\'', r"'\''")));
    quoted.collect::<Vec<_>>().join(" ")
}
