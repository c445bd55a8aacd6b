//! Drafts rules for the calls of a survey that the config does not decide. Text from an agent enters a rule only after
//! its shape has been checked.

use std::collections::{BTreeMap, BTreeSet};

use super::config_file::ConfigFile;
use super::coverage::{Coverage, is_from_preset};
use super::paths;
use super::survey::{LeftOut, Requests, Survey, Tools};
use crate::audit::name_of;
use crate::config::agent::MCP_RULE;
use crate::config::profile::Profile;
use crate::config::rule::Rule;
use crate::config::values::Verdict;
use crate::policy::action::{ToolCall, ToolSource};
use crate::policy::matches_host;

const MAX_TOOL_NAME: usize = 128;

#[derive(Default)]
pub struct Draft {
    pub calls: u64,
    /// How many calls each rule of the config and its presets decides.
    pub by_config: BTreeMap<(String, Verdict), u64>,
    /// In the order in which they must stand.
    pub rules: BTreeMap<Group, Covered>,
    /// Whether to ask about a model's other tools, which are allowed by default.
    pub asks_other_tools: bool,
    /// Those that the run used or met, and that the config lacks.
    pub missing_credentials: Vec<String>,
    pub missing_rules: Vec<String>,
    pub left_out: LeftOut,
}

/// What the calls of one rule have in common.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Group {
    pub is_tool: bool,
    pub purpose: Purpose,
    /// A host, or a tool's source.
    pub subject: String,
    /// None for reads, which share a rule, and for tools and TCP.
    pub method: Option<String>,
    pub is_tcp: bool,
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
    /// The question is asked about the request that it sends.
    SendingTool,
}

impl Purpose {
    pub fn verdict(self) -> Verdict {
        match self {
            Self::WasDenied => Verdict::Deny,
            Self::WasHeld | Self::Write | Self::UnknownTool => Verdict::Ask,
            Self::Unread | Self::Model | Self::Mcp | Self::Read | Self::HarmlessTool | Self::SendingTool => {
                Verdict::Allow
            }
        }
    }

    /// If a rule denied only some of a group of similar calls, it read something unrecorded, so all of them stay
    /// denied.
    fn kept_from(coverage: &Coverage) -> Option<Self> {
        let (verdict, _) = coverage.floor.as_ref()?;
        Some(if *verdict == Verdict::Deny { Self::WasDenied } else { Self::WasHeld })
    }
}

#[derive(Default)]
pub struct Covered {
    pub calls: u64,
    pub methods: BTreeSet<String>,
    /// Paths, or the names of tools.
    pub patterns: BTreeSet<String>,
    /// Paths that must not be generalised to a `*`, such as those that got only errors: an agent can make those up.
    exact: BTreeSet<String>,
    pub is_internal: bool,
    pub restricted_by: BTreeSet<String>,
    /// One of the calls: a method and URL, and a tool call.
    pub example: Option<(String, Option<ToolCall>)>,
}

pub fn of(survey: &Survey, file: &ConfigFile) -> Draft {
    let ConfigFile { config, profile, .. } = file;
    let lacks_credential = |name: &&String| config.credentials().all(|key| key.name != **name);
    let lacks_rule = |name: &&String| {
        let mut rules = config.profiles.values().flat_map(|profile| &profile.rules);
        !name.starts_with("--allow") && !name.starts_with(MCP_RULE) && rules.all(|rule| rule.name != **name)
    };
    let mut draft = Draft {
        calls: survey.calls,
        asks_other_tools: survey.tools.values().any(|like| like.call.source == ToolSource::Model)
            && !profile
                .rules
                .iter()
                .any(|rule| !is_from_preset(profile, rule) && takes_all_model_tools(rule)),
        missing_credentials: survey.credentials.iter().filter(lacks_credential).cloned().collect(),
        missing_rules: survey.rules.iter().filter(lacks_rule).cloned().collect(),
        left_out: survey.left_out.clone(),
        ..Draft::default()
    };
    let mcp = survey.requests.values().filter(|like| like.carries_mcp);
    let mcp: BTreeSet<_> = mcp.map(|like| (like.place.target.authority(), &like.place.path)).collect();
    for like in survey.requests.values() {
        let coverage = Coverage::of(config, profile, &like.place, None, &like.tally);
        let is_mcp = mcp.contains(&(like.place.target.authority(), &like.place.path));
        draft.add_requests(like, &coverage, is_mcp, profile);
    }
    for like in survey.tools.values() {
        draft.add_tools(
            like,
            Coverage::of(config, profile, &like.place, Some(&like.call), &like.tally),
            profile,
            survey.effects.is_asked_as_request(&like.call.full_name()),
        );
    }
    for (_, reads) in draft.rules.iter_mut().filter(|(group, _)| group.purpose == Purpose::Read) {
        reads.patterns = paths::merge_siblings(&reads.patterns);
    }
    draft.rules.values_mut().for_each(Covered::add_exact);
    draft
}

