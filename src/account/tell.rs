//! From records to steps.

use std::collections::{HashMap, HashSet};

use serde_json::{Value, json};

use super::repeats::Repeats;
use super::step::{Outcome, Step, StepKind, destination, notes_on, outcome_of};
use super::{Family, Only, Told};
use crate::approval::present::{self, Content, Part, heading};
use crate::audit::arguments::{Kept, Opened};
use crate::audit::{Coverage, Kind, Record, ToolRecord};
use crate::base::text::count;
use crate::tool::call::{ToolCall, ToolSource};
use crate::tool::shell;

/// How many of the requests that a step sums up it lists.
const MAX_LISTED: usize = 20;

/// What requests have in common if one step sums them up.
#[derive(PartialEq, Eq, Hash)]
struct Alike {
    run: String,
    method: String,
    host: String,
    outcome: Outcome,
    notes: Vec<String>,
}

pub(super) struct Teller {
    only: Option<Only>,
    steps: Vec<Step>,
    /// The requests since the last step of another kind: the place of their step, their number, and the first of them.
    folding: HashMap<Alike, (usize, u64, Vec<String>)>,
    /// A request to a model repeats the provider's tools at every turn, so each is told once on a page.
    provider_tools: HashSet<(String, String)>,
    repeats: Repeats,
    replaced: HashSet<i64>,
}

impl Teller {
    pub fn new(only: Option<Only>) -> Self {
        Self {
            only,
            steps: Vec::new(),
            folding: HashMap::new(),
            provider_tools: HashSet::new(),
            repeats: Repeats::default(),
            replaced: HashSet::new(),
        }
    }

    /// For a record before the page, which one on the page may repeat.
    pub fn recall(&mut self, told: &Told) {
        self.repeats.add(told);
    }

    pub fn steps(&self) -> usize {
        self.steps.len()
    }

    pub fn finish(mut self) -> Vec<Step> {
        self.end_folding();
        self.steps.retain(|step| !self.replaced.contains(&step.seq));
        self.steps
    }

    /// What is still waiting or open is left to the summary, since a later page may have its end.
    pub fn add(&mut self, told: Told, family: &Family) {
        let mut repeated = self.repeats.add(&told).into_iter();
        if told.record.as_ref().is_some_and(|record| matches!(record.kind, Kind::Sent | Kind::ApprovalAsked))
        {
            return;
        }
        for mut step in steps_of(&told, family) {
            if let Some(earlier) = repeated.next().flatten() {
                self.replaced.insert(earlier.seq);
                step.replace(earlier);
            }
            if self.only.is_some_and(|only| !step.is_among(only)) {
                continue;
            }
            match &told.record {
                Some(record) if step.kind == StepKind::Request && record.approval.is_none() => {
                    self.fold(step, record);
                }
                Some(record) if step.outcome == Outcome::Allowed && has_only_provider_tools(record) => {
                    let parts = serde_json::to_string(&step.parts).unwrap_or_default();
                    if self.provider_tools.insert((step.run.clone(), step.title.clone() + &parts)) {
                        self.push(step);
                    }
                }
                _ => self.push(step),
            }
        }
    }

    fn push(&mut self, step: Step) {
        self.end_folding();
        self.steps.push(step);
    }

    fn fold(&mut self, step: Step, record: &Record) {
        let Some((method, host)) = destination(record) else { return self.push(step) };
        let method = if record.mcp_method.is_some() { "MCP" } else { method };
        let (run, notes) = (step.run.clone(), step.notes.clone());
        let alike = Alike { run, method: method.into(), host: host.into(), outcome: step.outcome, notes };
        let (place, requests, listed) =
            self.folding.entry(alike).or_insert((self.steps.len(), 0, Vec::new()));
        *requests += 1;
        if listed.len() < MAX_LISTED {
            listed.push(step.title.clone());
        }
        match self.steps.get_mut(*place) {
            Some(first) => first.status = first.status.filter(|status| step.status == Some(*status)),
            None => self.steps.push(step),
        }
    }

    fn end_folding(&mut self) {
        for (Alike { method, host, .. }, (place, requests, mut listed)) in self.folding.drain() {
            let Some(step) = self.steps.get_mut(place).filter(|_| requests > 1) else { continue };
            let rest = requests - listed.len() as u64;
            listed.extend((rest > 0).then(|| format!("and {rest} more")));
            step.title = format!("{requests} {method} requests to {host}");
            let content = Content::Text { text: listed.join("\n") };
            step.parts = vec![Part { title: "Requests".into(), name: String::new(), content }];
        }
    }
}

