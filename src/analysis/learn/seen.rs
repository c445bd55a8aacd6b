//! A call as far as its audit record tells.

use http::{HeaderMap, Method};
use serde_json::Value;

use crate::audit::query::Numbered;
use crate::audit::{Flag, Kind, ToolRecord};
use crate::base::refusal::Reason;
use crate::base::target::Target;
use crate::config::values::Verdict;
use crate::policy::action::{Request, ToolCall};
use crate::proxy::protocol::self_service;

/// What a record's text ends in where it was cut short.
const CUT: char = '…';

pub struct Seen {
    pub seq: i64,
    /// Its run's profile, then those of the run's ancestors.
    pub profiles: Vec<String>,
    /// The request, or the one whose reply held the tool call.
    pub place: SeenRequest,
    /// False for a tool call in a reply or over stdio.
    pub is_request: bool,
    pub tools: Vec<SeenTool>,
    /// The id of the request, or of the one whose reply held the tool call.
    pub request: Option<String>,
    /// On the request and its tool calls together.
    pub verdict: Verdict,
    pub rule: Option<String>,
    pub reason: Option<String>,
    pub is_model_call: bool,
    pub is_websocket: bool,
    /// Whether it got an error, from the server or from Tollgate.
    pub has_failed: bool,
    pub credential: Option<String>,
}

pub struct SeenTool {
    /// With no arguments.
    pub call: ToolCall,
    pub verdict: Verdict,
    pub rule: Option<String>,
}

#[derive(Clone)]
pub struct SeenRequest {
    pub method: Method,
    pub target: Target,
    pub path: String,
    pub query: Option<String>,
    /// Whether the record has all of it: nothing was masked or cut off.
    pub knows_path: bool,
    pub knows_query: bool,
    pub is_tcp: bool,
}

impl Seen {
    /// None for a record of anything but a call that the policy judged.
    pub fn of(Numbered { seq, record }: Numbered, profiles: &[String]) -> Option<Self> {
        let verdict: Verdict = record.verdict.as_deref()?.parse().ok()?;
        let is_policys = |reason: &String| {
            [Reason::PolicyDenied, Reason::InternalAddress].iter().any(|own| own.code() == reason)
        };
        let was_judged = match verdict {
            // The default never allows a request, so one allowed without a rule was a request to Tollgate itself.
            Verdict::Allow => record.rule.is_some() || !record.tools.is_empty(),
            Verdict::Ask => true,
            Verdict::Deny => {
                record.flags.contains(&Flag::Observed) || record.reason.as_ref().is_some_and(is_policys)
            }
        };
        let place = match record.kind {
            _ if !was_judged => return None,
            Kind::Request => SeenRequest::parse(record.action.as_deref()?).or_else(|| {
                SeenRequest::parse("POST http://tollgate.internal/mcp/").filter(|_| !record.tools.is_empty())
            })?,
            Kind::ToolCall => {
                SeenRequest { knows_query: false, ..SeenRequest::parse(record.reply_to.as_deref()?)? }
            }
            _ => return None,
        };
        Some(Self {
            seq,
            profiles: profiles.to_vec(),
            is_request: record.kind == Kind::Request && !self_service::is_for_us(&place.target),
            place,
            tools: record.tools.into_iter().map(SeenTool::of).collect::<Option<_>>()?,
            request: record.request,
            verdict,
            rule: record.rule,
            reason: record.reason,
            is_model_call: record.model.is_some(),
            is_websocket: record.status == Some(101),
            has_failed: record.status.is_some_and(|status| status >= 400),
            credential: record.credential,
        })
    }

    /// For a person, without the query.
    pub fn describe(&self) -> String {
        let tool = |tool: &SeenTool| format!("the tool {} on {}", tool.call.full_name(), tool.call.server);
        let request = self.is_request.then(|| self.place.to_string());
        Vec::from_iter(request.into_iter().chain(self.tools.iter().map(tool))).join(", ")
    }
}

impl SeenTool {
    fn of(ToolRecord { name, toolset, source, server, rule, verdict }: ToolRecord) -> Option<Self> {
        let source = serde_json::from_value(source.into()).ok()?;
        Some(Self {
            call: ToolCall { name, toolset, source, server, args: Value::Null },
            verdict: verdict.parse().ok()?,
            rule,
        })
    }

    pub fn knows_name(&self) -> bool {
        !self.call.name.ends_with(CUT) && !self.call.toolset.as_ref().is_some_and(|name| name.ends_with(CUT))
    }
}

impl SeenRequest {
    /// By hand, since what was masked or cut is no longer a URL.
    fn parse(action: &str) -> Option<Self> {
        let (method, url) = action.split_once(' ')?;
        let (scheme, rest) = url.split_once("://")?;
        let (rest, query) = rest.split_once('?').map_or((rest, None), |(rest, query)| (rest, Some(query)));
        let (authority, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
        let is_whole = |text: &str| !text.ends_with(CUT) && !text.contains(' ') && !text.contains("***");
        Some(Self {
            method: method.parse().ok()?,
            target: Target::parse(authority, scheme == "https").ok()?,
            path: path.to_owned(),
            query: query.map(str::to_owned),
            knows_path: is_whole(path),
            knows_query: is_whole(query.unwrap_or(path)),
            is_tcp: scheme == "tcp",
        })
    }

    /// A connection that was passed through, as TCP or under `intercept = false`.
    pub fn is_unread(&self) -> bool {
        self.method == Method::CONNECT
    }

    /// Whether the URL says that it is an MCP server's.
    pub fn is_named_mcp(&self) -> bool {
        let path = self.path.trim_end_matches('/');
        path.ends_with("/mcp") || self.target.host.as_str().starts_with("mcp.")
    }

    pub fn as_request<'a>(&'a self, headers: &'a HeaderMap, is_metered: bool) -> Request<'a> {
        let Self { method, target, path, query, .. } = self;
        Request { method, target, path, query: query.as_deref(), headers, json: None, form: None, is_metered }
    }

    /// The fields of a `when` that no record has, or that this one lacks.
    pub fn unknown_fields(&self) -> Vec<&'static str> {
        let query = (!self.knows_query).then_some("request.query");
        ["request.json", "request.form", "request.headers", "args", "run.spent_usd"]
            .into_iter()
            .chain(["shell.commands", "shell.plain", "shell.read_only"])
            .chain(query)
            .collect()
    }
}

impl std::fmt::Display for SeenRequest {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        if self.is_tcp {
            return write!(f, "{} {}", self.method, self.target.tcp_url());
        }
        write!(f, "{} {}{}", self.method, self.target, self.path)
    }
}
