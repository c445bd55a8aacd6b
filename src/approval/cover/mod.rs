//! The kinds of call that a wider approval can cover. No I/O.
//!
//! Each call has exactly one list of kinds, and a grant is a set of kinds. So a grant is looked up, and never matched
//! as a pattern: nothing that an agent writes can act as a wildcard.

mod command;
mod path;

use http::Method;
use http::request::Parts;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::base::crypto::hash;
use crate::base::json::canonical;
use crate::base::redact;
use crate::base::target::Target;
use crate::base::text::shorten;
use crate::matcher::scope::methods_of;
use crate::tool::call::{ToolCall, ToolSource};
use crate::tool::shell;

/// A person must be able to read all that they grant. Beyond these limits a call can be approved only once.
pub const MAX_COVERS: usize = 16;
const MAX_PHRASE: usize = 500;

/// Headers that choose the operation, in APIs that have one path for all.
const OPERATION_HEADERS: [&str; 2] = ["x-amz-target", "soapaction"];
/// Words in the names of tools that run code. To grant such a tool would grant everything.
const CODE_WORDS: &str = "exec execute eval evaluate repl stdin";
/// The same, anywhere in a name and however its words are joined.
const CODE_PARTS: &str = "powershell python javascript interpreter runcode executecode runscript runcell codeexec skillscript codingenv";
/// The same, as a whole name. PraisonAI's `tool_call` stands for any tool.
const CODE_NAMES: &str = "run code script workflow toolcall";
/// Arguments that differ between two calls of one command, and do not change what it does.
const REMARKS: [&str; 6] =
    ["description", "justification", "timeout", "timeout_ms", "yield_time_ms", "max_output_tokens"];

/// One kind of call.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Cover {
    /// For a person, with secrets masked.
    pub phrase: String,
    /// What grants are stored under, so the parts that it is hashed from are a stored format.
    pub key: String,
}

impl Cover {
    /// None if the phrase is too long to be read.
    fn new(parts: &[&str], phrase: &str) -> Option<Self> {
        // No host or tool starts with `#`, and the first release stored its grants under those.
        let key = format!("#{}", hex::encode(hash(parts.iter().map(|part| part.as_bytes()))));
        (phrase.chars().nth(MAX_PHRASE).is_none())
            .then(|| Self { phrase: redact::text(phrase).into_owned(), key })
    }

    /// The same kind of call, but only while `circumstance` is the same.
    pub fn only_with(self, circumstance: &str) -> Self {
        let key = format!("#{}", hex::encode(hash([self.key.as_bytes(), circumstance.as_bytes()])));
        Self { key, ..self }
    }
}

pub fn connection(target: &Target) -> Option<Cover> {
    let place = target.host_and_port();
    Cover::new(&["tcp", &place], &format!("TCP connections to {place}"))
}

pub struct Request<'a> {
    pub head: &'a Parts,
    pub target: &'a Target,
    /// With the run's stand-ins masked, since the next run has others.
    pub path_and_query: &'a str,
    pub has_body: bool,
    pub is_websocket: bool,
    pub is_mcp: bool,
}

/// None if servers read it in different ways.
pub fn request(request: &Request<'_>) -> Option<Cover> {
    let Request { head, target, path_and_query, has_body, is_websocket, is_mcp } = *request;
    let place = if target.tls { target.authority() } else { format!("http://{}", target.authority()) };
    let mut methods = methods_of(head).ok()?.into_owned();
    methods.dedup();
    let values = |name: &'static str| {
        head.headers.get_all(name).iter().map(|value| String::from_utf8_lossy(value.as_bytes()))
    };
    let mut details: String = (OPERATION_HEADERS.into_iter())
        .flat_map(|name| values(name).map(move |value| format!(", with {name}: {value:?}")))
        .collect();
    // A client opens, listens on and closes one session with these three. Each tool call has a kind of its own.
    if is_mcp && matches!(methods[..], [Method::POST | Method::GET | Method::DELETE]) && details.is_empty() {
        let phrase = format!("MCP sessions (POST, GET and DELETE) at {path_and_query} on {place}");
        return Cover::new(&["mcp", &place, path_and_query], &phrase);
    }
    let is_read = methods.iter().all(|method| [Method::GET, Method::HEAD].contains(method));
    if is_read && !has_body && !is_websocket && details.is_empty() {
        return Cover::new(&["reads", &place], &format!("reads (GET and HEAD) on {place}"));
    }
    // Such a body can name another method, and is too large to be searched for one.
    if values("content-type").any(|kind| kind.to_lowercase().contains("multipart/")) {
        details += ", as a multipart form";
    }
    let (path, query) = path_and_query.split_at(path_and_query.find('?').unwrap_or(path_and_query.len()));
    let shape = path::shape(target.host.as_str(), path)? + query;
    let methods = methods.iter().map(Method::as_str).collect::<Vec<_>>().join(" as ");
    let verb = if is_websocket { format!("a WebSocket by {methods}") } else { methods };
    Cover::new(&["request", &verb, &place, &shape, &details], &format!("{verb} {shape} on {place}{details}"))
}

