//! Which of a model's tools do their work by sending a request. A question about that request shows what would
//! leave, so a second one about the tool would add nothing.

use std::collections::BTreeMap;

use super::draft::{only_reads, words_of};
use super::seen::Seen;
use crate::config::agent::MCP_RULE;
use crate::config::values::Verdict;
use crate::policy::action::ToolSource;
use crate::tool::shell::is_shell;

/// A tool with such a word in its name may act on this machine too.
const LOCAL: &str =
    "file files dir directory folder patch code script python sql exec execute eval run command process";
const MAX_TOOLS: usize = 1024;

#[derive(Default)]
pub struct Effects {
    /// For each tool, whether every call of it was followed by a request of its own.
    by_tool: BTreeMap<String, bool>,
    /// The latest reply that had tool calls, and those that may do more than read.
    reply: Option<String>,
    calls: Vec<String>,
    /// How many calls since then a learned policy would ask about, and the names of their tools.
    sent: usize,
    sent_tools: Vec<String>,
}

impl Effects {
    pub fn add(&mut self, seen: &Seen) {
        if seen.verdict == Verdict::Deny && seen.rule.is_some() {
            return;
        }
        let of = |source| seen.tools.iter().map(|tool| &tool.call).filter(move |call| call.source == source);
        for call in of(ToolSource::Model) {
            if seen.request != self.reply || seen.request.is_none() || self.sent > 0 {
                self.close_turn();
                self.reply.clone_from(&seen.request);
            }
            if !only_reads(&call.name) && self.calls.len() < MAX_TOOLS {
                self.calls.push(call.full_name());
            }
        }
        let is_by_flag =
            seen.rule.as_ref().is_none_or(|it| it.starts_with("--allow") || it.starts_with(MCP_RULE));
        let served: Vec<_> = of(ToolSource::Mcp).chain(of(ToolSource::Http)).collect();
        let is_write = seen.is_request
            && !seen.is_model_call
            && !seen.place.method.is_safe()
            && !seen.place.is_unread()
            && !seen.place.is_named_mcp();
        if seen.verdict != Verdict::Allow && !served.is_empty() {
            self.sent += served.len();
            let room = MAX_TOOLS.saturating_sub(self.sent_tools.len());
            self.sent_tools.extend(served.iter().map(|call| call.name.clone()).take(room));
        } else if is_write && seen.tools.is_empty() && (seen.verdict != Verdict::Allow || is_by_flag) {
            self.sent += 1;
        }
    }

    pub fn is_asked_as_request(&self, tool: &str) -> bool {
        let now = self.calls.iter().any(|call| call == tool).then(|| self.was_sent(tool));
        let verdicts = [self.by_tool.get(tool).copied(), now];
        verdicts.contains(&Some(true)) && !verdicts.contains(&Some(false))
    }

    fn was_sent(&self, tool: &str) -> bool {
        let is_local = |tool: &str| {
            is_shell(tool) || words_of(tool).iter().any(|word| LOCAL.split_whitespace().any(|it| it == word))
        };
        let is_served = |name: &String| {
            let server = tool.strip_suffix(name.as_str());
            server.is_some_and(|server| server.is_empty() || server.ends_with(['_', '-', '.']))
        };
        // With fewer requests than calls, nothing tells which of them sent one.
        let senders = self.calls.iter().filter(|call| !is_local(call)).count();
        self.sent_tools.iter().any(is_served) || (!is_local(tool) && self.sent >= senders)
    }

    fn close_turn(&mut self) {
        for tool in &self.calls {
            let was_sent = self.was_sent(tool);
            if self.by_tool.len() < MAX_TOOLS || self.by_tool.contains_key(tool) {
                *self.by_tool.entry(tool.clone()).or_insert(true) &= was_sent;
            }
        }
        self.calls.clear();
        self.sent_tools.clear();
        self.sent = 0;
    }
}
