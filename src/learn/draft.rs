//! The rules that cover a survey. Of what an agent sent, only text of a checked shape gets into one.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::survey::{LeftOut, Requests, Survey, Tally, Tools};
use super::{paths, presets};
use crate::audit::name_of;
use crate::config::environment::Environment;
use crate::config::profile::Profile;
use crate::config::values::Verdict;
use crate::policy::action::ToolSource;

const MAX_TOOL_NAME: usize = 128;

#[derive(Default)]
pub struct Draft {
    pub calls: u64,
    pub presets: Vec<String>,
    /// How many calls each rule of those presets decides.
    pub by_presets: BTreeMap<(String, Verdict), u64>,
    /// In the order in which they must stand.
    pub rules: BTreeMap<Group, Covered>,
    /// Whether a model called any tool.
    pub has_model_tools: bool,
    /// Those that the run used and that no preset brings.
    pub credentials: Vec<String>,
    pub left_out: LeftOut,
}

/// What the calls of one rule have in common.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Group {
    pub is_tool: bool,
    pub purpose: Purpose,
    /// A host, or a tool's source.
    pub subject: String,
    /// None for reads, which share a rule, and for tools.
    pub method: Option<String>,
}

/// The stricter ones come first, since the first match decides.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Purpose {
    WasDenied,
    WasHeld,
    Write,
    UnknownTool,
    Unread,
    Model,
    Mcp,
    Read,
    HarmlessTool,
}

impl Purpose {
    pub fn verdict(self) -> Verdict {
        match self {
            Self::WasDenied => Verdict::Deny,
            Self::WasHeld | Self::Write | Self::UnknownTool => Verdict::Ask,
            Self::Unread | Self::Model | Self::Mcp | Self::Read | Self::HarmlessTool => Verdict::Allow,
        }
    }

    fn kept_from(tally: &Tally) -> Option<Self> {
        match tally.floor() {
            Verdict::Deny => Some(Self::WasDenied),
            Verdict::Ask => Some(Self::WasHeld),
            Verdict::Allow => None,
        }
    }
}

#[derive(Default)]
pub struct Covered {
    pub calls: u64,
    pub methods: BTreeSet<String>,
    /// Paths, or the names of tools.
    pub patterns: BTreeSet<String>,
    /// Paths that got only errors. An agent can make those up, so they lead to no `*`.
    unserved: BTreeSet<String>,
    pub is_internal: bool,
    pub restricted_by: BTreeSet<String>,
    /// One of the calls: a method and URL, and a tool's name.
    pub example: Option<(String, Option<String>)>,
}

pub fn of(mut survey: Survey, env: &Environment) -> Draft {
    let names = presets::fitting(&survey, env);
    let profile = presets::profile_of(&names, env);
    let is_brought =
        |name: &String| profile.iter().flat_map(|all| &all.credentials).any(|key| key.name == *name);
    let mut draft = Draft {
        calls: survey.calls,
        presets: if profile.is_some() { names } else { Vec::new() },
        credentials: survey.credentials.iter().filter(|name| !is_brought(name)).cloned().collect(),
        left_out: std::mem::take(&mut survey.left_out),
        ..Draft::default()
    };
    let mcp = survey.requests.values().filter(|like| like.carries_mcp);
    let mcp: BTreeSet<_> = mcp.map(|like| (like.place.target.authority(), &like.place.path)).collect();
    for like in survey.requests.values() {
        draft.add_requests(
            like,
            mcp.contains(&(like.place.target.authority(), &like.place.path)),
            profile.as_ref(),
        );
    }
    survey.tools.values().for_each(|like| draft.add_tools(like, profile.as_ref()));
    for (_, reads) in draft.rules.iter_mut().filter(|(group, _)| group.purpose == Purpose::Read) {
        reads.patterns = paths::merge_siblings(&reads.patterns);
    }
    draft.rules.values_mut().for_each(Covered::add_unserved);
    draft
}