/// `rewritten` has the refs of a push that are not shown to move forward. None if no narrow kind fits.
pub fn tool(call: &ToolCall, rewritten: &[String]) -> Option<Vec<Cover>> {
    let (name, server) = (call.full_name(), &call.server);
    match (call.source, name.as_str()) {
        (ToolSource::Http, "git.push") => push(call, rewritten),
        (ToolSource::Http, "graphql.mutation") => {
            let one = |field| {
                Cover::new(&["mutation", server, field], &format!("the mutation {field} on {server}"))
            };
            texts(&call.args["fields"]).map(one).collect()
        }
        _ => other_tool(call, &name),
    }
    .filter(|covers: &Vec<_>| !covers.is_empty())
}

fn texts(list: &Value) -> impl Iterator<Item = &str> {
    list.as_array().into_iter().flatten().filter_map(Value::as_str)
}

fn push(ToolCall { server, args, .. }: &ToolCall, rewritten: &[String]) -> Option<Vec<Cover>> {
    let repository = args["repository"].as_str()?;
    let one = |kind: &str, words: &str, name: &str| {
        Cover::new(&[kind, server, repository, name], &format!("{words} {name} of {repository} on {server}"))
    };
    let mut covers = Vec::new();
    for name in texts(&args["refs"]).take(MAX_COVERS + 1) {
        if texts(&args["deleted"]).any(|deleted| deleted == name) {
            covers.push(one("delete ref", "deleting", name)?);
            continue;
        }
        covers.push(one("push", "pushes that add commits to", name)?);
        if rewritten.iter().any(|forced| forced == name) {
            covers.push(one("force push", "pushes that may rewrite", name)?);
        }
    }
    for option in texts(&args["options"]).take(MAX_COVERS + 1) {
        covers.push(one("push option", "the push option", &format!("{option:?}"))?);
    }
    Some(covers)
}

fn runs_code(name: &str) -> bool {
    let joined = name.replace(|c: char| !c.is_ascii_alphanumeric(), "").to_ascii_lowercase();
    let has_word = |word: &str| {
        // As in `executeCode`.
        let starts = name.split_at_checked(word.len()).is_some_and(|(start, rest)| {
            start.eq_ignore_ascii_case(word) && rest.starts_with(|c: char| c.is_ascii_uppercase())
        });
        starts || name.split(|c: char| !c.is_ascii_alphanumeric()).any(|own| own.eq_ignore_ascii_case(word))
    };
    shell::is_shell(name)
        || CODE_WORDS.split_whitespace().any(has_word)
        || CODE_PARTS.split_whitespace().any(|part| joined.contains(part))
        || CODE_NAMES.split_whitespace().any(|whole| joined == whole)
}

fn other_tool(call: &ToolCall, name: &str) -> Option<Vec<Cover>> {
    let (source, server) = (crate::audit::name_of(&call.source), &call.server);
    let on = if call.source == ToolSource::Model { String::new() } else { format!(" on {server}") };
    let one = |kind: &str, detail: &str, phrase: String| {
        Cover::new(&[kind, &source, server, name, detail], &phrase)
    };
    let script = shell::script_of(call);
    if script.is_none() && !runs_code(name) && !runs_code(&call.name) {
        return Some(vec![one("tool", "", format!("the tool {name}{on}, with any arguments"))?]);
    }
    if let Some(prefixes) = script.as_ref().and_then(command::prefixes) {
        let starting =
            |prefix: &String| one("prefix", prefix, format!("commands that start with `{prefix}`{on}"));
        return prefixes.iter().map(starting).collect();
    }
    let mut args = call.args.clone();
    if let Some(args) = args.as_object_mut().filter(|_| script.is_some()) {
        args.retain(|key, _| !REMARKS.contains(&key.as_str()));
    }
    let args = canonical(&args);
    let brief = |text: &str| shorten(&redact::text(&shorten(text, 16 << 10)), 200).into_owned();
    // The question has the whole call. The phrase only has to tell it from others.
    let phrase = match script.as_ref().map(|script| script.text.trim()) {
        Some(text) if text.contains('\n') => {
            let first = brief(text.lines().next().unwrap_or_default());
            format!("exactly the script that was shown{on}, which starts with `{first}`")
        }
        Some(text) => format!("exactly the command `{}`{on}", brief(text)),
        None => format!("the tool {name}{on}, with exactly the arguments that were shown"),
    };
    Some(vec![one("exact", &args, phrase)?])
}
