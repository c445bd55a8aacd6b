//! `tollgate run`.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::Result;

use crate::base::labels::{Label, Labels};
use crate::base::money::Money;
use crate::config::Options;
use crate::config::rule::too_wide_for_tcp;
use crate::config::values::Span;
use crate::launch::publish::Mapping;
use crate::launch::{self, Boundary, Launch};
use crate::matcher::pattern::{HostPattern, Ports};

#[derive(clap::Args)]
#[command(after_help = "Example:\n  tollgate run --allow api.github.com --budget 2 -- python agent.py")]
pub struct Args {
    #[command(flatten)]
    policy: PolicyFlags,
    /// The most that the run may spend [default: 5]
    #[arg(long, value_name = "USD")]
    budget: Option<Money>,
    /// How long the run may last [default: 8h]
    #[arg(long, value_name = "TIME")]
    ttl: Option<Span>,
    /// Let through what the policy would deny or hold, and record it for `tollgate learn`
    #[arg(long)]
    observe: bool,
    /// Label the run, to find it by and to group its spend, such as team=search
    #[arg(long, value_name = "KEY=VALUE")]
    label: Vec<Label>,
    /// Read keys and settings from this .env file; the environment wins
    #[arg(long, value_name = "FILE")]
    env_file: Vec<PathBuf>,
    /// Give the agent this variable although it looks like a secret
    #[arg(long, value_name = "VAR", value_delimiter = ',')]
    pass_env: Vec<String>,
    /// Write the run's totals to this file as JSON
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    /// Exit with 124 if a call was refused, other than a preset's denial of telemetry
    #[arg(long)]
    fail_on_refusal: bool,
    /// Put a port of the agent's on this machine's loopback, such as 5173 or 8080:3000
    #[arg(long, value_name = "[OUTER:]PORT", value_delimiter = ',')]
    publish: Vec<Mapping>,
    #[command(flatten)]
    boundary: Boundary,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

/// The flags that add to the config's policy.
#[derive(clap::Args)]
pub struct PolicyFlags {
    /// A [profile.NAME] of the config
    #[arg(long, value_name = "NAME")]
    profile: Option<String>,
    /// Add the rules and credential for a service, such as openai
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    preset: Vec<String>,
    /// Allow a host, such as api.github.com or '*.example.com:8443'
    #[arg(long, value_name = "HOST", value_delimiter = ',')]
    allow: Vec<HostPattern>,
    /// Allow a host even if its address is internal, such as localhost:11434
    #[arg(long, value_name = "HOST", value_delimiter = ',')]
    allow_internal: Vec<HostPattern>,
    /// Allow unread TCP, such as SSH or a database's, to a host and port, such as localhost:5432
    #[arg(long, value_name = "HOST:PORT", value_delimiter = ',', value_parser = host_with_port)]
    allow_tcp: Vec<HostPattern>,
}

fn host_with_port(text: &str) -> Result<HostPattern, String> {
    let host: HostPattern = text.parse()?;
    match host.ports() {
        Ports::Only(_) => too_wide_for_tcp(&host).map_or(Ok(host), |why| Err(why.into())),
        _ => Err("give the host with its port, such as db.example.com:5432".into()),
    }
}

impl PolicyFlags {
    pub fn onto(self, options: Options) -> Options {
        Options {
            profile: self.profile,
            presets: self.preset,
            allow: self.allow,
            allow_internal: self.allow_internal,
            allow_tcp: self.allow_tcp,
            ..options
        }
    }
}

pub async fn execute(args: Args, options: Options) -> Result<u8> {
    if args.observe {
        super::outside_run("start an observed run")?;
    }
    let options = Options { for_run: true, ..args.policy.onto(options) };
    let Args { budget, ttl, observe, boundary, env_file, pass_env, report, publish, command, .. } = args;
    launch::run(Launch {
        options,
        owner: super::user(),
        budget,
        ttl: ttl.map(|ttl| ttl.0),
        observe,
        labels: Labels::new(args.label).map_err(anyhow::Error::msg)?,
        boundary,
        env_files: env_file,
        pass_env,
        report,
        fail_on_refusal: args.fail_on_refusal,
        publish,
        may_use_terminal: true,
        command,
    })
    .await
}
