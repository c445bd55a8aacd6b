//! `tollgate runs`.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::last::resolve;
use super::output::{Output, table};
use super::run_directory::RunDirectory;
use crate::approval::Decider;
use crate::audit::name_of;
use crate::base::clock::{Timestamp, parse_time, roughly};
use crate::base::files::make_private_directory;
use crate::base::labels::{Label, Labels, MAX_LABELS};
use crate::base::money::Money;
use crate::base::text::shorten;
use crate::config::values::Span;
use crate::config::{Config, Options};
use crate::control::create_run::{Issued, RunCreator, RunRequest};
use crate::control::{Control, proxy_address, remote};
use crate::credential::keyring::Keyring;
use crate::launch::publish::{self, Mapping};
use crate::run::status::{RunFilter, RunStatus, Sort, State};
use crate::sandbox::project::Project;
use crate::spend::remaining::RunDetails;
use crate::tls;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Create a run for `tollgate serve`, and print the agent's environment
    #[command(after_help = "Example:\n  (eval \"$(tollgate runs create --budget 2)\"; python agent.py)")]
    Create(Create),
    /// List runs, active ones first
    #[command(
        after_help = "Example:\n  tollgate runs list --label team=search --since 7d --sort spent --limit 10"
    )]
    List(List),
    /// Show a run's state, spend and refusals
    #[command(after_help = "Example:\n  tollgate runs show RUN --json")]
    Show { id: String },
    /// End a run and its children: cut their connections and void their keys
    #[command(after_help = "Example:\n  tollgate runs stop RUN")]
    Stop { id: String },
    /// Add to an active run's budget
    #[command(after_help = "Example:\n  tollgate runs top-up last 5")]
    TopUp {
        id: String,
        #[arg(value_name = "USD")]
        amount: Money,
    },
    /// Move an active run's deadline
    #[command(after_help = "Example:\n  tollgate runs extend last 2h")]
    Extend { id: String, duration: Span },
    /// Put a port of a running agent's on this machine's loopback
    #[command(after_help = "Example:\n  tollgate runs publish last 5173")]
    Publish {
        id: String,
        #[arg(value_name = "[OUTER:]PORT")]
        port: Mapping,
    },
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
    /// Let through what the policy would deny or hold, and record it; needs `policy.allow_observe`
    #[arg(long)]
    observe: bool,
    /// Label the run, to find it by and to group its spend, such as team=search
    #[arg(long, value_name = "KEY=VALUE")]
    label: Vec<Label>,
    /// Write the environment and the CA's files here, for a container to mount, and print only the run's id
    #[arg(long, value_name = "DIR")]
    dir: Option<PathBuf>,
    /// Where the container mounts that directory [default: at the same path]
    #[arg(long, value_name = "PATH", requires = "dir")]
    mount_path: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct List {
    /// Only the run with this id
    #[arg(long, value_name = "ID")]
    id: Option<String>,
    /// Only those with this text in their id, owner, profile, project, program or labels
    #[arg(long, value_name = "TEXT")]
    search: Option<String>,
    /// Only this owner's
    #[arg(long, value_name = "NAME")]
    owner: Option<String>,
    /// Only those of this project, such as `.`
    #[arg(long, value_name = "DIR")]
    project: Option<String>,
    /// Only those under this profile
    #[arg(long, value_name = "NAME")]
    profile: Option<String>,
    /// Only this run's children
    #[arg(long, value_name = "ID")]
    parent: Option<String>,
    /// Only those with this label
    #[arg(long, value_name = "KEY[=VALUE]")]
    label: Vec<String>,
    /// Only those in this state
    #[arg(long, value_enum)]
    state: Option<State>,
    /// Only those started since then: 2030-01-31, 2030-01-31T08:00:00Z, or 2h for two hours ago
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    since: Option<Timestamp>,
    /// Only those started before then
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    until: Option<Timestamp>,
    /// The order
    #[arg(long, value_enum, default_value_t)]
    sort: Sort,
    /// How many at most
    #[arg(long, default_value_t = RunFilter::usual_limit(), value_parser = clap::value_parser!(u32).range(..=i64::from(RunFilter::MAX_LIMIT)))]
    limit: u32,
    /// How many to skip
    #[arg(long, default_value_t = 0)]
    offset: u32,
}

