//! What `run` says before and after the command.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::Result;

use super::changes;
use super::environment::Prepared;
use super::workspace::Workspace;
use crate::approval::{Approval, decide};
use crate::audit::query::Filter;
use crate::audit::{Flag, Record, name_of};
use crate::base::clock::roughly;
use crate::base::money::Money;
use crate::base::refusal::Reason;
use crate::base::text::{count, shorten};
use crate::config::credential::Credential;
use crate::config::environment::Environment;
use crate::config::preset;
use crate::control::Control;
use crate::control::remote::URL_VARIABLE;
use crate::run::EndReason;
use crate::run::status::RunStatus;

const MAX_REFUSALS_SHOWN: usize = 8;

pub fn announce(
    run: &str,
    prepared: &Prepared,
    env: &Environment,
    credentials: &[&Credential],
    workspace: &Workspace,
    why_open: Option<&str>,
    is_observed: bool,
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
    tracing::info!("{run} started{isolated}{stand_ins}{base_urls}");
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
    name_presets(&prepared.withheld, None, env);
    if is_observed {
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

pub async fn print(control: &Control, status: &RunStatus) -> Result<()> {
    let ending = match status.end_reason {
        Some(EndReason::Deadline) => "reached its deadline",
        Some(EndReason::Stopped) => "was stopped",
        _ => "ended",
    };
    let took = roughly(status.ended_at.unwrap_or(status.deadline).since(status.created_at));
    let (requests, calls) = (count(status.requests, "request"), count(status.model_calls, "model call"));
    let refused: u64 = status.refusals.values().sum();
    let RunStatus { id, spent_usd, budget_usd, overrun_usd, .. } = status;
    tracing::info!(
        "{id} {ending} after {took}: spent {spent_usd} of {budget_usd}; {requests}, {calls}, {refused} refused"
    );
    if status.notional_usd > Money::ZERO {
        tracing::info!("  calls on your subscription would have cost {} at API prices", status.notional_usd);
    }
    if *overrun_usd > Money::ZERO {
        tracing::info!("  {overrun_usd} of that was billed beyond what had been reserved");
    }
    for (flag, what) in [
        (Flag::Observed, "would have been denied or held by the policy"),
        (Flag::Lowered, "had the output limit lowered to fit the budget"),
        (Flag::Cut, "had the reply cut by that lower limit"),
        (
            Flag::Estimated,
            "reported no final usage, so the most that it can have cost was charged as an estimate",
        ),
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
        (Flag::SecretLeak, "carried a real key, which was stopped or replaced: the agent has read that key"),
    ] {
        if let Some(calls) = status.flagged.get(&name_of(&flag)) {
            tracing::info!("  {} {what}", count(*calls, "call"));
        }
    }
    if status.flagged.contains_key(&name_of(&Flag::Provisional)) {
        print_provisional_prices(control, id).await?;
    }
    if refused > 0 {
        print_refusals(control, id, refused).await?;
    }
    print_abandoned(&control.held(id).await?);
    if status.observed {
        // The shell would empty a file that exists, and that may be the config to add to.
        let name = if std::path::Path::new("policy.toml").exists() { id } else { "policy" };
        tracing::info!(
            "  the run was observed; for a policy that covers it: tollgate learn {id} > {name}.toml"
        );
    }
    Ok(())
}

async fn print_provisional_prices(control: &Control, run: &str) -> Result<()> {
    let search = Some("\"provisional_price\":".into());
    let stored = control.audit(Filter { run: Some(run.to_owned()), search, ..Filter::default() }).await?;
    let records = stored.iter().map(|stored| stored.parsed().record);
    let prices: BTreeMap<_, _> =
        records.filter_map(|record| record.model.zip(record.provisional_price)).collect();
    for (model, price) in prices.iter().take(MAX_REFUSALS_SHOWN) {
        tracing::info!("  assumed for {}: {price}", shorten(model, 80));
    }
    Ok(())
}

/// Such a call got no refusal, so nothing else shows that the agent went on without it.
fn print_abandoned(approvals: &[Approval]) {
    for approval in approvals.iter().take(MAX_REFUSALS_SHOWN) {
        tracing::info!(
            "  held, and no answer reached the agent: {}",
            shorten(&approval.question.summary, 160)
        );
        tracing::info!("      {}: {}, and the call was not made", approval.id, decide::outcome(approval));
    }
    if approvals.len() > MAX_REFUSALS_SHOWN {
        tracing::info!("  and {} more such; see `tollgate audit list`", approvals.len() - MAX_REFUSALS_SHOWN);
    }
}

/// One entry for each remedy, with the first call that it would have helped.
async fn print_refusals(control: &Control, run: &str, total: u64) -> Result<()> {
    let filter =
        Filter { run: Some(run.to_owned()), search: Some("\"reason\":".into()), ..Filter::default() };
    let mut groups: Vec<(Record, u64)> = Vec::new();
    let mut refusals: Vec<_> =
        control.audit(filter).await?.iter().map(|stored| stored.parsed().record).collect();
    refusals
        .retain(|record| record.reason.as_ref().is_some_and(|code| code != Reason::BrowserBackground.code()));
    let found = refusals.len();
    let refusals = super::untrusted::print(refusals);
    let total = total.saturating_sub((found - refusals.len()) as u64);
    for record in refusals {
        let advice =
            |record: &Record| (record.reason.clone(), record.remedy.clone().or(record.message.clone()));
        match groups.iter_mut().find(|(first, _)| advice(first) == advice(&record)) {
            Some((_, times)) => *times += 1,
            None => groups.push((record, 1)),
        }
    }
    groups.truncate(MAX_REFUSALS_SHOWN);
    for (record, times) in &groups {
        let (reason, action) =
            (record.reason.as_deref().unwrap_or_default(), record.action.as_deref().unwrap_or_default());
        let more = if *times > 1 { format!(" and {} more", times - 1) } else { String::new() };
        tracing::info!("  refused ({reason}): {}{more}", shorten(action, 120));
        for line in record.message.iter().chain(&record.remedy).flat_map(|text| text.lines()) {
            tracing::info!("      {line}");
        }
    }
    let names_a_flag =
        |(record, _): &(Record, u64)| record.remedy.iter().any(|text| text.contains("--allow"));
    if matches!(control, Control::Remote(_)) && groups.iter().any(names_a_flag) {
        tracing::info!(
            "  no flag adds to a gateway's policy: ask its admin for a rule, or use another --profile"
        );
    }
    if groups.iter().map(|(_, times)| times).sum::<u64>() < total {
        tracing::info!("  for the rest, see `tollgate audit list`");
    }
    Ok(())
}
