//! `tollgate log` and `tollgate audit erase`.

use anyhow::Result;

use super::colour::{self, Label};
use super::output::{Output, json_text, print, table};
use crate::account::{Only, Outcome, Step, Summary, Usage, Wanted};
use crate::approval::present::{Content, Part};
use crate::audit::name_of;
use crate::base::clock::{Timestamp, roughly};
use crate::base::money::Money;
use crate::base::text::{count, shorten, visible, visible_lines};
use crate::config::values::Span;
use crate::control::Control;
use crate::control::account::Erasure;
use crate::run::status::RunStatus;

/// Of one step's arguments, without `--full`.
const MAX_LINES: usize = 30;
const MAX_LINE: usize = 1000;
/// The width of the time and the outcome.
const MARGIN: usize = 22;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  tollgate log last\n  tollgate log last --only refused")]
pub struct Args {
    /// The run's id, or `last`
    run: String,
    /// Only the steps of this kind
    #[arg(long, value_enum, value_name = "KIND")]
    only: Option<Only>,
    /// Show long arguments whole
    #[arg(long)]
    full: bool,
}

#[derive(clap::Args)]
#[group(required = true, multiple = true)]
pub struct EraseArgs {
    /// Those of this run and its children
    #[arg(long, value_name = "ID")]
    run: Option<String>,
    /// Those of calls that were made longer ago than this, such as 30d
    #[arg(long, value_name = "DURATION")]
    older_than: Option<Span>,
}

pub async fn erase(
    EraseArgs { run, older_than }: EraseArgs,
    control: &Control,
    output: Output,
) -> Result<u8> {
    super::outside_run("erase what it did")?;
    let run = match run {
        Some(id) => Some(super::last::resolve(id, control).await?),
        None => None,
    };
    let erased = control.erase_arguments(Erasure { run, older_than, by: Some(super::user()) }).await?;
    output.show(&erased, |erased| format!("Erased the arguments of {}.", count(erased.records, "record")))
}

/// A page at a time, so that a run of any length fits in memory.
pub async fn log(args: Args, control: &Control, output: Output) -> Result<u8> {
    let run = control.run(&super::last::resolve(args.run, control).await?).await?;
    let summary = control.account_summary(&run.id).await?;
    let in_colour = colour::suits(&std::io::stdout());
    let mut printer = Printer { is_full: args.full, in_colour, day: day_of(run.created_at) };
    if output.json {
        let (run, summary) = (serde_json::to_string(&run)?, serde_json::to_string(&summary)?);
        print(&json_text(&format!("{{\"run\":{run},\n\"summary\":{summary},\n\"steps\":[")))?;
    } else {
        print(&format!("{}\n{}", visible(&heading(&run)), description(&run)))?;
    }
    let (mut wanted, mut comma) = (Wanted { only: args.only, limit: Some(u32::MAX), after: 0 }, "");
    let mut page = control.account(&run.id, &wanted).await?;
    loop {
        // One page ahead, as a step there can replace one here.
        wanted.after = page.last;
        let next = if page.has_more { Some(control.account(&run.id, &wanted).await?) } else { None };
        let replaced: Vec<_> =
            next.iter().flat_map(|next| &next.steps).filter_map(|step| step.replaces).collect();
        for step in page.steps.iter().filter(|step| !replaced.contains(&step.seq)) {
            match output.json {
                true => print(&json_text(&(comma.to_owned() + &serde_json::to_string(step)?)))?,
                false => printer.step(step)?,
            }
            comma = ",";
        }
        let Some(next) = next else { break };
        page = next;
    }
    if output.json {
        print("]}")?;
    } else if args.only.is_none() {
        summary.unfinished.iter().try_for_each(|step| printer.step(step))?;
        print(totals(&run, &summary).trim_end())?;
    }
    Ok(0)
}

