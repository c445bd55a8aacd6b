//! `tollgate runs`.

use anyhow::Result;
use serde_json::json;

use super::output::{Output, table};
use crate::admin::control::{Control, proxy_address};
use crate::audit::name_of;
use crate::base::money::Money;
use crate::config::values::Span;
use crate::config::{Config, DEFAULT_PROFILE, Options};
use crate::credential::keyring::Keyring;
use crate::credential::stand_in;
use crate::proxy::ca::Authority;
use crate::run::create::{NewRun, create};
use crate::run::status::RunStatus;
use crate::run::variables::{self, Variables};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Create a run for `tollgate serve`, and print the agent's environment
    #[command(after_help = "Example:\n  (eval \"$(tollgate runs create --budget 2)\"; python agent.py)")]
    Create(Create),
    /// List runs, active ones first
    List {
        /// How many at most
        #[arg(long, default_value_t = 1000)]
        limit: u32,
    },
    /// Show a run's state, spend and refusals
    Show { id: String },
    /// End a run and its children: cut their connections and void their keys
    Stop { id: String },
}

#[derive(clap::Args)]
pub struct Create {
    /// A [profile.NAME] of the config
    #[arg(long, value_name = "NAME")]
    profile: Option<String>,
    /// The most that the run may spend [default: 5]
    #[arg(long, value_name = "USD")]
    budget: Option<Money>,
    /// How long the run may last [default: 8h]
    #[arg(long, value_name = "TIME")]
    ttl: Option<Span>,
    /// Make it a child, which shares this run's budget, limits and policy
    #[arg(long, value_name = "ID")]
    parent: Option<String>,
}

pub async fn execute(command: Command, options: Options, output: Output) -> Result<u8> {
    let config = options.load()?;
    let control = Control::open(&options, &config).await?;
    match command {
        Command::Create(args) => {
            let (id, env) = create_run(args, &control, &config, options).await?;
            let export = |(name, value): (&String, &String)| {
                format!("export {name}='{}'\n", value.replace('\'', r"'\''"))
            };
            output.show(&json!({"id": id, "env": env}), |_| {
                format!("# {id}\n{}", env.iter().map(export).collect::<String>())
            })
        }
        Command::List { limit } => output.show(&control.runs(limit).await?, |runs| list(runs)),
        Command::Show { id } => output.show(&control.run(&id).await?, describe),
        Command::Stop { id } => output
            .show(&control.stop(&id, &super::user()).await?, |run| format!("{}: {}", run.id, state(run))),
    }
}

async fn create_run(
    args: Create,
    control: &Control,
    config: &Config,
    options: Options,
) -> Result<(String, Variables)> {
    let parent = match &args.parent {
        Some(id) => Some(control.run(id).await?),
        None => None,
    };
    let name = args.profile.or(parent.map(|parent| parent.profile));
    let profile = config.profile(name.as_deref().unwrap_or(DEFAULT_PROFILE))?;
    let trust = Authority::open(&control.store).await?.publish(&Options::state_directory()?)?;
    let usual = NewRun::under(profile, super::user(), args.parent);
    let (budget, ttl) = (args.budget.or(usual.budget), args.ttl.map(|ttl| ttl.0).or(usual.ttl));
    let new = NewRun {
        budget,
        ttl,
        stand_ins: stand_in::for_profile(profile, &Keyring::new(options.env)),
        ..usual
    };
    let run = control.store.write(move |tx| create(tx, new)).await??;
    let mut env = variables::of_run(&run, profile, &proxy_address(config, config.proxy.listen.0));
    env.extend(trust.variables());
    Ok((run.id, env))
}

fn state(run: &RunStatus) -> String {
    run.end_reason.map_or("active".into(), |reason| format!("ended ({})", name_of(&reason)))
}

fn list(runs: &[RunStatus]) -> String {
    if runs.is_empty() {
        return "No runs yet. Start one with `tollgate run -- COMMAND` or `tollgate runs create`.".into();
    }
    let row = |run: &RunStatus| {
        let spent = format!("{} of {}", run.spent_usd, run.budget_usd);
        [
            run.id.clone(),
            state(run),
            spent,
            run.created_at.to_string(),
            run.profile.clone(),
            run.command.clone().unwrap_or_default(),
        ]
    };
    table(
        [["ID", "STATE", "SPENT", "STARTED", "PROFILE", "COMMAND"].map(String::from)]
            .into_iter()
            .chain(runs.iter().map(row)),
    )
}

fn describe(run: &RunStatus) -> String {
    let counts = |counts: &std::collections::BTreeMap<String, u64>| {
        counts.iter().map(|(name, count)| format!("{count} {name}")).collect::<Vec<_>>().join(", ")
    };
    let rows = [
        ("run", run.id.clone()),
        ("state", state(run)),
        ("parent", run.parent.clone().unwrap_or_default()),
        ("profile", run.profile.clone()),
        ("owner", run.owner.clone()),
        ("command", run.command.clone().unwrap_or_default()),
        ("started", run.created_at.to_string()),
        ("deadline", run.deadline.to_string()),
        ("budget", run.budget_usd.to_string()),
        ("spent", run.spent_usd.to_string()),
        ("reserved", run.reserved_usd.to_string()),
        ("overrun", run.overrun_usd.to_string()),
        ("requests", run.requests.to_string()),
        ("model calls", run.model_calls.to_string()),
        ("refused", counts(&run.refusals)),
        ("flagged", counts(&run.flagged)),
        ("marks", run.marks.join(", ")),
    ];
    table(
        rows.into_iter().filter(|(_, value)| !value.is_empty()).map(|(name, value)| [name.to_owned(), value]),
    )
}
