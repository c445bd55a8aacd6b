//! `tollgate replay`.

use std::path::PathBuf;

use anyhow::Result;

use super::output::{Output, table};
use super::run::PolicyFlags;
use crate::analysis::learn::history::History;
use crate::analysis::learn::replay::{Finding, Outcome, Report, replay};
use crate::base::refusal::Reason;
use crate::base::text::{count, shorten};
use crate::config::agent::Agent;
use crate::config::{DEFAULT_PROFILE, Options};
use crate::control::Control;
use crate::policy::Decision;
use crate::run::is_attached;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  tollgate replay RUN --config policy.toml")]
pub struct Args {
    /// The run's id, or `last`
    run: String,
    #[command(flatten)]
    policy: PolicyFlags,
}

pub async fn execute(args: Args, options: Options, output: Output) -> Result<u8> {
    let control = where_the_run_is(&options).await?;
    let run = super::last::resolve(args.run, &control).await?;
    let history = History::of(&control, &run).await?;
    // A config has other defaults under `run` than under `serve`.
    let for_run = match &control {
        Control::Local(store) => store.read(move |tx| is_attached(tx, &run)).await?,
        Control::Remote(_) => false,
    };
    let mut options = Options { for_run, ..args.policy.onto(options) };
    options.agent =
        history.run().command.as_ref().filter(|_| for_run).and_then(|it| Agent::named(it.as_ref()));
    // A policy on trial may have no named profile, and at a gateway an observed run usually has one.
    let is_named = history.run().profile != DEFAULT_PROFILE;
    if options.profile.is_none() && is_named && options.load()?.profiles.len() == 1 {
        tracing::info!("the config has no named profile, so the run is judged under its top level");
        options.profile = Some(DEFAULT_PROFILE.into());
    }
    let chosen = options.profile.clone();
    options.profile.get_or_insert_with(|| history.run().profile.clone());
    output.show(&replay(history, &options.load()?, chosen.as_deref()).await?, describe)
}

/// The config on trial is often a policy alone. The store is then the one that other commands use.
async fn where_the_run_is(options: &Options) -> Result<Control> {
    let config = options.load()?;
    if config.store.url.is_some() || config.store.key.is_some() {
        return Control::open(options, &config).await;
    }
    super::control(&Options::new(options.env.get("TOLLGATE_CONFIG").map(PathBuf::from))).await
}

fn describe(report: &Report) -> String {
    let row = |finding: &Finding| {
        let (now, why) = match &finding.outcome {
            Outcome::Judged { verdict, reason: Some(code), .. } if *code != Reason::PolicyDenied.code() => {
                (verdict.as_str(), format!("as {code}"))
            }
            Outcome::Judged { verdict, rule, .. } => {
                (verdict.as_str(), format!("by {}", Decision::name_author(rule.as_deref())))
            }
            Outcome::Unjudged { why } => ("?", why.clone()),
        };
        let change = format!("{} -> {now}", finding.was.as_str());
        [change, format!("{}x", finding.count), shorten(&finding.action, 200).into_owned(), why]
    };
    let total = |findings: &[Finding]| findings.iter().map(|finding| finding.count).sum::<u64>();
    let Report { run, calls, unchanged, changed, unjudged, unlisted } = report;
    let more = if *unlisted > 0 { format!(", and {unlisted} more are not listed") } else { String::new() };
    format!(
        "{}{} of {run}: {unchanged} unchanged, {} would change, {} cannot be judged{more}.",
        table(changed.iter().chain(unjudged).map(row)),
        count(*calls, "call"),
        total(changed),
        total(unjudged)
    )
}
