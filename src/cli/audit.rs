//! `tollgate audit`.

use anyhow::Result;

use super::output::{Output, json_text, print};
use crate::audit::query::{Filter, Numbered, Stored};
use crate::audit::{Kind, name_of};
use crate::base::text::{count, visible};
use crate::control::Control;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the records, oldest first
    #[command(after_help = "Example:\n  tollgate audit list --run RUN")]
    List {
        /// Only those of this run
        #[arg(long, value_name = "ID")]
        run: Option<String>,
    },
    /// Check that no record was changed, removed or cut off
    #[command(after_help = "Example:\n  tollgate audit verify")]
    Verify,
    /// Replace the key that signs the log, and sign the log again
    #[command(after_help = "Example:\n  tollgate audit rotate-key")]
    RotateKey,
    /// Print every record with its hash, as JSON Lines
    #[command(after_help = "Example:\n  tollgate audit export > audit.jsonl")]
    Export {
        /// Only the records after this one, to go on from an earlier export
        #[arg(long, value_name = "SEQ")]
        after: Option<i64>,
    },
    /// Erase the recorded arguments of tool calls for good. The log still verifies
    #[command(
        after_help = "Example:\n  tollgate audit erase --run RUN\n  tollgate audit erase --older-than 30d"
    )]
    Erase(super::account::EraseArgs),
}

pub async fn execute(command: Command, control: &Control, output: Output) -> Result<u8> {
    match command {
        Command::List { run: None } => list(control, None, output).await?,
        Command::List { run: Some(id) } => {
            list(control, Some(super::last::resolve(id, control).await?), output).await?
        }
        Command::Export { after } => {
            each(control, Filter { after, ..Filter::default() }, |stored| {
                print(&json_text(&serde_json::to_string(stored)?))
            })
            .await?
        }
        Command::RotateKey => return rotate_key(control, output).await,
        Command::Erase(args) => return super::account::erase(args, control, output).await,
        Command::Verify => {
            let result = control.verify().await?;
            output.show(&result, |result| match &result.problem {
                None => format!(
                    "The audit log is intact: {}, ending in {}.{}",
                    count(result.records.unsigned_abs(), "record"),
                    result.head,
                    match result.removed {
                        0 => String::new(),
                        removed => format!(" Retention has removed those up to number {removed}."),
                    }
                ),
                Some(problem) => format!("The audit log is NOT intact: {problem}."),
            })?;
            return Ok(u8::from(!result.ok));
        }
    }
    Ok(0)
}

async fn rotate_key(control: &Control, output: Output) -> Result<u8> {
    super::outside_run("rotate the audit key")?;
    let Control::Local(store) = control else {
        anyhow::bail!(
            "the key is rotated in the store itself; run this with the gateway's config, and without TOLLGATE_URL"
        );
    };
    crate::audit::verify::rotate_key(store, super::user()).await?;
    output.show(&serde_json::json!({"rotated": true}), |_| {
        "The audit log is signed with a new key, and a signature by the old one is no longer accepted.".into()
    })
}

/// A page at a time, so that a log of any length fits in memory.
async fn each(
    control: &Control,
    mut filter: Filter,
    mut visit: impl FnMut(&Stored) -> Result<()>,
) -> Result<()> {
    loop {
        let page = control.audit(filter.clone()).await?;
        let Some(last) = page.last() else { return Ok(()) };
        filter.after = Some(last.seq);
        page.iter().try_for_each(&mut visit)?;
    }
}

async fn list(control: &Control, run: Option<String>, output: Output) -> Result<()> {
    if let Some(id) = &run {
        control.run(id).await?;
    }
    let filter = Filter { run, ..Filter::default() };
    if !output.json {
        return each(control, filter, |stored| print(&visible(&line(&stored.parsed())))).await;
    }
    let mut opening = '[';
    each(control, filter, |stored| {
        let record = json_text(&serde_json::to_string(&stored.parsed())?);
        print(&format!("{}{record}", std::mem::replace(&mut opening, ',')))
    })
    .await?;
    print(if opening == '[' { "[]" } else { "]" })
}

fn line(Numbered { seq, record }: &Numbered) -> String {
    let what = match record.kind {
        Kind::Request => record.reason.clone().or(record.verdict.clone()).unwrap_or_default(),
        kind => name_of(&kind),
    };
    let details = [
        record.action.clone(),
        record.status.map(|status| format!("-> {status}")),
        record.verdict.clone().filter(|_| record.kind == Kind::ApprovalDecided),
        record.rule.as_ref().map(|rule| format!("rule={rule}")),
        record.approver.as_ref().map(|approver| format!("by={approver}")),
        record.cost_usd.map(|cost| format!("cost={cost}")),
        record.bytes_sent.map(|bytes| format!("sent={bytes}")),
        record.bytes_received.map(|bytes| format!("received={bytes}")),
        record.message.clone().filter(|_| record.reason.is_none()),
        record.observed.map(|_| "observed".to_owned()),
    ];
    let details: Vec<_> = details.into_iter().flatten().chain(record.flags.iter().map(name_of)).collect();
    format!(
        "{seq:>5}  {}  {:16}  {what:16}  {}",
        record.at,
        record.run.as_deref().unwrap_or("-"),
        details.join("  ")
    )
}
