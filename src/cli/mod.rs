//! The command line.

mod account;
mod approvals;
mod audit;
mod ca;
mod check;
mod colour;
mod completions;
mod console;
mod diff;
mod doctor;
mod explain;
mod grants;
mod health;
mod init;
mod last;
mod learn;
mod log;
mod mcp;
mod offboard;
mod output;
mod prices;
mod replay;
mod review;
mod run;
mod run_directory;
mod runs;
mod serve;
mod sidecar;
mod spend;
mod store;
mod tokens;
mod tools;
mod undo;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};

use self::output::Output;
use crate::config::Options;
use crate::control::Control;
use crate::control::remote::URL_VARIABLE;

/// `run` exits with the command's status, so its own failure needs one that commands do not use.
const RUN_FAILED: u8 = 125;

/// The one way out for an AI agent: egress policy, approvals, stand-in keys and a spend cap.
#[derive(Parser)]
#[command(name = "tollgate", version, after_help = "Example:\n  tollgate run --budget 2 -- python agent.py")]
struct Cli {
    /// The config file [default: ~/.config/tollgate/config.toml, if it exists]
    #[arg(long, global = true, env = "TOLLGATE_CONFIG", value_name = "FILE", hide_env_values = true)]
    config: Option<std::ffi::OsString>,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a command behind its own gate
    Run(run::Args),
    /// Tell what a run did: its commands, edits, requests, refusals, approvals and cost
    Log(account::Args),
    /// Show what a run did to its project, as a unified diff
    Diff(diff::Args),
    /// Take back what a run did to its project
    Undo(undo::Args),
    /// Accept or drop the hooks and settings that runs have left in this project
    #[command(after_help = "Example:\n  tollgate review")]
    Review,
    /// Serve the runs made by `runs create`
    #[command(after_help = "Example:\n  tollgate serve --config tollgate.toml")]
    Serve {
        /// Keep one run, resumed after a restart, and write the agent's environment and the CA to this directory
        #[arg(long, value_name = "DIR")]
        sidecar: Option<PathBuf>,
    },
    /// Exit with 0 if `serve` on this machine is ready
    #[command(after_help = "Example:\n  tollgate health")]
    Health,
    /// Create, list, show, extend and stop runs
    #[command(subcommand, after_help = "Example:\n  tollgate runs list")]
    Runs(runs::Command),
    /// Say who spent what, and what is left of the daily and monthly budgets
    Spend(spend::Args),
    /// List, show and decide held calls
    #[command(subcommand, after_help = "Example:\n  tollgate approvals watch")]
    Approvals(approvals::Command),
    /// List and revoke what you have approved for always
    #[command(subcommand, after_help = "Example:\n  tollgate grants list")]
    Grants(grants::Command),
    /// List pinned tools, and trust their changes
    #[command(subcommand, after_help = "Example:\n  tollgate tools list")]
    Tools(tools::Command),
    /// Run a stdio MCP server behind the gate
    Mcp(mcp::Args),
    /// Print a link that signs a browser in to the console, and serve one if none is running
    #[command(after_help = "Example:\n  tollgate console")]
    Console,
    /// Print the admin token, which can do everything
    #[command(after_help = "Example:\n  tollgate token > admin.token")]
    Token,
    /// Create, list and revoke tokens that have a name and a role
    #[command(subcommand, after_help = "Example:\n  tollgate tokens list")]
    Tokens(tokens::Command),
    /// End a person's tokens, sessions, runs and grants
    #[command(after_help = "Example:\n  tollgate offboard kim@example.com")]
    Offboard {
        /// As `tokens list` and `runs list` show it
        name: crate::config::access::Name,
    },
    /// Rotate the key that seals the store's secrets
    #[command(subcommand, after_help = "Example:\n  tollgate store rotate-key")]
    Store(store::Command),
    /// Read and verify the record of every decision
    #[command(subcommand, after_help = "Example:\n  tollgate audit verify")]
    Audit(audit::Command),
    /// Say what the policy would do with a request, without sending anything
    Explain(explain::Args),
    /// Write a first config, for the keys and frameworks that are found here
    Init(init::Args),
    /// Check the config, warn of likely mistakes and run its [[test]] cases
    Check(check::Args),
    /// Print a policy that covers what a run did
    Learn(learn::Args),
    /// List the verdicts of a run that another config would change
    Replay(replay::Args),
    /// Fetch newer model prices
    #[command(subcommand, after_help = "Example:\n  tollgate prices update")]
    Prices(prices::Command),
    /// Try what a run needs on this machine, and say how to fix what fails
    Doctor(doctor::Args),
    /// Print the AppArmor profile that lets this program isolate an agent on Ubuntu
    #[command(after_help = "Example:\n  tollgate apparmor | sudo tee /etc/apparmor.d/tollgate")]
    Apparmor,
    /// Print the JSON Schema of the config, for editors
    #[command(after_help = "Example:\n  tollgate schema > config.schema.json")]
    Schema,
    /// Print a script that completes commands and flags in your shell
    Completions(completions::Args),
    /// Print the certificate of Tollgate's CA, or rotate it
    #[command(after_help = "Example:\n  tollgate ca > ca.pem")]
    Ca {
        #[command(subcommand)]
        command: Option<ca::Command>,
    },
    #[command(name = crate::launch::session::SUBCOMMAND, hide = true)]
    Session { command: Vec<std::ffi::OsString> },
    #[command(name = crate::sandbox::SUBCOMMAND, hide = true)]
    Isolate { control: i32, sockets: i32 },
    #[command(name = crate::sandbox::GIT_FILTER, hide = true)]
    GitFilter,
}

/// Every command and flag.
pub fn tree() -> clap::Command {
    Cli::command()
}

