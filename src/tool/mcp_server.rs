//! What an MCP server sends. Only tool lists and requests for input are parsed in full; all else passes as it is.

use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::call::{ToolCall, ToolSource};
use crate::base::json::{Entries, field, parse_lenient};
use crate::provider::json::each_item;

/// A batch answers at most a hundred requests, and may bring notifications with them.
pub const MAX_BATCH: usize = 10_000;
const SAMPLING: &str = "sampling/createMessage";

#[derive(Debug, PartialEq)]
pub enum FromServer {
    /// The answer to `tools/list`. It is known by its shape, since a resumed stream may bring it on any connection.
    ToolList(Value),
    /// A request to use the client's model.
    Sampling(Value),
    /// From 2026-07-28 on: a result that asks the client to come back with more.
    InputRequired(Value),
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

/// The ids of the client's requests that this message or batch answers.
pub fn answered_ids(text: &[u8]) -> Vec<Value> {
    let id = |message: &RawValue| {
        let entries: Entries<'_> = serde_json::from_str(message.get()).ok()?;
        let id = entries.all("id").next().filter(|_| entries.all("method").next().is_none())?;
        parse_lenient(id.as_bytes()).ok()
    };
    split(text).unwrap_or_default().into_iter().filter_map(id).collect()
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
    if says(&entries, "method", SAMPLING) {
        return in_full().map(FromServer::Sampling);
    }
    for result in entries.all("result").filter(|result| result.starts_with('{')) {
        let result: Entries<'_> = serde_json::from_str(result).map_err(|error| error.to_string())?;
        let is_list = result.all("tools").any(|tools| tools.starts_with('['));
        let is_doubled = entries.all("result").count() > 1 || result.all("tools").count() > 1;
        if is_list && is_doubled {
            return Err("it holds two tool lists".into());
        } else if is_list {
            return in_full().map(FromServer::ToolList);
        } else if says(&result, "resultType", "input_required") {
            return in_full().map(FromServer::InputRequired);
        }
    }
    let has = |key| entries.all(key).next().is_some();
    Ok(if has("jsonrpc") && (has("result") || has("error")) { FromServer::Answer } else { FromServer::Other })
}

/// The list inside a [`FromServer::ToolList`].
pub fn tools_in(message: &mut Value) -> Option<&mut Vec<Value>> {
    message.get_mut("result")?.get_mut("tools")?.as_array_mut()
}

pub fn sampling_call(server: &str, request: &Value) -> ToolCall {
    let args = field(request, "params").cloned().unwrap_or(json!({}));
    ToolCall { name: "mcp.sampling".into(), source: ToolSource::Mcp, server: server.into(), args }
}

/// The sampling requests inside a [`FromServer::InputRequired`].
pub fn sampling_within(message: &Value) -> impl Iterator<Item = &Value> {
    let requests =
        field(message, "result").and_then(|result| field(result, "inputRequests")).and_then(Value::as_object);
    requests
        .into_iter()
        .flat_map(|requests| requests.values())
        .filter(|request| field(request, "method").is_some_and(|method| method == SAMPLING))
}

/// A request for a method that no client has. The client answers it with an error, so the server hears at once,
/// on whichever transport, and the model is never asked.
pub fn sampling_refused(request: &Value) -> Value {
    json!({"jsonrpc": "2.0", "id": field(request, "id"), "method": "tollgate/samplingDenied"})
}
