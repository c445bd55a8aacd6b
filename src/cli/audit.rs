//! `tollgate audit`.

use anyhow::Result;

use super::output::{Output, json_text, print};
use crate::audit::query::{Filter, MAX_PAGE, Numbered, Stored};
use crate::audit::{Kind, name_of};
use crate::base::clock::{Timestamp, parse_time};
use crate::base::text::{count, visible};
use crate::control::Control;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the records, oldest first
    #[command(
        after_help = "Example:\n  tollgate audit list --host api.github.com --verdict deny --since 24h --limit 20"
    )]
    List(Box<List>),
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

#[derive(clap::Args)]
pub struct List {
    /// Only those of this run
    #[arg(long, value_name = "ID")]
    run: Option<String>,
    /// Only those about this host
    #[arg(long, value_name = "HOST[:PORT]")]
    host: Option<String>,
    /// Only the calls of this tool
    #[arg(long, value_name = "NAME")]
    tool: Option<String>,
    /// Only those with this verdict on a call, or this end of an approval
    #[arg(long, value_parser = ["allow", "ask", "deny", "approved", "denied", "expired", "void"])]
    verdict: Option<String>,
    /// Only the refusals with this code, such as budget_exhausted, or `any`
    #[arg(long, value_name = "CODE")]
    reason: Option<String>,
    /// Only what this person decided or did
    #[arg(long, value_name = "NAME")]
    approver: Option<String>,
    /// Only those of this kind, such as approval_decided
    #[arg(long)]
    kind: Option<String>,
    /// Only those since then: 2030-01-31, 2030-01-31T08:00:00Z, or 2h for two hours ago
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    since: Option<Timestamp>,
    /// Only those before then
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    until: Option<Timestamp>,
    /// Only those that contain this text
    #[arg(long, value_name = "TEXT")]
    search: Option<String>,
    /// Only those with a lower number, to page back
    #[arg(long, value_name = "SEQ")]
    before: Option<i64>,
    /// Only the newest so many
    #[arg(long, value_name = "N")]
    limit: Option<u32>,
}

pub async fn execute(command: Command, control: &Control, output: Output) -> Result<u8> {
    match command {
        Command::List(args) => list(*args, control, output).await?,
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
        // On a busy log, an empty page may never come.
        if page.len() < MAX_PAGE as usize {
            return Ok(());
        }
    }
}

/// Narrows the filter to the numbers of its newest `count` records.
async fn keep_newest(control: &Control, filter: &mut Filter, mut count: u32) -> Result<()> {
    let (mut backwards, mut numbers) = (Filter { newest_first: true, ..filter.clone() }, None);
    while count > 0 {
        let limit = count.min(MAX_PAGE);
        let page = control.audit(Filter { limit: Some(limit), ..backwards.clone() }).await?;
        let Some((newest, oldest)) = page.first().zip(page.last()) else { break };
        numbers.get_or_insert((oldest.seq, newest.seq)).0 = oldest.seq;
        (backwards.before, count) = (Some(oldest.seq), count - limit);
    }
    let (oldest, newest): (i64, i64) = numbers.unwrap_or((0, -1));
    (filter.after, filter.before) = (Some(oldest.saturating_sub(1)), Some(newest.saturating_add(1)));
    Ok(())
}

async fn list(args: List, control: &Control, output: Output) -> Result<()> {
    let List { run, host, tool, verdict, reason, approver, kind, since, until, search, before, limit } = args;
    let mut filter = Filter {
        host,
        tool,
        verdict,
        reason,
        approver,
        kind,
        since,
        until,
        search,
        before,
        ..Filter::default()
    };
    if let Some(id) = run {
        filter.run = Some(control.run(&super::last::resolve(id, control).await?).await?.id);
    }
    if let Some(count) = limit {
        keep_newest(control, &mut filter, count).await?;
    }
    if !output.json {
        let mut is_empty = true;
        each(control, filter, |stored| {
            is_empty = false;
            print(&visible(&line(&stored.parsed())))
        })
        .await?;
        if is_empty {
            tracing::info!("no record matches");
        }
        return Ok(());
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
        kind @ Kind::ToolCall => record.reason.clone().unwrap_or_else(|| name_of(&kind)),
        kind => name_of(&kind),
    };
    // The action of a call in a reply names its tool already.
    let tools: Vec<_> = record.tools.iter().map(|tool| tool.name.as_str()).collect();
    let names_tools = record.kind != Kind::ToolCall && !tools.is_empty();
    let details = [
        record.action.clone(),
        names_tools.then(|| format!("tool={}", tools.join(","))),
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
