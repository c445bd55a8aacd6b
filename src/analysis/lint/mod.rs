//! What is valid in a config, but is unlikely to be what its author meant. Only the user's own rules are reported.

mod metering;
mod overruled;
mod reach;
mod scope;
mod tcp;

use anyhow::Result;

use crate::base::target::Target;
use crate::config::file::File;
use crate::config::rule::Rule;
use crate::config::source::Source;
use crate::config::{Config, DEFAULT_PROFILE};
use crate::matcher::pattern::{HostPattern, Ports};

/// Each starts with its file and line, and they are in the file's order. `config` was made from `source`.
pub fn warnings(source: &Source, config: &Config) -> Result<Vec<String>> {
    let file: File = source.parse()?;
    let profiles = file.profile.into_iter().map(|(name, profile)| (name, profile.rule, profile.credential));
    let mut found = Vec::new();
    for (name, mut rules, credentials) in
        profiles.chain([(DEFAULT_PROFILE.into(), file.rule, file.credential)])
    {
        let profile = config.profile(&name)?;
        rules.iter_mut().enumerate().for_each(|(index, rule)| rule.get_mut().complete_name(index));
        for (index, spanned) in rules.iter().enumerate() {
            let (rule, earlier) = (spanned.get_ref(), rules[..index].iter().map(toml::Spanned::get_ref));
            let problem = reach::problem(rule, earlier).or_else(|| match rule.is_tcp() {
                true => tcp::problem(rule, config),
                false => metering::problem(rule, config).or_else(|| overruled::problem(rule, profile)),
            });
            found.extend(problem.map(|why| (spanned.span(), format!("rule {:?} {why}", rule.name))));
        }
        for spanned in &credentials {
            let (name, problem) = (&spanned.get_ref().name, scope::problem(spanned.get_ref()));
            found.extend(problem.map(|why| (spanned.span(), format!("credential {name:?} {why}"))));
        }
    }
    found.sort_by_key(|(span, _)| span.start);
    Ok(found.into_iter().map(|(span, message)| source.error(span, &message).to_string()).collect())
}

/// One destination for each host that the rule spells out.
fn named_targets(rule: &Rule) -> impl Iterator<Item = Target> {
    rule.host.iter().flat_map(|hosts| hosts.iter()).filter_map(target_of)
}

fn target_of(pattern: &HostPattern) -> Option<Target> {
    let port = if let Ports::Only(port) = pattern.ports() { port } else { 443 };
    Some(Target { host: pattern.host()?, port, tls: true })
}
