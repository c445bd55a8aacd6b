//! The names that `~/.ssh/config` gives to git hosts, as in `git@github-work:acme/site.git`. The file is read here,
//! since `ssh -G` would run its `Match exec` commands.

use crate::base::target::split_port;
use crate::config::source::read_text;
use crate::run::git::GitHost;

/// For each host.
const MAX_ALIASES: usize = 32;
/// A rewrite of `git:` would also catch `git://` at every host.
const SCHEMES: [&str; 5] = ["git", "ssh", "http", "https", "file"];

pub fn add_to(hosts: &mut [GitHost]) {
    let path = std::env::home_dir().map(|home| home.join(".ssh/config"));
    let path = path.filter(|path| !hosts.is_empty() && path.is_file());
    let Some(text) = path.and_then(|path| read_text(&path).ok()) else { return };
    for (alias, real) in host_names(&text) {
        let real = if real == "ssh.github.com" { "github.com" } else { real.as_str() };
        if let Some(host) = hosts.iter_mut().find(|it| split_port(&it.host).0 == real)
            && alias != real
            && !SCHEMES.contains(&alias)
            && host.aliases.len() < MAX_ALIASES
        {
            host.aliases.push(alias.to_owned());
        }
    }
}

/// Each name that a `Host` line spells out, with its first `HostName`, which is the one that ssh uses.
fn host_names(config: &str) -> impl Iterator<Item = (&str, String)> {
    let is_plain = |name: &&str| name.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
    let (mut found, mut section) = (std::collections::BTreeMap::new(), Vec::new());
    for line in config.lines() {
        let words = line.split(|c: char| c.is_whitespace() || c == '=' || c == '"');
        let mut words = words.filter(|word| !word.is_empty()).take_while(|word| !word.starts_with('#'));
        match words.next().unwrap_or_default().to_ascii_lowercase().as_str() {
            "host" => section = words.filter(is_plain).collect(),
            "match" => section.clear(),
            "hostname" => {
                let real = words.next().unwrap_or_default().to_ascii_lowercase();
                for alias in section.drain(..) {
                    found.entry(alias).or_insert_with(|| real.clone());
                }
            }
            _ => {}
        }
    }
    found.into_iter()
}