fn has_only_provider_tools(record: &Record) -> bool {
    !record.tools.is_empty() && record.tools.iter().all(|tool| tool.source == "provider")
}

pub(super) fn steps_of(Told { seq, record, arguments, .. }: &Told, family: &Family) -> Vec<Step> {
    let step = |record: &Record, kind, outcome, title| {
        let run = record.run.clone().unwrap_or_else(|| family.top.clone());
        // A call that was held has its place after the answer, and so its time too.
        let (seq, at, depth) = (*seq, record.held_until.unwrap_or(record.at), family.depth(&run));
        let (notes, parts) = (Vec::new(), Vec::new());
        Step {
            seq,
            at,
            run,
            depth,
            kind,
            outcome,
            title,
            notes,
            status: None,
            approval: None,
            parts,
            replaces: None,
        }
    };
    let Some(record) = record else {
        let title = format!("Record {seq} is damaged; run `tollgate audit verify`");
        return vec![step(&Record::default(), StepKind::Event, Outcome::Failed, title)];
    };
    let approval = record.approval.clone().filter(|_| record.covered_by != Some(Coverage::Grant));
    let call = |kind, title, verdict: Option<&str>, rule: Option<&str>| {
        let outcome = outcome_of(record, verdict);
        let status = record.status.filter(|_| record.reason.is_none() && destination(record).is_some());
        let notes = notes_on(record, outcome, rule);
        Step { notes, status, approval: approval.clone(), ..step(record, kind, outcome, title) }
    };
    let action = record.action.clone().unwrap_or_default();
    match record.kind {
        Kind::Request | Kind::Sent | Kind::ToolCall if !record.tools.is_empty() => {
            let of_tool = |(place, tool): (usize, &ToolRecord)| {
                let kept = if let Opened::Kept(all) = arguments { all.get(place) } else { None };
                let (kind, title) = describe(tool, kept);
                let mut step = call(kind, title, Some(&tool.verdict), tool.rule.as_deref());
                step.parts = kept.map(|kept| present::arguments(&kept.args)).unwrap_or_default();
                step.notes.extend(note_on_arguments(arguments, kept).map(str::to_owned));
                step
            };
            record.tools.iter().enumerate().map(of_tool).collect()
        }
        Kind::ToolCall => {
            vec![call(StepKind::Tool, format!("Tool calls in {action}"), None, None)]
        }
        Kind::Request | Kind::Sent => {
            let title = match (&record.model, &record.mcp_method, action.split_once(' ')) {
                (Some(model), ..) => format!("{action} ({model})"),
                (_, Some(method), Some((_, url))) if !record.is_local() => format!("MCP {method} at {url}"),
                _ => action,
            };
            let step = call(StepKind::Request, title, record.verdict.as_deref(), record.rule.as_deref());
            // One of these lies between any two steps, and the summary counts them.
            let is_routine = record.model.is_some() || record.is_local();
            if is_routine && step.outcome == Outcome::Allowed { Vec::new() } else { vec![step] }
        }
        Kind::ApprovalAsked | Kind::ApprovalVoted | Kind::ApprovalDecided => {
            let answer = answer(record, &heading::short(&action)).map(|(outcome, title, notes)| Step {
                notes,
                approval,
                ..step(record, StepKind::Approval, outcome, title)
            });
            Vec::from_iter(answer)
        }
        _ => {
            Vec::from_iter(event(record, family).map(|it| step(record, StepKind::Event, Outcome::Noted, it)))
        }
    }
}

