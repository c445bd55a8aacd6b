//! One tool call can be on record twice: in the model's reply, and as the MCP call that the agent makes of it. The
//! second says where it went and how it ended, so it takes the place of the first.

use std::collections::VecDeque;

use super::Told;
use super::step::{Outcome, StepKind, notes_on, outcome_of};
use super::tell::describe;
use crate::audit::arguments::Opened;
use crate::audit::{Kind, Record, ToolRecord};
use crate::base::crypto::{Hash, hash};
use crate::base::json::canonical;

/// How many records of a run and its descendants can lie between the two.
pub const REACH: usize = 250;

/// A call in a reply that was handed to the agent.
pub struct Handed {
    pub seq: i64,
    pub tool: ToolRecord,
    pub outcome: Outcome,
    pub notes: Vec<String>,
    pub approval: Option<String>,
    run: Option<String>,
    /// None if they are not kept.
    arguments: Option<Hash>,
    /// How many records came before it.
    place: usize,
}

/// Is given each record in order.
#[derive(Default)]
pub struct Repeats {
    handed: VecDeque<Handed>,
    seen: usize,
}

impl Repeats {
    /// For each tool call of the record, the call in a reply that it carries out.
    pub fn add(&mut self, told: &Told) -> Vec<Option<Handed>> {
        self.seen += 1;
        self.handed.retain(|handed| handed.place + REACH >= self.seen);
        let Some(record) = &told.record else { return Vec::new() };
        match (record.kind, record.tools.as_slice()) {
            (Kind::ToolCall, [tool]) if tool.source == "model" => {
                self.handed.extend(Handed::of(told, record, tool, self.seen));
                Vec::new()
            }
            (Kind::Request, tools) => {
                tools.iter().enumerate().map(|(index, tool)| self.take(told, record, tool, index)).collect()
            }
            _ => Vec::new(),
        }
    }

    fn take(&mut self, told: &Told, record: &Record, tool: &ToolRecord, index: usize) -> Option<Handed> {
        let arguments = (tool.source == "mcp").then(|| digest(told, index))?;
        let is_same = |handed: &Handed| {
            handed.run == record.run
                && handed.arguments == arguments
                && is_named(&handed.tool.name, &tool.name)
                && may_replace(&handed.tool, record, tool)
        };
        self.handed.remove(self.handed.iter().position(is_same)?)
    }
}

impl Handed {
    /// None if the agent did not get it.
    fn of(told: &Told, record: &Record, tool: &ToolRecord, place: usize) -> Option<Self> {
        let outcome = outcome_of(record, Some(&tool.verdict));
        outcome.has_passed().then(|| Self {
            seq: told.seq,
            tool: tool.clone(),
            outcome,
            notes: notes_on(record, outcome, tool.rule.as_deref()),
            approval: record.approval.clone().filter(|_| outcome != Outcome::Granted),
            run: record.run.clone(),
            arguments: digest(told, 0),
            place,
        })
    }
}

pub fn has_mcp_call(record: &Record) -> bool {
    record.tools.iter().any(|tool| tool.source == "mcp")
}

fn digest(told: &Told, index: usize) -> Option<Hash> {
    let Opened::Kept(all) = &told.arguments else { return None };
    Some(hash([canonical(&all.get(index)?.args).as_bytes()]))
}

/// The agent may have run a command or made an edit itself, and then sent an MCP call of the same name. That must not
/// make it look refused, or like another kind of step.
fn may_replace(in_reply: &ToolRecord, record: &Record, tool: &ToolRecord) -> bool {
    let kind = describe(in_reply, None).0;
    kind == StepKind::Tool
        || (kind == describe(tool, None).0 && outcome_of(record, Some(&tool.verdict)).has_passed())
}

/// Frameworks offer an MCP tool to a model under its own name, or after their name for its server.
fn is_named(for_model: &str, tool: &str) -> bool {
    for_model.strip_suffix(tool).is_some_and(|prefix| prefix.is_empty() || prefix.ends_with(['_', '-', '.']))
}
