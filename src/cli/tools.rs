//! `tollgate tools`.

use anyhow::Result;

use super::output::{Output, table};
use crate::base::text::{count, visible};
use crate::control::Control;
use crate::pin::{Server, State, Tool};

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the pinned servers and documents, and show what has changed
    #[command(after_help = "Example:\n  tollgate tools list")]
    List,
    /// Accept what a server or document has changed
    #[command(after_help = "Example:\n  tollgate tools trust files")]
    Trust {
        server: String,
        /// Fail unless this is still the change that `tools list` showed
        #[arg(long, value_name = "DIGEST")]
        change: Option<String>,
    },
}

pub async fn execute(command: Command, control: &Control, output: Output) -> Result<u8> {
    match command {
        Command::List => output.show(&control.tools().await?, |servers| list(servers)),
        Command::Trust { server, change } => {
            super::outside_run(&format!("trust {server}"))?;
            output.show(&control.trust(&server, change, &super::user()).await?, trusted)
        }
    }
}

fn list(servers: &[Server]) -> String {
    if servers.is_empty() {
        return "Nothing is pinned yet. An MCP server's tools are pinned when an agent first lists them."
            .into();
    }
    let row = |server: &Server| {
        let withheld = withheld(server);
        let change = server.change.clone().unwrap_or_default();
        [server.server.clone(), (server.tools.len() - withheld).to_string(), withheld.to_string(), change]
    };
    let head = ["SERVER", "TRUSTED", "WITHHELD", "CHANGE"].map(String::from);
    let mut text = table([head].into_iter().chain(servers.iter().map(row)));
    text.extend(servers.iter().map(diffs));
    if servers.iter().any(|server| server.change.is_some()) {
        text += "\nTo accept a change: tollgate tools trust SERVER --change CHANGE";
    }
    text
}

fn trusted(server: &Server) -> String {
    let name = visible(&server.server);
    match withheld(server) {
        0 => format!("Nothing of {name} was withheld."),
        changes => {
            format!("{}\nTrusted {} of {name}.", diffs(server).trim_start(), count(changes as u64, "change"))
        }
    }
}

fn withheld(server: &Server) -> usize {
    server.tools.iter().filter(|tool| tool.state != State::Trusted).count()
}

fn diffs(server: &Server) -> String {
    let shown = server.tools.iter().filter_map(|tool| {
        let what = if tool.state == State::Added { "is new" } else { "has changed" };
        Some(format!(
            "\n{} of {} {what}:\n{}{}",
            visible(&tool.name),
            visible(&server.server),
            tool.diff.as_ref()?,
            changed_words(tool)
        ))
    });
    shown.collect()
}

/// They are listed apart, since a description could imitate any mark within the diff.
fn changed_words(tool: &Tool) -> String {
    let lines: Vec<_> = tool.diff.as_deref().unwrap_or_default().split('\n').collect();
    let listed = |(sign, title): (char, &str)| {
        let marked =
            tool.marked.iter().filter(|(at, _)| lines.get(**at).is_some_and(|line| line.starts_with(sign)));
        let phrases = marked.flat_map(|(_, pieces)| pieces.iter().skip(1).step_by(2));
        let quoted: Vec<_> =
            phrases.map(|phrase| format!("{:?}", phrase.trim())).filter(|it| it.len() > 2).collect();
        if quoted.is_empty() { String::new() } else { format!("{title}: {}\n", quoted.join(", ")) }
    };
    [('-', "Words removed"), ('+', "Words added")].map(listed).concat()
}
