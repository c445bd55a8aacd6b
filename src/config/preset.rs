//! The presets built into the binary.

use std::path::Path;

use anyhow::{Context, Result, anyhow};

use super::environment::Environment;
use super::file::ProfileFile;
use super::meter::known_host;
use super::source::Source;
use crate::base::target::Target;
use crate::base::text::did_you_mean;

/// Each preset's name and text.
pub const PRESETS: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/presets.rs"));

pub fn load(name: &str, env: &Environment) -> Result<ProfileFile> {
    Source { name: format!("preset {name}"), text: text(name, env)?, ..Source::default() }.parse()
}

/// As it would stand in a config file.
pub fn text(name: &str, env: &Environment) -> Result<String> {
    let names = || PRESETS.iter().map(|(name, _)| *name);
    let (_, text) = PRESETS.iter().find(|(known, _)| *known == name).ok_or_else(|| {
        let all = names().collect::<Vec<_>>().join(", ");
        anyhow!("there is no preset {name:?}.{} The presets are: {all}", did_you_mean(name, names()))
    })?;
    fill_hosts(text, env).with_context(|| format!("cannot use the preset {name}"))
}

/// The preset that a rule of this name is from.
pub fn of_rule(rule: &str) -> Option<&'static str> {
    let (preset, _) = rule.split_once('/')?;
    PRESETS.iter().map(|(name, _)| *name).find(|name| *name == preset)
}

/// Whether a rule of this name denies what a program sends by itself, and goes on without.
pub fn is_routine_denial(rule: &str) -> bool {
    const NAMES: [&str; 5] = ["telemetry", "analytics", "error-reports", "model-list", "connected-apps"];
    of_rule(rule).is_some() && rule.split_once('/').is_some_and(|(_, name)| NAMES.contains(&name))
}

/// The preset of the coding agent that is started by this command.
pub fn for_command(command: &Path) -> Option<&'static str> {
    let line = format!("\ncommand = \"{}\"\n", command.file_name()?.to_str()?);
    PRESETS.iter().find(|(_, text)| text.contains(&line)).map(|(name, _)| *name)
}

/// The model providers whose keys are in the environment.
pub fn for_keys_in(env: &Environment) -> Vec<String> {
    let has_key = |preset: ProfileFile| {
        // One that builds on another is for an agent, though it may hold a provider's key too.
        preset.policy.presets.is_none()
            && preset.credential.iter().map(toml::Spanned::get_ref).any(|credential| {
                let is_provider = credential.host.iter().any(|host| known_host(&host.to_string()).is_some());
                is_provider && credential.secret.variables().iter().any(|name| env.get(name).is_some())
            })
    };
    // Most presets are ruled out by a look at their text, which is quicker than parsing them all.
    let keys: Vec<String> = env.iter().map(|(name, _)| format!("\"{}\"", name.to_string_lossy())).collect();
    let candidates = PRESETS.iter().filter(|(_, text)| keys.iter().any(|key| text.contains(key)));
    candidates
        .filter(|(name, _)| load(name, env).is_ok_and(has_key))
        .map(|(name, _)| (*name).to_owned())
        .collect()
}

/// The preset that swaps the key in this variable. An agent's preset may do so too, but brings more than the key.
pub fn for_variable(variable: &str, env: &Environment) -> Option<&'static str> {
    let quoted = format!("\"{variable}\"");
    let candidates = PRESETS.iter().filter(|(_, text)| text.contains(&quoted));
    let swapping = candidates.filter_map(|(name, _)| {
        let preset = load(name, env).ok()?;
        let mut sources = preset.credential.iter().flat_map(|it| it.get_ref().secret.variables());
        sources.any(|source| source == variable).then_some((preset.policy.presets.is_some(), *name))
    });
    swapping.min().map(|(_, name)| name)
}

/// The variables from which a preset takes its hosts.
pub fn host_variables(name: &str) -> impl Iterator<Item = &'static str> {
    let text = PRESETS.iter().find(|(known, _)| *known == name).map_or("", |(_, text)| text);
    text.split("\"${").skip(1).filter_map(|part| Some(part.split_once("}\"")?.0))
}

/// Replaces `"${NAME}"` with the host of the URL in that variable, for services where each customer has a host.
fn fill_hosts(text: &str, env: &Environment) -> Result<String> {
    let mut parts = text.split("\"${");
    let mut filled = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let (name, rest) = part.split_once("}\"").context("a variable is not closed")?;
        let url = env.get(name).with_context(|| format!("set {name} to the URL of your endpoint"))?;
        let target =
            url.parse().map_err(|_| "it is not a URL".to_owned()).and_then(|url| Target::from_url(&url));
        filled += &format!("\"{}\"{rest}", target.map_err(|why| anyhow!("{name}: {why}"))?.authority());
    }
    Ok(filled)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_choose_only_model_providers() {
        let env = Environment::from([
            ("OPENAI_API_KEY", "key"),
            ("ANTHROPIC_API_KEY", "key"),
            ("CODEX_API_KEY", "key"),
            ("GITHUB_TOKEN", "key"),
        ]);
        assert_eq!(for_keys_in(&env), ["anthropic", "openai"]);
    }
}