fn heading(run: &RunStatus) -> String {
    let command = run.command.as_ref().map(|command| format!("{command}, ")).unwrap_or_default();
    let length = match run.ended_at {
        Some(end) => format!("ran for {}", roughly(end.since(run.created_at))),
        None => "is still running".into(),
    };
    let parent = run.parent.as_ref().map(|parent| format!(" It is a child of {parent}.")).unwrap_or_default();
    let day = day_of(run.created_at);
    format!(
        "{} ({command}owner {}) started on {day} and {length}.{parent} Times are in UTC.",
        run.id, run.owner
    )
}

fn description(run: &RunStatus) -> String {
    let labels = Some(super::runs::labels(run)).filter(|labels| !labels.is_empty());
    let facts = [("command", run.command_line.clone()), ("project", run.project.clone()), ("labels", labels)];
    table(facts.into_iter().filter_map(|(name, value)| Some([name.to_owned(), value?])))
}

fn day_of(time: Timestamp) -> String {
    time.to_string().chars().take("2030-01-31".len()).collect()
}

struct Printer {
    is_full: bool,
    in_colour: bool,
    day: String,
}

impl Printer {
    /// Every line of the arguments stands behind a bar, so that it cannot pass for one of Tollgate's own.
    fn step(&mut self, step: &Step) -> Result<()> {
        // A call that ends after midnight has the time of its start, so the day can go back. A damaged record has no time.
        if day_of(step.at) != self.day && step.at != Timestamp::default() {
            self.day = day_of(step.at);
            print(&self.day)?;
        }
        let time: String = step.at.to_string().chars().skip("2030-01-31T".len()).take(8).collect();
        let indent = "  ".repeat(step.depth);
        let is_named = step.depth == 0 || step.title.starts_with(&format!("The child {}", step.run));
        let child = if is_named { String::new() } else { format!("[{}] ", step.run) };
        // A run of spaces could push the rest to a new row, where it would look like a step.
        let title = step.title.split(' ').filter(|word| !word.is_empty()).collect::<Vec<_>>().join(" ");
        print(&format!(
            "{time}  {}",
            label(step.outcome).before(&format!("{indent}{child}{title}"), self.in_colour)
        ))?;
        let margin = " ".repeat(MARGIN) + &indent;
        step.notes.iter().try_for_each(|note| print(&format!("{margin}{}", visible(note))))?;
        let lines: Vec<_> = step.parts.iter().flat_map(|part| lines_of(part, &title)).collect();
        let (most, longest) = if self.is_full { (usize::MAX, usize::MAX) } else { (MAX_LINES, MAX_LINE) };
        for line in lines.iter().take(most) {
            print(format!("{margin}| {}", visible_lines(&shorten(line, longest))).trim_end())?;
        }
        if lines.len() > most || lines.iter().any(|line| line.chars().count() > longest) {
            print(&format!("{margin}There is more, which --full shows."))?;
        }
        Ok(())
    }
}

fn label(outcome: Outcome) -> Label {
    match outcome {
        Outcome::Allowed | Outcome::Noted => Label::Plain("            "),
        Outcome::Approved => Label::Good("approved    "),
        Outcome::Granted => Label::Good("granted     "),
        Outcome::WouldAsk => Label::Doubtful("would ask   "),
        Outcome::WouldDeny => Label::Doubtful("would deny  "),
        Outcome::Unanswered => Label::Doubtful("unanswered  "),
        Outcome::Waiting => Label::Doubtful("waiting     "),
        Outcome::Open => Label::Doubtful("open        "),
        Outcome::Refused => Label::Bad("refused     "),
        Outcome::Denied => Label::Bad("denied      "),
        Outcome::Failed => Label::Bad("failed      "),
    }
}