pub fn main() -> ExitCode {
    log::start();
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => {
            error.print().ok();
            let is_run = std::env::args_os().skip(1).take(4).any(|word| word == "run" || word == "mcp");
            return if error.use_stderr() && is_run { RUN_FAILED } else { error.exit_code() as u8 }.into();
        }
    };
    let failure = if matches!(cli.command, Command::Run(_) | Command::Mcp(_) | Command::Session { .. }) {
        RUN_FAILED
    } else {
        1
    };
    let outcome = match cli.command {
        // A process with a runtime's threads could not make a user namespace.
        Command::Isolate { control, sockets } => crate::sandbox::enter(control, sockets),
        Command::GitFilter => crate::sandbox::serve_git_filter().map(|()| 0),
        _ => crate::base::tasks::runtime().map_err(anyhow::Error::from).and_then(|runtime| {
            let outcome = runtime.block_on(dispatch(cli));
            // Nothing that is left has work to lose, and a read of the terminal would never return.
            runtime.shutdown_background();
            outcome
        }),
    };
    ExitCode::from(outcome.unwrap_or_else(|error| {
        // Under `run`, the pipe is one to a process of its own, which has died.
        if failure != RUN_FAILED && output::is_closed_pipe(&error) {
            return 0;
        }
        format!("{error:#}").lines().for_each(|line| tracing::error!("{line}"));
        failure
    }))
}

async fn dispatch(cli: Cli) -> Result<u8> {
    let options = Options::new(cli.config.filter(|path| !path.is_empty()).map(PathBuf::from));
    log::is_json()?;
    let output = Output { json: cli.json };
    if let Some(what) = local_part(&cli.command).filter(|_| options.env.get(URL_VARIABLE).is_some()) {
        tracing::info!("{URL_VARIABLE} is set, but {what}");
    }
    match cli.command {
        Command::Run(args) => run::execute(args, options).await,
        Command::Log(args) => account::log(args, &control(&options).await?, output).await,
        Command::Diff(args) => diff::execute(args, output),
        Command::Undo(args) => undo::execute(args, output),
        Command::Review => review::execute(output).await,
        Command::Apparmor => {
            let text = crate::sandbox::apparmor::profile(&crate::base::files::own_binary()?)?;
            output.show(&serde_json::json!({"text": text}), |_| text.clone())
        }
        Command::Serve { sidecar } => serve::execute(options, sidecar).await,
        Command::Health => health::execute(&options, output).await,
        Command::Runs(command) => runs::execute(command, options, output).await,
        Command::Spend(args) => spend::execute(args, options, output).await,
        Command::Approvals(command) => approvals::execute(command, &control(&options).await?, output).await,
        Command::Grants(command) => grants::execute(command, &options, output).await,
        Command::Tools(command) => tools::execute(command, &control(&options).await?, output).await,
        Command::Mcp(args) => mcp::execute(args, options).await,
        Command::Audit(command) => audit::execute(command, &control(&options).await?, output).await,
        Command::Explain(args) => explain::execute(args, options, output).await,
        Command::Learn(args) => learn::execute(args, &control(&options).await?, &options, output).await,
        Command::Replay(args) => replay::execute(args, options, output).await,
        Command::Session { command } => crate::launch::session::lead(&command).await,
        Command::Isolate { .. } | Command::GitFilter => Ok(RUN_FAILED),
        Command::Init(args) => init::execute(args, &options, output),
        Command::Check(args) => check::execute(args, &options, output),
        Command::Prices(command) => prices::execute(command, &options, output).await,
        Command::Doctor(args) => doctor::execute(args, options, output).await,
        Command::Schema => Output { json: true }.show(&crate::config::schema::schema(), |_| String::new()),
        Command::Completions(args) => completions::execute(args),
        Command::Ca { command } => ca::execute(command, &control(&options).await?, output).await,
        Command::Console => console::link(options, output).await,
        Command::Token => console::token(options, output).await,
        Command::Offboard { name } => offboard::execute(name, &control(&options).await?, output).await,
        Command::Store(command) => store::execute(command, options, output).await,
        Command::Tokens(command) => tokens::execute(command, options, output).await,
    }
}

/// What a command takes from this machine, where its user may expect it to come from the gateway.
fn local_part(command: &Command) -> Option<&'static str> {
    Some(match command {
        Command::Check(_) => "this checks a config on this machine, not the gateway's",
        Command::Init(_) => "this writes a config for this machine, and the gateway's policy stays as it is",
        Command::Learn(_) => {
            "this adds to a config on this machine; name a copy of the gateway's with --config"
        }
        Command::Replay(_) => "the run is judged under a config on this machine, not the gateway's",
        Command::Prices(_) => "this updates the prices on this machine, not the gateway's",
        Command::Health => "this asks `serve` on this machine; `tollgate doctor` tries the gateway",
        _ => return None,
    })
}

async fn control(options: &Options) -> Result<Control> {
    Control::open(options, &options.load()?).await
}

/// Only isolation stops a hostile agent. This stops one that helpfully follows a hint meant for a person.
fn outside_run(deed: &str) -> Result<()> {
    anyhow::ensure!(
        std::env::var_os("TOLLGATE_RUN").is_none(),
        "an agent cannot {deed}: TOLLGATE_RUN is set, so this is inside a run. Use another terminal"
    );
    Ok(())
}

/// Who is at the keyboard, for the record. Access to the state directory is what authorises them.
fn user() -> String {
    let named = ["USER", "LOGNAME"]
        .into_iter()
        .find_map(|name| std::env::var(name).ok().filter(|name| !name.is_empty()));
    named.unwrap_or_else(|| format!("uid {}", rustix::process::getuid().as_raw()))
}