pub const MODEL_TOOLS: &str = "tool.source == \"model\"";

fn takes_all_model_tools(rule: &Rule) -> bool {
    let is_scoped = rule.host.is_some() || rule.method.is_some() || rule.path.is_some();
    rule.tool.iter().flat_map(|names| names.iter()).any(|name| name.text() == "*")
        && !is_scoped
        && !rule.always
        && rule
            .when
            .as_ref()
            .is_none_or(|when| when.mentions(MODEL_TOOLS) && when.fields() == ["tool.source"])
}

impl Draft {
    fn count(&mut self, coverage: &Coverage) {
        for (rule, calls) in &coverage.by_config {
            *self.by_config.entry((rule.name.clone(), rule.action)).or_default() += calls;
        }
    }

    fn add_requests(&mut self, like: &Requests, coverage: &Coverage, is_mcp: bool, profile: &Profile) {
        self.count(coverage);
        if coverage.open == 0 {
            return;
        }
        let place = &like.place;
        let method = place.method.as_str();
        let purpose = Purpose::kept_from(coverage).unwrap_or(match method {
            "CONNECT" => Purpose::Unread,
            "GET" | "HEAD" | "OPTIONS" if !like.is_websocket => Purpose::Read,
            "POST" if like.is_model_call => Purpose::Model,
            // An agent can send what looks like a tool call to any URL, so the body alone opens no write.
            "POST" | "DELETE" if is_mcp && (place.is_named_mcp() || like.was_allowed) => Purpose::Mcp,
            _ => Purpose::Write,
        });
        if place.is_tcp {
            let subject = place.target.host_and_port();
            let group = Group { is_tool: false, purpose, subject, method: None, is_tcp: true };
            let covered = self.rules.entry(group).or_default();
            covered.count(coverage);
            covered.is_internal |= like.is_internal && purpose != Purpose::WasDenied;
            covered.example = Some((place.to_string(), None));
            return;
        }
        let exact = if purpose == Purpose::Unread { Some(Vec::new()) } else { paths::exactly(&place.path) };
        let is_plain = place.knows_path && method.bytes().all(|byte| byte.is_ascii_uppercase());
        let Some(exact) = exact.filter(|_| is_plain) else {
            return self.left_out.add(
                "no pattern matches just that method and path",
                place.to_string(),
                coverage.open,
            );
        };
        let own_method = (purpose != Purpose::Read).then(|| method.to_owned());
        let group = Group {
            is_tool: false,
            purpose,
            subject: place.target.authority(),
            method: own_method,
            is_tcp: false,
        };
        let covered = self.rules.entry(group).or_default();
        covered.count(coverage);
        covered.is_internal |= like.is_internal && purpose != Purpose::WasDenied;
        covered.methods.insert(method.to_owned());
        let example = exact.first().map(|path| (format!("{method} {}{path}", place.target), None));
        covered.example = covered.example.take().or(example);
        // A call that had a specific rule keeps an exact pattern, and does not prevent generalising its siblings.
        let is_general = coverage.floor.is_none() && purpose != Purpose::Mcp;
        // A `*` could take in what a preset restricts, since its rules come later.
        let could_hide = |rule: &Rule| {
            let restricts = rule.action != Verdict::Allow && !rule.always && rule.tool.is_none();
            restricts && matches_host(rule, &place.target) && is_from_preset(profile, rule)
        };
        if is_general && (!like.was_served || profile.rules.iter().any(|rule| could_hide(rule))) {
            return covered.exact.extend(exact);
        }
        covered
            .patterns
            .extend(exact.into_iter().map(|path| if is_general { paths::without_ids(&path) } else { path }));
    }

