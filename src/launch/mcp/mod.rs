//! `tollgate mcp`: a stdio server, with each of its messages put before the run's gate.
//!
//! Inside a run it needs neither the config nor the state directory, which an isolated agent cannot read.

mod enclosing;
mod link;
mod relay;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use tokio::net::unix::pipe;

use self::enclosing::Enclosing;
use self::link::Link;
use super::environment::{OPERATOR, looks_secret};
use super::process::Agent;
use super::{Boundary, Launch, summary};
use crate::base::files::own_binary;
use crate::config::environment::Environment;
use crate::config::{Options, aws_clients};
use crate::proxy::protocol::mcp::stdio::ServerEnvironment;

/// How long the last lines of a server that has exited may take to reach the client.
const FLUSH_WITHIN: Duration = Duration::from_secs(30);

pub struct Server {
    pub name: String,
    pub pass_env: Vec<String>,
    pub boundary: Boundary,
    pub command: Vec<OsString>,
}

/// Returns the server's exit status.
pub async fn run(server: Server, options: Options, owner: String) -> Result<u8> {
    match Enclosing::find(&options.env)? {
        Some(run) => wrap(&server, &run, &options.env).await,
        None => start_run(server, options, owner).await,
    }
}

/// The new run's command is this one again, which then finds itself in a run.
async fn start_run(server: Server, options: Options, owner: String) -> Result<u8> {
    let Server { name, pass_env, boundary, command } = server;
    tracing::info!("{name} was not started inside a run, so it gets a run of its own");
    let mut again = vec![own_binary()?.into()];
    let passed = pass_env.iter().map(|variable| format!("--pass-env={variable}"));
    let flags = ["mcp".into(), format!("--name={name}")].into_iter().chain(passed).chain(["--".into()]);
    again.extend(flags.map(OsString::from).chain(command));
    let options = Options { for_run: true, ..options };
    super::run(Launch {
        observe: false,
        labels: Default::default(),
        options,
        owner,
        budget: None,
        ttl: None,
        boundary,
        env_files: Vec::new(),
        pass_env,
        report: None,
        fail_on_refusal: false,
        publish: Vec::new(),
        may_use_terminal: false,
        command: again,
    })
    .await
}

async fn wrap(server: &Server, run: &Enclosing, outer: &Environment) -> Result<u8> {
    let mut link = Link::new(run, &server.name)?;
    let given = link.environment().await.with_context(|| format!("{} was not started", server.name))?;
    let variables = environment(server, run, outer, given)?;
    let ((its_stdin, to_server), (from_server, its_stdout)) = (std::io::pipe()?, std::io::pipe()?);
    let mut agent = Agent::start_piped(&server.command, variables, its_stdin, its_stdout)?;
    let (to_server, from_server) =
        (pipe::Sender::from_owned_fd(to_server.into())?, pipe::Receiver::from_owned_fd(from_server.into())?);

    let client = relay::Client::default();
    tokio::spawn(relay::to_server(link.another(), to_server, client.clone()));
    let replies = tokio::spawn(relay::to_client(link, from_server, client));
    let code = agent.wait(std::future::pending()).await.code;
    tokio::select! {
        _ = tokio::time::timeout(FLUSH_WITHIN, replies) => {}
        () = agent.next_signal() => {}
    }
    Ok(code)
}

/// What the client gave, with the run's variables and without other secrets or stand-ins.
fn environment(
    server: &Server,
    run: &Enclosing,
    outer: &Environment,
    given: ServerEnvironment,
) -> Result<BTreeMap<OsString, OsString>> {
    let ServerEnvironment { set, own_stand_ins, remove } = given;
    let others: Vec<&str> = remove.iter().filter_map(|name| run.variables.get(name)).collect();
    let mut variables = BTreeMap::new();
    let mut withheld = Vec::new();
    for (os_name, os_value) in outer.iter() {
        let (name, value) = (os_name.to_string_lossy().into_owned(), os_value.to_string_lossy());
        let is_guarded = remove.contains(&name)
            || OPERATOR.contains(&name.as_str())
            || others.iter().any(|stand_in| value.contains(stand_in));
        let is_passed = server.pass_env.contains(&name);
        if is_guarded && is_passed {
            bail!(
                "--pass-env {name}: it holds a key that Tollgate guards. To give this server a stand-in, \
                 name the credential in the `credentials` of its [[tool_server]]"
            );
        }
        let is_wanted = is_passed || own_stand_ins.iter().any(|stand_in| *stand_in == value);
        if is_guarded || (looks_secret(&name, &value) && !is_wanted) {
            withheld.extend((!set.contains_key(&name) && !value.is_empty()).then_some(name));
        } else {
            variables.insert(os_name.clone(), os_value.clone());
        }
    }
    summary::name_withheld(&withheld);
    aws_clients::adapt(&mut variables, &set, &[outer, &run.variables], &server.pass_env);
    variables.extend(run.as_seen_here(set).into_iter().map(|(name, value)| (name.into(), value.into())));
    Ok(variables)
}
