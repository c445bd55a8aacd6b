//! What an MCP server sends. Only tool lists and requests for input are parsed in full; all else passes as it is.

use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::call::{ToolCall, ToolSource};
use super::mcp::{REFUSED, error_answer};
use super::mcp_outline::Outline;
use crate::base::json::{Entries, field, folded, items, parse_lenient};
use crate::provider::json::each_item;

/// A batch answers at most a hundred requests, and may bring notifications with them.
pub const MAX_BATCH: usize = 10_000;
/// In one message. Each is judged and recorded.
const MAX_SAMPLING: usize = 256;
const SAMPLING: &str = "sampling/createMessage";

#[derive(Debug, PartialEq)]
pub enum FromServer {
    /// The answer to `tools/list`. It is known by its shape, since a resumed stream may bring it on any connection.
    ToolList(Value),
    /// A request to use the client's model.
    Sampling(Value),
    /// From 2026-07-28 on: a result that asks the client to come back with more.
    InputRequired(Value),
    /// A task that has requests for the client, in a result such as that of `tasks/get` or in a notification.
    Task(Value),
    Answer,
    Other,
}

/// The messages of a batch, or the one message. None if it cannot be read, or has too many.
pub fn split(text: &[u8]) -> Option<Vec<&RawValue>> {
    let whole: &RawValue = serde_json::from_slice(text.strip_prefix(b"\xef\xbb\xbf").unwrap_or(text)).ok()?;
    let mut messages = Vec::new();
    let gathered = each_item(whole, |message| {
        messages.push(message);
        if messages.len() > MAX_BATCH { Err(String::new()) } else { Ok(()) }
    });
    gathered.ok().map(|()| messages)
}

/// What the client gets in place of messages that cannot be passed on, so that nobody is left waiting: an error for
/// each answer, and for each request one that the client will answer with an error.
pub fn in_place_of(messages: &[Outline], why: &str) -> Vec<Value> {
    let instead = |message: &Outline| {
        let id = message.id.as_ref()?;
        Some(match message.method {
            Some(_) => json!({"jsonrpc": "2.0", "id": id, "method": "tollgate/requestRefused"}),
            None => error_answer(id, why),
        })
    };
    messages.iter().filter_map(instead).collect()
}

pub fn classify(message: &RawValue) -> Result<FromServer, String> {
    let Ok(entries) = serde_json::from_str::<Entries<'_>>(message.get()) else {
        return if message.get().starts_with('{') {
            Err("it has too many keys, or one that is not valid text".into())
        } else {
            Ok(FromServer::Other)
        };
    };
    // A tool's schema may well have properties that differ only in letter case. What is parsed here is
    // written out again, so the client sees exactly what was pinned.
    let in_full = || parse_lenient(message.get().as_bytes()).map_err(|error| error.to_string());
    let says = |entries: &Entries<'_>, key, word: &str| {
        entries.all(key).any(|text| serde_json::from_str::<String>(text).is_ok_and(|text| text == word))
    };
    let (mut kinds, mut is_task) = (Vec::<fn(Value) -> FromServer>::new(), false);
    if says(&entries, "method", SAMPLING) {
        kinds.push(FromServer::Sampling);
    }
    for params in objects(&entries, "params")? {
        is_task |= has_input_requests(&params)?;
    }
    for result in objects(&entries, "result")? {
        if result.all("tools").any(|tools| tools.starts_with('[')) {
            if entries.all("result").count() > 1 || result.all("tools").count() > 1 {
                return Err("it holds two tool lists".into());
            }
            kinds.push(FromServer::ToolList);
        }
        let (has_requests, has_id) = (has_input_requests(&result)?, result.all("taskId").next().is_some());
        if says(&result, "resultType", "input_required") || (has_requests && !has_id) {
            kinds.push(FromServer::InputRequired);
        } else {
            is_task |= has_requests;
        }
    }
    if is_task {
        kinds.push(FromServer::Task);
    }
    match kinds.as_slice() {
        [] => {}
        [kind] => return in_full().map(*kind),
        _ => return Err("clients could take it for different kinds of message".into()),
    }
    let has = |key| entries.all(key).next().is_some();
    Ok(if has("jsonrpc") && (has("result") || has("error")) { FromServer::Answer } else { FromServer::Other })
}

/// The list inside a [`FromServer::ToolList`].
pub fn tools_in(message: &mut Value) -> Option<&mut Vec<Value>> {
    message.get_mut("result")?.get_mut("tools")?.as_array_mut()
}