pub async fn execute(command: Command, options: Options, output: Output) -> Result<u8> {
    match command {
        Command::Publish { .. } => super::outside_run("publish a port")?,
        Command::TopUp { .. } => super::outside_run("top up a run")?,
        Command::Extend { .. } => super::outside_run("extend a run")?,
        _ => {}
    }
    let decider = Decider { by: super::user(), via: "cli".into() };
    let config = options.load()?;
    let control = Control::open(&options, &config).await?;
    match command {
        Command::Create(args) if args.dir.is_some() => {
            let Issued { id, .. } = create_run(args, &control, &config, options).await?;
            output.show(&json!({"id": id}), |_| id.clone())
        }
        Command::Create(args) => {
            let Issued { id, env, .. } = create_run(args, &control, &config, options).await?;
            let export = |(name, value): (&String, &String)| {
                format!("export {name}='{}'\n", value.replace('\'', r"'\''"))
            };
            output.show(&json!({"id": id, "env": env}), |_| {
                format!("# {id}\n{}", env.iter().map(export).collect::<String>())
            })
        }
        Command::List(args) => list_runs(args, &control, output).await,
        Command::Show { id } => {
            output.show(&control.run_details(&resolve(id, &control).await?, config).await?, describe)
        }
        Command::Publish { id, port } => {
            let run = control.run(&resolve(id, &control).await?).await?;
            ensure!(run.end_reason.is_none(), "{} has ended", run.id);
            publish::request(&run.id, port).await?;
            let published = json!({"id": run.id, "port": port.inner, "outer_port": port.outer});
            output.show(&published, |_| format!("{}: {port}", run.id))
        }
        Command::TopUp { id, amount } => {
            ensure!(amount > Money::ZERO, "the amount must be more than zero");
            let run = control.top_up(&resolve(id, &control).await?, amount, decider).await?;
            output.show(&run, |run| format!("{}: {} of {} spent", run.id, run.spent_usd, run.budget_usd))
        }
        Command::Extend { id, duration } => {
            let run = control.extend(&resolve(id, &control).await?, duration, decider).await?;
            output.show(&run, |run| {
                format!("{}: ends in {}, at {}", run.id, roughly(run.deadline.remaining()), run.deadline)
            })
        }
        Command::Stop { id } => output
            .show(&control.stop(&resolve(id, &control).await?, &super::user()).await?, |run| {
                format!("{}: {}", run.id, state(run))
            }),
    }
}

async fn create_run(args: Create, control: &Control, config: &Config, options: Options) -> Result<Issued> {
    let Create { profile, budget, ttl, parent, observe, label, dir, mount_path } = args;
    if observe {
        super::outside_run("start an observed run")?;
    }
    let parent = if let Some(id) = parent { Some(resolve(id, control).await?) } else { None };
    let order = RunRequest {
        profile,
        budget_usd: budget,
        ttl,
        parent,
        observe,
        labels: Labels::new(label).map_err(anyhow::Error::msg)?,
        by: Some(super::user()),
        project: std::env::current_dir().ok().and_then(|here| Project::find(&here, &[], &[]).ok()?.name()),
        ..RunRequest::default()
    };
    let certificate = control.ca().await?.certificate;
    // Before there is a run, which a failure would leave behind.
    let for_container = dir.map(|dir| RunDirectory::prepare(&dir, mount_path)).transpose()?;
    let state = Options::state_directory()?;
    make_private_directory(&state).with_context(|| format!("cannot make {}", state.display()))?;
    let mut issued: Issued = match control {
        Control::Remote(api) => api.post("/runs", &order).await?,
        Control::Local(store) => {
            let (keyring, proxy) = (Keyring::new(options.env), proxy_address(config, config.proxy.listen.0));
            RunCreator { store, config, keyring: &keyring, proxy: &proxy }.issue(order).await?
        }
    };
    // The names go into a shell unquoted, and may have come over the network.
    let is_name = |name: &String| !name.contains(|c: char| !c.is_ascii_alphanumeric() && !"_-.".contains(c));
    ensure!(
        issued.env.keys().chain([&issued.id]).all(is_name),
        "the run has a variable whose name is not plain"
    );
    let issuers = tls::proxy_issuers(issued.proxy_has_tls(), &config.upstream)?;
    let certificates = certificate + &issuers;
    if let Some(directory) = for_container {
        directory.write(issued.env.clone(), &certificates)?;
        return Ok(issued);
    }
    let directory = match control {
        Control::Local(_) if issuers.is_empty() => state,
        _ => remote::trust_directory(&certificates)?,
    };
    issued.env.extend(tls::publish(&certificates, &directory)?.variables());
    Ok(issued)
}