impl Draft {
    fn add_requests(&mut self, like: &Requests, is_mcp: bool, presets: Option<&Arc<Profile>>) {
        let Requests { place, tally, .. } = like;
        let by_preset = presets.and_then(|presets| presets::deciding_rule(presets, place, None));
        if let Some(rule) = by_preset.filter(|rule| tally.is_met_by(rule) && !place.is_unread()) {
            *self.by_presets.entry((rule.name.clone(), rule.action)).or_default() += tally.calls;
            return;
        }
        let method = place.method.as_str();
        let purpose = Purpose::kept_from(tally).unwrap_or(match method {
            "CONNECT" => Purpose::Unread,
            "GET" | "HEAD" | "OPTIONS" if !like.is_websocket => Purpose::Read,
            "POST" if like.is_model_call => Purpose::Model,
            // An agent can send what looks like a tool call to any URL, so the body alone opens no write.
            "POST" | "DELETE" if is_mcp && (place.is_named_mcp() || like.was_allowed) => Purpose::Mcp,
            _ => Purpose::Write,
        });
        let exact = if purpose == Purpose::Unread { Some(Vec::new()) } else { paths::exactly(&place.path) };
        let is_plain = place.knows_path && method.bytes().all(|byte| byte.is_ascii_uppercase());
        let Some(exact) = exact.filter(|_| is_plain) else {
            return self.left_out.add(
                "no pattern matches just that method and path",
                place.to_string(),
                tally.calls,
            );
        };
        let own_method = (purpose != Purpose::Read).then(|| method.to_owned());
        let group = Group { is_tool: false, purpose, subject: place.target.authority(), method: own_method };
        let covered = self.rules.entry(group).or_default();
        covered.count(tally);
        covered.is_internal |= like.is_internal && purpose != Purpose::WasDenied;
        covered.methods.insert(method.to_owned());
        let example = exact.first().map(|path| (format!("{method} {}{path}", place.target), None));
        covered.example = covered.example.take().or(example);
        // What a rule singled out stays singled out, and does not stop its neighbours.
        let is_general = tally.restricted_by.is_none() && purpose != Purpose::Mcp;
        if is_general && !like.was_served {
            return covered.unserved.extend(exact);
        }
        covered
            .patterns
            .extend(exact.into_iter().map(|path| if is_general { paths::without_ids(&path) } else { path }));
    }

    fn add_tools(&mut self, Tools { call, place, tally }: &Tools, presets: Option<&Arc<Profile>>) {
        let is_models = call.source == ToolSource::Model;
        self.has_model_tools |= is_models;
        let by_preset = presets.and_then(|presets| presets::deciding_rule(presets, place, Some(call)));
        // The rule for a model's other tools stands before the presets, and would hide one that allows.
        let is_reached = |action| !is_models || action != Verdict::Allow;
        if let Some(rule) = by_preset.as_ref().filter(|rule| tally.is_met_by(rule) && is_reached(rule.action))
        {
            *self.by_presets.entry((rule.name.clone(), rule.action)).or_default() += tally.calls;
            return;
        }
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"_-.:/".contains(&byte);
        if !(1..=MAX_TOOL_NAME).contains(&call.name.len()) || !call.name.bytes().all(is_plain) {
            return self.left_out.add("a tool with such a name asks", call.name.clone(), tally.calls);
        }
        // A server names its own tools, so only the agent's are taken at their word.
        let is_harmless = is_models && (by_preset.is_some() || only_reads(&call.name));
        let purpose = Purpose::kept_from(tally).unwrap_or(if is_harmless {
            Purpose::HarmlessTool
        } else {
            Purpose::UnknownTool
        });
        let group = Group { is_tool: true, purpose, subject: name_of(&call.source), method: None };
        let covered = self.rules.entry(group).or_default();
        covered.count(tally);
        covered.patterns.insert(call.name.clone());
        let path = paths::exactly(&place.path).and_then(|all| all.into_iter().next());
        let example =
            path.map(|path| (format!("{} {}{path}", place.method, place.target), Some(call.name.clone())));
        covered.example = covered.example.take().or(example);
    }
}

impl Covered {
    fn add_unserved(&mut self) {
        for path in std::mem::take(&mut self.unserved) {
            if !self.patterns.contains(&paths::without_ids(&path)) {
                self.patterns.insert(path);
            }
        }
    }

    fn count(&mut self, tally: &Tally) {
        self.calls += tally.calls;
        self.restricted_by.extend(tally.restricted_by.clone());
    }
}

/// Whether a name such as `read_file` or `listIssues` says that its tool reads, and says nothing else.
fn only_reads(name: &str) -> bool {
    const READS: [&str; 10] = ["read", "get", "list", "search", "find", "view", "show", "glob", "grep", "ls"];
    const MORE: [&str; 11] =
        ["and", "or", "then", "write", "edit", "replace", "delete", "remove", "run", "exec", "execute"];
    let mut spaced = String::new();
    for (before, c) in [' '].into_iter().chain(name.chars()).zip(name.chars()) {
        spaced.extend((before.is_ascii_lowercase() && c.is_ascii_uppercase()).then_some(' '));
        spaced.push(if c.is_ascii_alphanumeric() { c.to_ascii_lowercase() } else { ' ' });
    }
    let mut words = spaced.split_whitespace();
    words.next().is_some_and(|first| READS.contains(&first)) && !words.any(|word| MORE.contains(&word))
}
