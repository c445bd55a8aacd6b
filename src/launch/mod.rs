//! `tollgate run`: one agent, behind a gate of its own or a gateway.

mod agent_network;
pub mod ask;
mod budget_warnings;
mod capture;
mod changes;
mod command_line;
mod cut_short;
pub mod dotenv_rewrite;
mod env_files;
pub mod environment;
mod isolation;
mod local;
mod local_egress;
mod logins;
pub mod mcp;
mod port_watch;
mod ports;
mod preload;
mod process;
pub mod publish;
mod refusals;
pub mod remote;
mod remote_egress;
mod resolver;
pub mod review;
mod run_proxy;
mod runaway;
pub mod session;
mod setup;
mod ssh_aliases;
mod summary;
pub mod terminal;
mod tree;
mod untrusted;
mod workspace;

use std::ffi::OsString;
use std::io::Write;
use std::path::PathBuf;
use std::sync::LazyLock;
use std::time::Duration;

use anyhow::{Context, Result};

use self::env_files::EnvFiles;
use self::setup::{Exit, LaunchSetup};
use crate::base::labels::Labels;
use crate::base::money::Money;
use crate::base::redact::tokens;
use crate::base::text::shorten;
use crate::config::agent::Agent;
use crate::config::launch::Mode;
use crate::config::source::Source;
use crate::config::{Config, Options};
use crate::control::Control;
use crate::control::remote::{Remote, URL_VARIABLE};
use crate::run::create::MAX_COMMAND;
use crate::run::status::RunStatus;
use crate::upstream::roots::SYSTEM_ROOTS;

/// The budget, the deadline or `runs stop` ended the work, or a refusal did under `--fail-on-refusal`.
const CUT_SHORT: u8 = 124;

pub struct Launch {
    pub options: Options,
    pub owner: String,
    pub budget: Option<Money>,
    pub ttl: Option<Duration>,
    pub observe: bool,
    pub labels: Labels,
    pub boundary: Boundary,
    pub env_files: Vec<PathBuf>,
    pub pass_env: Vec<String>,
    pub report: Option<PathBuf>,
    pub fail_on_refusal: bool,
    pub publish: Vec<publish::Mapping>,
    /// False where the terminal, if there is one, belongs to another program.
    pub may_use_terminal: bool,
    pub command: Vec<OsString>,
}

/// What the command line says about isolation.
#[derive(clap::Args)]
pub struct Boundary {
    /// Whether to keep the command to its project, and from the network and your keys [default: auto]
    #[arg(long, value_enum, value_name = "MODE")]
    isolation: Option<Mode>,
    /// Let it read this file or directory too
    #[arg(long, value_name = "PATH")]
    read: Vec<PathBuf>,
    /// Let it write to this file or directory too
    #[arg(long, value_name = "PATH")]
    write: Vec<PathBuf>,
}

impl Launch {
    fn command_line(&self) -> Option<String> {
        Some(command_line::masked(&self.command, &self.options.env))
    }

    fn program(&self) -> Option<String> {
        self.command.first().map(|program| shorten(&program.to_string_lossy(), MAX_COMMAND).into_owned())
    }
}

/// A run that is over, and where its records are.
struct Ended {
    control: Control,
    status: RunStatus,
    /// Or why the command did not run.
    exit: Result<Exit>,
}

/// Returns the exit status.
pub async fn run(mut launch: Launch) -> Result<u8> {
    warm_up();
    let source = launch.options.read()?;
    let mut env_files = EnvFiles::load(&mut launch.options, &source, &launch.env_files)?;
    if launch.options.env.get(URL_VARIABLE).is_some() {
        remote::check_flags(&launch.options)?;
        remote::warn_of_local_rules(&source)?;
    } else {
        launch.options.agent = Agent::of(&launch.command);
        env_files.offer_keys(&mut launch.options, &source, launch.may_use_terminal)?;
    }
    let config = Config::parse(&source, &launch.options)?;
    let gateway = Remote::named(&launch.options, &config)?;
    // Opened now, so that a wrong path fails before the agent has done any work.
    let open = |path: &PathBuf| {
        std::fs::File::create(path).with_context(|| format!("cannot write the report {}", path.display()))
    };
    let report = launch.report.as_ref().map(open).transpose()?;

    let setup = LaunchSetup::prepare(&launch, &config, env_files)?;
    let Ended { control, status, exit } = match gateway {
        Some(api) => remote::run(&launch, &config, setup, api).await?,
        None => local::run(&launch, source, config, setup).await?,
    };
    if let Some(mut report) = report {
        writeln!(report, "{}", serde_json::to_string_pretty(&status)?).context("cannot write the report")?;
    }
    let Exit { code, changes, listened } = exit?;
    let printed = summary::print(&control, &status).await;
    listened.print();
    changes::print(&changes, &status.id);
    let (review, failure) = changes.report.map(|report| (report.review, report.failure)).unwrap_or_default();
    if let Some(review) = review {
        review::after_run(review, launch.may_use_terminal).await;
    }
    let refusals = printed?;
    failure.map_or(Ok(()), Err)?;
    if launch.fail_on_refusal && refusals.fail_the_run() {
        tracing::info!("exiting with {CUT_SHORT}, since a call was refused and --fail-on-refusal was given");
        return Ok(CUT_SHORT);
    }
    Ok(if cut_short::was_cut_short(&control, &status, code).await? { CUT_SHORT } else { code })
}

/// Each of these takes a few milliseconds on first use, which another core can spend meanwhile.
fn warm_up() {
    let both = || {
        tokens::mask("");
        LazyLock::force(&SYSTEM_ROOTS);
    };
    std::thread::Builder::new().spawn(both).ok();
}

/// Adds to `options.env` what a run would take from `.env` files, and asks about none.
pub fn add_env_files(options: &mut Options, source: &Source, flagged: &[PathBuf]) -> Result<()> {
    EnvFiles::load(options, source, flagged)?.offer_keys(options, source, false)
}
