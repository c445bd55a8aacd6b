//! What `run` says before and after the command.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::Result;

use super::environment::Prepared;
use super::refusals::Refusals;
use super::workspace::Workspace;
use super::{Launch, changes};
use crate::audit::query::Filter;
use crate::audit::{Flag, name_of};
use crate::base::clock::roughly;
use crate::base::money::Money;
use crate::base::text::{count, shorten};
use crate::config::credential::Credential;
use crate::config::environment::Environment;
use crate::config::{Config, preset};
use crate::control::Control;
use crate::control::remote::URL_VARIABLE;
use crate::run::EndReason;
use crate::run::status::RunStatus;

const MAX_PRICES_SHOWN: usize = 8;

pub fn announce(
    run: &str,
    prepared: &Prepared,
    (launch, config): (&Launch, &Config),
    credentials: &[&Credential],
    workspace: &Workspace,
    why_open: Option<&str>,
) {
    let project = &workspace.project;
    let mut roots = project.roots.clone();
    roots.sort_by_key(|root| !project.main.as_ref().is_some_and(|main| main.starts_with(root)));
    let isolated = match why_open {
        Some(_) => String::new(),
        None if roots.is_empty() => ", isolated, with no project and none of your files writable".into(),
        None => format!(", isolated, with only {} writable", changes::names(&roots, None)),
    };
    let stand_ins = if prepared.swapped.is_empty() {
        String::new()
    } else {
        format!(", with stand-ins in {}", prepared.swapped.join(", "))
    };
    let elsewhere =
        |key: &&Credential| Some(format!("; the {} key also goes to {}", key.name, key.base_url()?));
    let base_urls: String =
        BTreeSet::from_iter(credentials.iter().filter_map(elsewhere)).into_iter().collect();
    let presets = presets_for_command(launch, config);
    tracing::info!("{run} started{isolated}{stand_ins}{base_urls}{presets}");
    for warning in BTreeSet::from_iter(credentials.iter().filter_map(|key| key.base_url_warning.as_ref())) {
        tracing::warn!("{warning}");
    }
    if project.roots.is_empty() && why_open.is_none() {
        tracing::info!(
            "this directory is too wide to be a project. Start the agent in one, or name one with --write"
        );
    }
    for (root, why) in &workspace.checkpoint.missing {
        tracing::warn!("{} has no checkpoint, so this run cannot be undone there: {why:#}", root.display());
    }
    name_withheld(&prepared.withheld);
    name_presets(&prepared.withheld, None, &launch.options.env);
    if launch.observe {
        tracing::warn!(
            "the run is observed, so the policy is not enforced: the agent can reach any public host and call any tool"
        );
    }
    if let Some(why) = why_open {
        tracing::warn!(
            "the agent is not isolated, so its code can go round the proxy, read your keys and approve its own calls: {why}"
        );
    }
}

pub fn name_withheld(withheld: &[String]) {
    if !withheld.is_empty() {
        tracing::info!("withheld as secrets: {} (--pass-env NAME passes one on)", withheld.join(", "));
    }
}

/// `--pass-env` hands over the real key, so a preset is the better way. Its key comes from Tollgate's environment.
pub fn name_presets(withheld: &[String], file: Option<&Path>, env: &Environment) {
    for (name, preset) in withheld.iter().filter_map(|name| Some((name, preset::for_variable(name, env)?))) {
        if env.get(URL_VARIABLE).is_some() {
            tracing::info!("  for a stand-in in {name}, the gateway's profile needs the preset {preset}");
        } else {
            let source = file.map(|file| format!(" --env-file {}", file.display())).unwrap_or_default();
            tracing::info!("  for a stand-in in {name}, add --preset {preset}{source}");
        }
    }
}