/// Without what the title has said already.
fn lines_of(Part { name, content, .. }: &Part, title: &str) -> Vec<String> {
    let split = |text: &str| Vec::from_iter(text.trim_end_matches('\n').split('\n').map(str::to_owned));
    match content {
        Content::Script { text } if title.starts_with(&format!("Run `{}`", text.trim())) => Vec::new(),
        Content::Script { text } => split(text),
        Content::Diff { text } => {
            text.split('\n').map(|line| line.strip_prefix('@').unwrap_or(line).to_owned()).collect()
        }
        Content::Text { text } if name.is_empty() => split(text),
        Content::Text { text } => [format!("{}:", visible(name))]
            .into_iter()
            .chain(split(text).iter().map(|line| format!("  {line}")))
            .collect(),
        Content::Fields { fields } => {
            let is_told = |name: &str, value: &str| {
                let forms = [
                    format!("\"{name}\":\"{value}\""),
                    format!("\"{name}\":{value},"),
                    format!("\"{name}\":{value}}}"),
                ];
                forms.iter().any(|form| title.contains(form))
                    || (name.to_lowercase().ends_with("path") && title.split(' ').any(|word| word == value))
            };
            let untold = fields.iter().filter(|(name, value)| !is_told(name, value));
            untold.map(|(name, value)| visible(&format!("{name}: {value}")).into_owned()).collect()
        }
    }
}

fn totals(run: &RunStatus, Summary { counts, hosts, models, children, changes, .. }: &Summary) -> String {
    let section = |title: &str, rows: String| match rows.is_empty() {
        true => String::new(),
        false => format!("\n{title}\n") + &rows.lines().map(|row| format!("  {row}\n")).collect::<String>(),
    };
    let some = |number: u64, what: &str| (number > 0).then(|| format!("{number} {what}"));
    let troubles = |refused, failed| {
        Vec::from_iter([some(refused, "refused"), some(failed, "failed")].into_iter().flatten()).join(", ")
    };
    let amount = |cost: Money, notional: Money| match (cost > Money::ZERO, notional > Money::ZERO) {
        (false, true) => format!("{notional} at API prices"),
        (false, false) => String::new(),
        (true, _) => cost.to_string(),
    };
    let usage = |rows: &[Usage], noun: &str| {
        table(rows.iter().map(|row| {
            let (cost, troubles) =
                (amount(row.cost_usd, row.notional_usd), troubles(row.refused, row.failed));
            [row.name.clone(), count(row.requests, noun), cost, troubles]
        }))
    };
    let mut text =
        section("Requests by host", usage(hosts, "request")) + &section("Models", usage(models, "call"));
    let children = children.iter().map(|child| {
        let id = "  ".repeat(child.depth.saturating_sub(1)) + &child.id;
        [id, format!("profile {}", child.profile), child.spent_usd.to_string()]
    });
    text += &section("Child runs", table(children));
    if let Some(changes) = changes {
        let mut rows = table(changes.files.iter().map(|file| [name_of(&file.change), file.path.clone()]));
        rows.extend((changes.unlisted > 0).then(|| format!("and {} more\n", changes.unlisted)));
        rows.extend(changes.touched_git.then_some("git's history or settings changed\n"));
        text += &section("Files", rows);
    }
    let done = [
        count(counts.commands, "command"),
        count(counts.edits, "edit"),
        count(counts.other_tools, "other tool call"),
        count(counts.requests, "request"),
    ];
    let ends = [
        (counts.refused, "refused"),
        (counts.routine, "kept back as usual"),
        (counts.failed, "failed"),
        (counts.approved, "approved"),
        (counts.granted, "under a grant"),
    ];
    let ends = Vec::from_iter(ends.into_iter().filter_map(|(number, what)| some(number, what))).join(", ");
    let ends = if ends.is_empty() { ends } else { format!("; {ends}") };
    let notional = match run.notional_usd > Money::ZERO {
        true => format!(" Its calls on a subscription would have cost {}.", run.notional_usd),
        false => String::new(),
    };
    format!("{text}\n{}{ends}.\nIt spent {} of {}.{notional}", done.join(", "), run.spent_usd, run.budget_usd)
}