/// What kind of step a tool call is, and its title.
pub(super) fn describe(tool: &ToolRecord, kept: Option<&Kept>) -> (StepKind, String) {
    let source = serde_json::from_value(Value::from(tool.source.as_str())).unwrap_or(ToolSource::Model);
    let args = kept.map_or_else(|| json!({}), |kept| kept.args.clone());
    let call =
        ToolCall { toolset: tool.toolset.clone(), ..ToolCall::new(&tool.name, source, &tool.server, args) };
    let (name, masked) = (call.full_name(), |text: &str| text.to_owned());
    let edit = heading::editing(&call, &masked);
    let kind = match source {
        ToolSource::Provider => StepKind::Tool,
        _ if shell::is_shell(&call.name) => StepKind::Command,
        _ if heading::is_editor(&call.name) => StepKind::Edit,
        _ => StepKind::Tool,
    };
    let has_script =
        || kind == StepKind::Command && shell::script_of(&call).is_some_and(|it| !it.text.trim().is_empty());
    let title = match source {
        ToolSource::Http if kept.is_none() => format!("Call the tool {name} on {}", call.server),
        ToolSource::Model if edit.is_none() && !has_script() => {
            format!("Call the tool {name}{}", heading::with_arguments(&call.args, &masked))
        }
        _ => heading::of_tool(&call, &masked),
    };
    (kind, title)
}

fn note_on_arguments(arguments: &Opened, kept: Option<&Kept>) -> Option<&'static str> {
    match arguments {
        Opened::NotRecorded => Some("Its arguments were not recorded."),
        Opened::Erased => Some("Its arguments have been erased."),
        Opened::Altered => Some("Its arguments were changed in the store; run `tollgate audit verify`."),
        Opened::Kept(_) => kept?.is_cut.then_some("Its arguments were too long to be kept whole."),
    }
}

fn answer(record: &Record, question: &str) -> Option<(Outcome, String, Vec<String>)> {
    let (by, message) = (record.approver.as_deref().unwrap_or("somebody"), record.message.as_deref());
    let via = record.via.as_ref().map(|via| format!(" ({via})")).unwrap_or_default();
    let (outcome, title, note) = match (record.kind, record.verdict.as_deref(), message) {
        (Kind::ApprovalAsked, ..) => (Outcome::Waiting, "Waiting for a person".into(), None),
        (Kind::ApprovalVoted, ..) => (Outcome::Noted, format!("{by}{via} said yes"), None),
        // Nobody answered this one. Its call has a step of its own, which says what covered it.
        (_, Some("approved"), Some(how)) if how.starts_with("covered by") => return None,
        (_, Some("approved"), Some(how)) if record.via.as_deref() != Some("reload") => {
            (Outcome::Approved, format!("{by}{via} approved {how}"), None)
        }
        (_, Some("approved"), _) => (Outcome::Allowed, "A new policy allowed".into(), None),
        (_, Some("denied"), _) => (Outcome::Denied, format!("{by}{via} denied"), message),
        (_, Some("expired"), _) => (Outcome::Unanswered, "Nobody answered in time".into(), None),
        _ => (Outcome::Unanswered, "The question was withdrawn".into(), message.or(Some("its run ended"))),
    };
    Some((outcome, format!("{title}: {question}"), Vec::from_iter(note.map(|why| format!("Reason: {why}")))))
}

fn event(record: &Record, family: &Family) -> Option<String> {
    let member = family.rows.get(record.run.as_ref()?)?;
    let subject = if member.id == family.top { "The run".into() } else { format!("The child {}", member.id) };
    let (by, message) = (record.approver.as_deref(), record.message.as_deref().unwrap_or_default());
    let (who, action) = (by.unwrap_or("somebody"), record.action.as_deref().unwrap_or_default());
    Some(match record.kind {
        Kind::RunStarted => {
            let open = message.split_once("; ").map(|(_, why)| format!("; {why}")).unwrap_or_default();
            format!(
                "{subject} started under the profile {} with {}{open}",
                member.profile, record.budget_usd?
            )
        }
        Kind::RunEnded => {
            let how = match message {
                "stopped" => format!("was stopped by {who}"),
                "deadline" => "reached its deadline".into(),
                _ => "ended".into(),
            };
            format!("{subject} {how}, having spent {}", member.spent)
        }
        Kind::Marked => format!("Marked {message} by {action}"),
        Kind::ToppedUp => format!("{who} raised the budget {message} to {}", record.budget_usd?),
        Kind::Extended => format!("{who} extended the run {message}"),
        Kind::PortPublished => format!("A port was published: {message}"),
        Kind::ToolWithheld => format!("Withheld, since its definition has changed: {action}"),
        Kind::FilesChanged => {
            let changes = record.changes.as_ref()?;
            let git = if changes.touched_git { ", and git's history or settings" } else { "" };
            format!("It changed {}{git}", count(changes.total(), "file"))
        }
        Kind::ArgumentsErased => format!("{} erased the arguments {message}", by?),
        _ => return None,
    })
}
