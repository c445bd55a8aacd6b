//! Which connections are TCP to the policy, its decision on one, and what to say of one that it does not open.

use std::sync::Arc;

use crate::base::refusal::{Reason, Refusal, Remedy};
use crate::base::target::{Host, OWN_HOST, Target};
use crate::config::Config;
use crate::config::profile::Profile;
use crate::config::values::Verdict;
use crate::policy::action::{Action, RunFacts};
use crate::policy::{self, Decision, Undecided};
use crate::proxy::state::ProxyState;
use crate::proxy::state::settings::service_at;
use crate::run::Run;
use crate::upstream::guard::{Class, address_of, classify};
use crate::upstream::route::Router;

/// An unread connection could carry somebody else's key, or spend without a meter.
pub fn why_always_read(config: &Config, target: &Target) -> Option<&'static str> {
    if config.credentials().any(|credential| credential.is_for_host(target)) {
        Some("has a credential")
    } else if service_at(config, target).is_some() {
        Some("is metered")
    } else {
        (target.host.as_str() == OWN_HOST).then_some("is Tollgate itself")
    }
}

/// Whether a connection to this target goes through the pipeline as TCP, before a byte of it is read.
pub fn applies(state: &ProxyState, run: &Run, target: &Target) -> bool {
    let settings = state.settings();
    settings.profiles_of(run).is_ok_and(|profiles| policy::tcp::is_offered(&profiles, target))
        && why_always_read(&settings.config, target).is_none()
}

/// For a TLS handshake on an open connection. An address, or another name for it, may lead to a host that is always read.
pub fn check_server_name(state: &ProxyState, target: &Target, host: Host) -> Result<(), Refusal> {
    let (settings, opened) = (state.settings(), target.host_and_port());
    let named = Target { host, ..target.clone() };
    why_always_read(&settings.config, &named).map_or(Ok(()), |why| {
        let host = &named.host;
        Err(Reason::PolicyDenied
            .because(format!("The TLS handshake with {opened} names {host}, which {why}."))
            .remedy(format!("Connect to {host} by its name.")))
    })
}

pub fn decide(
    config: &Config,
    profiles: &[Arc<Profile>],
    target: &Target,
    run: RunFacts<'_>,
) -> Result<Decision, Undecided> {
    match why_always_read(config, target) {
        Some(_) => Ok(Decision::nothing_allowed()),
        None => policy::tcp::judge(profiles, &Action::unread(target, run)),
    }
}

/// As [`super::check`].
pub fn check(decision: &Decision, config: &Config, router: &Router, target: &Target) -> Result<(), Refusal> {
    match (decision.verdict, decision.rule.as_deref()) {
        (Verdict::Deny, None) => Err(no_route(config, router, target)),
        (Verdict::Deny, rule) => {
            let (name, author) = (target.host_and_port(), decision.author());
            let refusal = Reason::PolicyDenied.because(format!("TCP to {name} is denied by {author}."));
            Err(refusal.remedy(super::remedy(rule, target, None)))
        }
        _ => router.check_offline(target, |ip| decision.opens(ip)),
    }
}

/// For a connection that no rule opens. Nothing of it was read, so it may have been meant for HTTP.
pub fn no_route(config: &Config, router: &Router, target: &Target) -> Refusal {
    if let Err(never_opened) = router.check_offline(target, |_| true) {
        return never_opened;
    }
    let name = target.host_and_port();
    // The agent has no SSH key, and no push rule could read the connection.
    if let Some(preset) = git_preset_for(target) {
        return Reason::PolicyDenied.because(format!("No rule opens a TCP connection to {name}.")).remedy(Remedy::by_flag(format!(
            "For git, pass `--preset {preset}`, which sends SSH remotes over HTTPS. `--allow-tcp {name}` opens it unread."
        )));
    }
    let is_internal = address_of(&target.host).is_some_and(|ip| classify(ip) == Class::Internal);
    let for_http = format!("`--allow{} {name}`", if is_internal { "-internal" } else { "" });
    match why_always_read(config, target) {
        Some(why) => Reason::PolicyDenied
            .because(format!("{name} {why}, so only HTTP passes to it."))
            .remedy(Remedy::by_flag(format!("To allow HTTP there, pass {for_http}."))),
        None => Reason::PolicyDenied.because(format!("No rule opens a TCP connection to {name}.")).remedy(
            Remedy::by_flag(format!(
                "To open it, pass `--allow-tcp {name}` or, if it speaks HTTP, {for_http}."
            )),
        ),
    }
}

fn git_preset_for(target: &Target) -> Option<&'static str> {
    match (target.host.as_str(), target.port) {
        ("github.com", 22) | ("ssh.github.com", 443) => Some("github"),
        ("gitlab.com", 22) => Some("gitlab"),
        ("hf.co", 22) => Some("huggingface"),
        _ => None,
    }
}
