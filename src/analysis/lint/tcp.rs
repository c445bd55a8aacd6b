//! TCP rules that open less than they say, or far more than a service needs.

use super::named_targets;
use crate::config::Config;
use crate::config::rule::Rule;
use crate::config::values::Verdict;
use crate::proxy::admit::judge::tcp::why_always_read;

pub fn problem(rule: &Rule, config: &Config) -> Option<String> {
    if !rule.can_admit() {
        return None;
    }
    if let Some((target, why)) =
        named_targets(rule).find_map(|it| Some((it.clone(), why_always_read(config, &it)?)))
    {
        return Some(format!(
            "cannot open TCP to {}, which {why}: only HTTP passes to it",
            target.host_and_port()
        ));
    }
    let mut hosts = rule.host.iter().flat_map(|hosts| hosts.iter());
    let wide = hosts.find(|host| {
        rule.action == Verdict::Allow && host.fixed_ending().is_none() && !host.is_for_addresses()
    })?;
    Some(format!(
        "opens unread TCP to anybody's host that matches \"{wide}\". Name the hosts, or make it \"ask\""
    ))
}
