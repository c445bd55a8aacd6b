//! `tollgate approvals`.

use std::io::IsTerminal;

use anyhow::Result;
use rustix::stdio::{stdin, stdout};
use tokio::signal::unix::{SignalKind, signal};

use super::output::{Output, json_text, print, table};
use crate::approval::present::heading;
use crate::approval::{Answer, Approval, Decider, Scope, State, card, decide};
use crate::base::clock::roughly;
use crate::control::Control;
use crate::launch::terminal::device::{CTRL_Z, Terminal};
use crate::launch::terminal::notification;
use crate::launch::terminal::question::{self, Outcome};

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the calls that wait for a decision
    #[command(after_help = "Example:\n  tollgate approvals list")]
    List,
    /// Show a held call in full
    #[command(after_help = "Example:\n  tollgate approvals show ID")]
    Show {
        id: String,
        /// Print the request as it is sent, and not laid out
        #[arg(long)]
        raw: bool,
    },
    /// Release a held call
    #[command(after_help = "Example:\n  tollgate approvals approve ID")]
    Approve {
        id: String,
        /// Also release the calls like it that `show` spells out, for the rest of the run
        #[arg(long)]
        for_run: bool,
        /// As --for-run, in every run of this owner and project, until `grants revoke`
        #[arg(long, conflicts_with = "for_run")]
        always: bool,
    },
    /// Refuse a held call
    #[command(after_help = "Example:\n  tollgate approvals deny ID --reason 'Open a pull request instead'")]
    Deny {
        id: String,
        /// The agent gets to read this
        #[arg(long, value_name = "TEXT")]
        reason: Option<String>,
    },
    /// Ask about each held call as it comes; off a terminal, print it
    #[command(after_help = "Example:\n  tollgate approvals watch")]
    Watch,
}

pub async fn execute(command: Command, control: &Control, output: Output) -> Result<u8> {
    let (id, answer) = match command {
        Command::List => return output.show(&control.pending().await?, |pending| list(pending)),
        Command::Show { id, raw } => {
            let text = |approval: &Approval| match approval.request.as_ref().filter(|_| raw) {
                Some(request) => card::request_text(request),
                None => with_offers(approval),
            };
            return output.show(&control.approval(&id).await?, text);
        }
        Command::Watch => return watch(control, output).await,
        Command::Approve { id, always: true, .. } => (id, Answer::Approve { scope: Scope::Always }),
        Command::Approve { id, for_run: true, .. } => (id, Answer::Approve { scope: Scope::Run }),
        Command::Approve { id, .. } => (id, Answer::Approve { scope: Scope::Once }),
        Command::Deny { id, reason } => (id, Answer::Deny { reason }),
    };
    let decided = control.decide(&id, answer, decider(&id)?).await?;
    output.show(&decided, |approval| {
        format!("{}: {}{}", approval.id, decide::outcome(approval), granted(approval))
    })
}

fn with_offers(approval: &Approval) -> String {
    let flags = if approval.question.offers_always { "--for-run or --always" } else { "--for-run" };
    let covered = card::covered(approval).filter(|_| approval.state == State::Pending);
    card::text(approval)
        + &covered.map(|what| format!("With {flags}, approving also covers {what}\n")).unwrap_or_default()
}

/// What a wider approval has come to cover.
fn granted(approval: &Approval) -> String {
    let how_long = match approval.decision.as_ref().map(|decision| &decision.answer) {
        Some(Answer::Approve { scope: Scope::Run }) => "For the rest of the run",
        Some(Answer::Approve { scope: Scope::Always }) => "In this project, until `tollgate grants revoke`,",
        _ => return String::new(),
    };
    format!("\n{how_long} it covers {}", card::covered(approval).unwrap_or_default())
}

fn decider(id: &str) -> Result<Decider> {
    super::outside_run(&format!("decide {id}"))?;
    Ok(Decider { by: super::user(), via: "cli".into() })
}

async fn watch(control: &Control, output: Output) -> Result<u8> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let asks = !output.json && stdin().is_terminal() && stdout().is_terminal();
    let terminal = asks.then(|| Terminal::open(stdin())).transpose()?;
    tracing::info!("watching for calls that need approval; Ctrl-C ends it");
    tokio::select! {
        outcome = follow(control, output, terminal) => outcome?,
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    Ok(0)
}

/// Takes each pending approval once, until the person has had enough.
async fn follow(control: &Control, output: Output, mut terminal: Option<Terminal>) -> Result<()> {
    let mut seen: Vec<Approval> = Vec::new();
    loop {
        let pending = control.queue_changed(&seen).await?;
        for Approval { id, question, .. } in
            pending.iter().filter(|one| seen.iter().all(|old| old.id != one.id))
        {
            match &mut terminal {
                Some(terminal) => {
                    if seen.is_empty() && pending.first().is_some_and(|first| first.id == *id) {
                        terminal.say(&notification::of(&question.summary)).await?;
                    }
                    if let Outcome::Interrupted(_) = ask(terminal, control, id).await? {
                        return Ok(());
                    }
                }
                None if output.json => {
                    print(&json_text(&serde_json::to_string(&control.approval(id).await?)?))?
                }
                None => print(&card::text(&control.approval(id).await?))?,
            }
        }
        seen = pending;
    }
}

async fn ask(terminal: &mut Terminal, control: &Control, id: &str) -> Result<Outcome> {
    loop {
        terminal.make_raw()?;
        match question::ask(terminal, control, id, decider(id)?).await? {
            Outcome::Interrupted(CTRL_Z) => terminal.suspend(),
            outcome => {
                terminal.restore();
                return Ok(outcome);
            }
        }
    }
}

fn list(pending: &[Approval]) -> String {
    if pending.is_empty() {
        return "Nothing is waiting for approval.".into();
    }
    let summaries: Vec<_> = pending.iter().map(|one| one.question.summary.as_str()).collect();
    let row = |(one, heading): (&Approval, String)| {
        let votes = if one.votes.is_empty() { String::new() } else { format!(" ({})", decide::outcome(one)) };
        [one.id.clone(), one.run.clone(), roughly(one.expires_at.remaining()), heading + &votes]
    };
    let rows = pending.iter().zip(heading::told_apart(&summaries)).map(row);
    table([["ID", "RUN", "EXPIRES IN", "SUMMARY"].map(String::from)].into_iter().chain(rows))
}