async fn list_runs(args: List, control: &Control, output: Output) -> Result<u8> {
    let List { search, owner, profile, label: labels, state, since, until, sort, limit, offset, .. } = args;
    ensure!(labels.len() <= MAX_LABELS, "a run has at most {MAX_LABELS} labels");
    let id = if let Some(id) = args.id { Some(resolve(id, control).await?) } else { None };
    let parent = if let Some(id) = args.parent { Some(resolve(id, control).await?) } else { None };
    // One that is gone, or is on another machine, is taken as typed.
    let project = args.project.map(|typed| {
        let here = std::fs::canonicalize(&typed).ok();
        here.and_then(|here| Project::find(&here, &[], &[]).ok()?.name()).unwrap_or(typed)
    });
    let is_filtered = [&id, &search, &owner, &project, &profile, &parent].iter().any(|it| it.is_some())
        || !labels.is_empty()
        || state.is_some()
        || since.or(until).is_some()
        || offset > 0;
    let filter = RunFilter {
        id,
        search,
        owner,
        project,
        profile,
        parent,
        labels,
        state,
        since,
        until,
        sort,
        offset,
        limit,
    };
    output.show(&control.runs(filter).await?, |runs| match runs.as_slice() {
        [] if is_filtered => "No run matches.".into(),
        [] => "No runs yet. Start one with `tollgate run -- COMMAND` or `tollgate runs create`.".into(),
        runs => list(runs),
    })
}

pub(super) fn labels(run: &RunStatus) -> String {
    run.labels.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(", ")
}

fn command(run: &RunStatus) -> &str {
    run.command_line.as_deref().or(run.command.as_deref()).unwrap_or_default()
}

fn state(run: &RunStatus) -> String {
    run.end_reason.map_or("active".into(), |reason| format!("ended ({})", name_of(&reason)))
}

fn list(runs: &[RunStatus]) -> String {
    let row = |run: &RunStatus| {
        let spent = format!("{} of {}", run.spent_usd, run.budget_usd);
        [
            run.id.clone(),
            state(run),
            spent,
            run.created_at.to_string(),
            format!("{}{}", run.profile, if run.observed { " (observed)" } else { "" }),
            run.owner.clone(),
            run.project.as_deref().and_then(|path| path.rsplit('/').next()).unwrap_or_default().to_owned(),
            shorten(&labels(run), 40).into_owned(),
            shorten(command(run), 60).into_owned(),
        ]
    };
    table(
        [["ID", "STATE", "SPENT", "STARTED", "PROFILE", "OWNER", "PROJECT", "LABELS", "COMMAND"]
            .map(String::from)]
        .into_iter()
        .chain(runs.iter().map(row)),
    )
}

fn describe(RunDetails { status: run, remaining }: &RunDetails) -> String {
    let left =
        remaining.as_ref().map(|left| format!("{}, limited by {}", left.remaining_usd, left.limited_by));
    let counts = |counts: &std::collections::BTreeMap<String, u64>| {
        counts.iter().map(|(name, count)| format!("{count} {name}")).collect::<Vec<_>>().join(", ")
    };
    let rows = [
        ("run", run.id.clone()),
        ("state", state(run)),
        ("parent", run.parent.clone().unwrap_or_default()),
        ("profile", run.profile.clone()),
        ("observed", if run.observed { "yes: the policy is not enforced" } else { "" }.to_owned()),
        ("contained", if run.contained { "yes: isolated, with a checkpoint" } else { "" }.to_owned()),
        ("owner", run.owner.clone()),
        ("project", run.project.clone().unwrap_or_default()),
        ("command", command(run).to_owned()),
        ("labels", labels(run)),
        ("started", run.created_at.to_string()),
        ("deadline", run.deadline.to_string()),
        ("budget", run.budget_usd.to_string()),
        ("spent", run.spent_usd.to_string()),
        ("reserved", run.reserved_usd.to_string()),
        ("left", left.unwrap_or_default()),
        ("overrun", run.overrun_usd.to_string()),
        (
            "notional",
            if run.notional_usd > Money::ZERO { run.notional_usd.to_string() } else { String::new() },
        ),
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
