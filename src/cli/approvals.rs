//! `tollgate approvals`.

use anyhow::{Result, ensure};

use super::output::{Output, table};
use crate::admin::control::Control;
use crate::approval::{Answer, Approval, Decider, Scope, card, desk};
use crate::base::clock::roughly;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the calls that wait for a decision
    List,
    /// Show a held call in full
    Show { id: String },
    /// Release a held call
    Approve {
        id: String,
        /// Also allow what this rule holds on this host, for the rest of the run
        #[arg(long)]
        for_run: bool,
    },
    /// Refuse a held call
    Deny {
        id: String,
        /// The agent gets to read this
        #[arg(long, value_name = "TEXT")]
        reason: Option<String>,
    },
}

pub async fn execute(command: Command, control: &Control, output: Output) -> Result<u8> {
    let (id, answer) = match command {
        Command::List => return output.show(&control.pending().await?, |pending| list(pending)),
        Command::Show { id } => return output.show(&control.approval(&id).await?, card::text),
        Command::Approve { id, for_run } => {
            (id, Answer::Approve { scope: if for_run { Scope::Run } else { Scope::Once } })
        }
        Command::Deny { id, reason } => (id, Answer::Deny { reason }),
    };
    // Only isolation stops a hostile agent. This stops one that helpfully follows a hint meant for a person.
    ensure!(
        std::env::var_os("TOLLGATE_RUN").is_none(),
        "an agent cannot decide {id}: TOLLGATE_RUN is set, so this is inside a run. Use another terminal"
    );
    let decided = control.decide(&id, answer, Decider { by: super::user(), via: "cli".into() }).await?;
    output.show(&decided, |approval| format!("{}: {}", approval.id, desk::outcome(approval)))
}

fn list(pending: &[Approval]) -> String {
    if pending.is_empty() {
        return "Nothing is waiting for approval.".into();
    }
    let row = |one: &Approval| {
        [one.id.clone(), one.run.clone(), roughly(one.expires_at.remaining()), one.question.summary.clone()]
    };
    table(
        [["ID", "RUN", "EXPIRES IN", "SUMMARY"].map(String::from)].into_iter().chain(pending.iter().map(row)),
    )
}