    fn add_tools(
        &mut self,
        Tools { call, place, .. }: &Tools,
        mut coverage: Coverage,
        profile: &Profile,
        sends_request: bool,
    ) {
        let (is_models, name) = (call.source == ToolSource::Model, call.full_name());
        // The rule for a model's other tools stands before the presets, and would hide one that allows.
        let is_hidden = |rule: &Rule| rule.action == Verdict::Allow && is_from_preset(profile, rule);
        let hidden = coverage
            .by_config
            .extract_if(.., |(rule, _)| is_models && self.asks_other_tools && is_hidden(rule));
        let allowed_by_preset: u64 = hidden.map(|(_, calls)| calls).sum();
        coverage.open += allowed_by_preset;
        self.count(&coverage);
        if coverage.open == 0 {
            return;
        }
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"_-.:/".contains(&byte);
        if !(1..=MAX_TOOL_NAME).contains(&name.len()) || !name.bytes().all(is_plain) {
            return self.left_out.add("a tool with such a name asks", name, coverage.open);
        }
        // Names are trusted only for the agent's own tools, since a server can name its tools as it likes.
        let is_harmless = is_models && (allowed_by_preset > 0 || only_reads(&call.name));
        let purpose = Purpose::kept_from(&coverage).unwrap_or(if is_harmless {
            Purpose::HarmlessTool
        } else if is_models && sends_request {
            Purpose::SendingTool
        } else {
            Purpose::UnknownTool
        });
        let group =
            Group { is_tool: true, purpose, subject: name_of(&call.source), method: None, is_tcp: false };
        let covered = self.rules.entry(group).or_default();
        covered.count(&coverage);
        covered.patterns.insert(name);
        let path = paths::exactly(&place.path).and_then(|all| all.into_iter().next());
        let example =
            path.map(|path| (format!("{} {}{path}", place.method, place.target), Some(call.clone())));
        covered.example = covered.example.take().or(example);
    }
}

impl Covered {
    fn add_exact(&mut self) {
        for path in std::mem::take(&mut self.exact) {
            if !self.patterns.contains(&paths::without_ids(&path)) {
                self.patterns.insert(path);
            }
        }
    }

    fn count(&mut self, coverage: &Coverage) {
        self.calls += coverage.open;
        self.restricted_by.extend(coverage.floor.iter().map(|(_, rule)| rule.clone()));
    }
}

/// Whether a name such as `read_file` or `listIssues` says that its tool reads, and says nothing else.
pub fn only_reads(name: &str) -> bool {
    const READS: [&str; 10] = ["read", "get", "list", "search", "find", "view", "show", "glob", "grep", "ls"];
    const MORE: [&str; 11] =
        ["and", "or", "then", "write", "edit", "replace", "delete", "remove", "run", "exec", "execute"];
    let words = words_of(name);
    let mut words = words.iter().map(String::as_str);
    words.next().is_some_and(|first| READS.contains(&first)) && !words.any(|word| MORE.contains(&word))
}

/// In lower case.
pub fn words_of(name: &str) -> Vec<String> {
    let mut spaced = String::new();
    for (before, c) in [' '].into_iter().chain(name.chars()).zip(name.chars()) {
        spaced.extend((before.is_ascii_lowercase() && c.is_ascii_uppercase()).then_some(' '));
        spaced.push(if c.is_ascii_alphanumeric() { c.to_ascii_lowercase() } else { ' ' });
    }
    spaced.split_whitespace().map(str::to_owned).collect()
}