fn objects<'a>(entries: &Entries<'a>, key: &str) -> Result<Vec<Entries<'a>>, String> {
    let objects = entries.all(key).filter(|text| text.starts_with('{'));
    objects.map(|text| serde_json::from_str(text).map_err(|error| error.to_string())).collect()
}

/// A task that has ended holds its call's result, which may ask for input too.
fn has_input_requests(holder: &Entries<'_>) -> Result<bool, String> {
    let has = |holder: &Entries<'_>| holder.all("inputRequests").any(|requests| requests != "null");
    Ok(has(holder) || objects(holder, "result")?.iter().any(has))
}

/// The value of each key that some client's parser would take for `name`.
fn each_field<'a>(object: &'a Value, name: &str) -> Vec<&'a Value> {
    let (members, name) = (object.as_object().into_iter().flatten(), folded(name));
    members.filter(|(key, _)| folded(key) == name).map(|(_, value)| value).collect()
}

/// A request to use the client's model.
pub struct Sampling<'a> {
    /// Its key in `inputRequests`, if it is there.
    pub key: &'a str,
    pub call: ToolCall,
}

/// Those that a message is or holds.
pub fn sampling_in<'a>(server: &str, message: &'a Value) -> Result<Vec<Sampling<'a>>, String> {
    let outer = [each_field(message, "result"), each_field(message, "params")].concat();
    let inner = outer.iter().flat_map(|holder| each_field(holder, "result"));
    let lists = outer.iter().copied().chain(inner).flat_map(|holder| each_field(holder, "inputRequests"));
    let within = lists.flat_map(|list| {
        let keyed = list.as_object().into_iter().flatten().map(|(key, request)| (key.as_str(), request));
        keyed.chain(items(list).map(|request| ("", request)))
    });
    let mut found = Vec::new();
    for (key, request) in [("", message)].into_iter().chain(within) {
        if !each_field(request, "method").into_iter().any(|method| method == SAMPLING) {
            continue;
        }
        let args = match each_field(request, "params").as_slice() {
            [] => json!({}),
            [params] => Value::clone(params),
            _ => return Err("a sampling request in it has two `params`".into()),
        };
        if found.len() == MAX_SAMPLING {
            return Err(format!("it has more than {MAX_SAMPLING} sampling requests"));
        }
        found.push(Sampling { key, call: ToolCall::new("mcp.sampling", ToolSource::Mcp, server, args) });
    }
    Ok(found)
}

/// The task in a [`FromServer::Task`], and the key that it stands under.
fn task_in(message: &Value) -> (&'static str, &Value) {
    let key = if field(message, "method").is_some() { "params" } else { "result" };
    (key, field(message, key).unwrap_or(&Value::Null))
}

pub fn task_id(message: &Value) -> &str {
    field(task_in(message).1, "taskId").and_then(Value::as_str).unwrap_or_default()
}

/// The task as still at work, so that the client asks again.
pub fn task_working(message: &Value, why: &str) -> Value {
    with_status(message, json!({"status": "working", "statusMessage": why}))
}

/// The task as failed. Merely withholding its request would leave the client waiting for ever.
pub fn task_failed(message: &Value, why: &str) -> Value {
    with_status(
        message,
        json!({"status": "failed", "statusMessage": why, "error": {"code": REFUSED, "message": why}}),
    )
}

/// Copies only what describes the task, so that no request is left in it.
fn with_status(message: &Value, mut status: Value) -> Value {
    let copy = |from: &Value, to: &mut Value, keys: &[&str]| {
        let members = keys.iter().filter_map(|key| Some(((*key).to_owned(), field(from, key)?.clone())));
        if let Some(to) = to.as_object_mut() {
            to.extend(members);
        }
    };
    let (key, task) = task_in(message);
    copy(
        task,
        &mut status,
        &[
            "resultType",
            "taskId",
            "createdAt",
            "lastUpdatedAt",
            "ttlMs",
            "pollIntervalMs",
            "ttl",
            "pollInterval",
            "_meta",
        ],
    );
    let mut instead = json!({"jsonrpc": "2.0", key: status});
    copy(message, &mut instead, &["id", "method"]);
    instead
}

/// A request for a method that no client has. The client answers it with an error, so the server hears at once,
/// on whichever transport, and the model is never asked.
pub fn sampling_refused(request: &Value) -> Value {
    json!({"jsonrpc": "2.0", "id": field(request, "id"), "method": "tollgate/samplingDenied"})
}