/// What needs attention comes first, then the totals, then what is only good to know.
pub async fn print(control: &Control, status: &RunStatus) -> Result<Refusals> {
    // The totals are printed even if the records cannot be read.
    let refusals = Refusals::of(control, status).await;
    print_alerts(status, refusals.as_ref().ok());
    let ending = match status.end_reason {
        Some(EndReason::Deadline) => "reached its deadline",
        Some(EndReason::Stopped) => "was stopped",
        _ => "ended",
    };
    let took = roughly(status.ended_at.unwrap_or(status.deadline).since(status.created_at));
    let (requests, calls) = (count(status.requests, "request"), count(status.model_calls, "model call"));
    let refused = refusals.as_ref().map_or_else(|_| status.refusals.values().sum(), Refusals::total);
    let failures = refusals.as_ref().ok().map(|it| it.failures).filter(|failures| *failures > 0);
    let failed = failures.map(|failures| format!(", {failures} failed")).unwrap_or_default();
    let RunStatus { id, spent_usd, budget_usd, .. } = status;
    tracing::info!(
        "{id} {ending} after {took}: spent {spent_usd} of {budget_usd}; {requests}, {calls}, {refused} refused{failed}"
    );
    if status.notional_usd > Money::ZERO {
        tracing::info!("  calls on your subscription would have cost {} at API prices", status.notional_usd);
    }
    for (flag, what) in [
        (Flag::Observed, "would have been denied or held by the policy"),
        (Flag::Lowered, "had the output limit lowered to fit the budget"),
        (Flag::Cut, "had the reply cut by that lower limit"),
        (Flag::Estimated, "reported no final usage, so the highest possible cost was charged as an estimate"),
        (Flag::Unbounded, "had no provable bound on the cost"),
        (
            Flag::Unpriced,
            "used a model with no known price, at an internal address or on your subscription, and counted as nothing; if it is billed, give it a [[price]]",
        ),
        (
            Flag::Provisional,
            "used a model that is not listed, at a provisional price; try `tollgate prices update`",
        ),
        (
            Flag::Scrubbed,
            "had a real key in the reply, which was overwritten; a compressed download was cut, and works when fetched anew",
        ),
    ] {
        if let Some(calls) = status.flagged.get(&name_of(&flag)) {
            tracing::info!("  {} {what}", count(*calls, "call"));
        }
    }
    if status.flagged.contains_key(&name_of(&Flag::Provisional)) {
        print_provisional_prices(control, id).await?;
    }
    let refusals = refusals?;
    refusals.print_routine();
    if status.observed {
        // The shell would empty a file that exists, and that may be the config to add to.
        let name = if std::path::Path::new("policy.toml").exists() { id } else { "policy" };
        tracing::info!(
            "  the run was observed; for a policy that covers it: tollgate learn {id} > {name}.toml"
        );
    }
    Ok(refusals)
}

fn print_alerts(status: &RunStatus, refusals: Option<&Refusals>) {
    let mut lines = Vec::new();
    if let Some(calls) = status.flagged.get(&name_of(&Flag::SecretLeak)) {
        let calls = count(*calls, "call");
        lines.push(format!(
            "{calls} carried a real key, which was stopped or replaced: the agent has read that key"
        ));
    }
    if status.overrun_usd > Money::ZERO {
        lines.push(format!("{} was billed beyond what had been reserved", status.overrun_usd));
    }
    lines.extend(refusals.into_iter().flat_map(Refusals::lines));
    if !lines.is_empty() {
        tracing::info!("needs your attention:");
        lines.iter().for_each(|line| tracing::info!("  {line}"));
    }
}

async fn print_provisional_prices(control: &Control, run: &str) -> Result<()> {
    let search = Some("\"provisional_price\":".into());
    let stored = control.audit(Filter { run: Some(run.to_owned()), search, ..Filter::default() }).await?;
    let records = stored.iter().map(|stored| stored.parsed().record);
    let prices: BTreeMap<_, _> =
        records.filter_map(|record| record.model.zip(record.provisional_price)).collect();
    for (model, price) in prices.iter().take(MAX_PRICES_SHOWN) {
        tracing::info!("  assumed for {}: {price}", shorten(model, 80));
    }
    Ok(())
}

/// Says which presets the command's name has turned on, or why it has not.
fn presets_for_command(launch: &Launch, config: &Config) -> String {
    let (Some(agent), Ok(profile)) = (&launch.options.agent, config.profile(launch.options.profile())) else {
        return String::new();
    };
    match profile.picked_presets.as_slice() {
        [] if profile.presets.iter().any(|name| name == agent.preset) => String::new(),
        [] => format!(
            "; your config sets the policy, so the preset {0} is off (--preset {0} adds it)",
            agent.preset
        ),
        [one] => format!("; picked the preset {one} for this command, beside your rules"),
        all => format!("; picked the presets {} for this command", all.join(", ")),
    }
}
