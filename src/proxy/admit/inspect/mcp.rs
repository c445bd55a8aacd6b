//! Recognising MCP, and reading the tool calls in it.
//!
//! At an endpoint that is known to be MCP, the whole body is read, and one that cannot be read is refused. Any other
//! POST is an ordinary upload unless its start shows an MCP message. If the rest of it turns out to be a tool call, it
//! is broken off: a server cannot act on JSON before its last byte.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::Method;
use http::header::{CONTENT_ENCODING, CONTENT_TYPE, EXPECT};
use serde_json::Value;

use super::unreadable;
use crate::base::json::{field, parse_unambiguous};
use crate::base::refusal::{Reason, Refusal};
use crate::policy::form::Form;
use crate::proxy::admit::Call;
use crate::proxy::admit::call::Carrier;
use crate::proxy::body::Check;
use crate::proxy::body::codec::{self, PushDecoder};
use crate::proxy::body::framing::Framing;
use crate::proxy::exchange::error_format::ErrorFormat;
use crate::proxy::exchange::{Alarm, Exchange};
use crate::proxy::state::mcp_directory::{self, McpMessage};
use crate::proxy::state::mcp_tasks;
use crate::tool::mcp::{self, Messages};
use crate::tool::mcp_scan::{Finding, Scanner};

/// The most that is read ahead of a POST to an unknown endpoint, and the longest pause in it that is waited out.
const READ_AHEAD: usize = 1 << 20;
const PAUSE: Duration = Duration::from_millis(100);
/// For a body that is likely to be MCP.
const LONG_PAUSE: Duration = Duration::from_secs(5);
/// Of a body that is too large to be read ahead. Most clients put the method first.
const START: usize = 4 << 10;
const MAX_OAUTH: usize = 64 << 10;

/// Reads the call as MCP, if it is. `declared` is the name of the `[[tool_server]]` that it matches.
pub async fn recognise(
    exchange: &mut Exchange,
    call: &mut Call,
    declared: Option<String>,
) -> Result<(), Refusal> {
    let (directory, path) = (&exchange.state.mcp, call.head.uri.path());
    let session =
        (!call.body.is_empty()).then(|| directory.session_for(&exchange.run, &call.target, &call.head.uri));
    let (legacy_server, legacy) = session.flatten().unzip();
    let has_answered = legacy_server.is_some() || directory.is_known_endpoint(&call.target, path);
    let is_known = has_answered
        || declared.is_some()
        || call.head.headers.keys().any(|name| mcp::HEADERS.contains(&name.as_str()));
    if !is_known && !starts_as_mcp(exchange, call).await? {
        return Ok(());
    }
    if !has_answered && Box::pin(is_oauth(call)).await? {
        return Ok(());
    }
    if call.upgrade.is_some() {
        return Err(unreadable("MCP connection", "the messages of a WebSocket are not read"));
    }
    let endpoint = mcp_directory::endpoint_at(&call.target, call.head.uri.path());
    let legacy_server = match legacy_server {
        None => mcp_directory::legacy_server(&exchange.state.store, &exchange.run, &endpoint).await?,
        known => known,
    };
    let server = legacy_server.or(declared).unwrap_or_else(|| exchange.mask(&endpoint));
    let session_id = call.head.headers.get("mcp-session-id").map(|id| String::from_utf8_lossy(id.as_bytes()));
    let client = session_id.map_or_else(|| call.path_and_query().to_owned(), String::from);
    call.carrier =
        Carrier::Mcp(Box::new(McpMessage { server, content: None, legacy: legacy.flatten(), client }));
    Box::pin(read(exchange, call)).await
}

/// Reads the messages and the tool calls of a call that is carried by MCP.
pub async fn read(exchange: &mut Exchange, call: &mut Call) -> Result<(), Refusal> {
    let content = call.read_body_to_parse("because it goes to an MCP server").await?;
    let (Carrier::Mcp(message), false) = (&mut call.carrier, content.is_empty()) else { return Ok(()) };
    let json = call.body.with_parsed(|| parse_unambiguous(&content)).await.map_err(|why| why.to_string());
    if let Err(why) = &json
        && let Some(calls) = call.body.with_parsed(|| Messages::without_arguments(&content)).await
    {
        exchange.error_format = ErrorFormat::Mcp(calls.into(), message.legacy.clone());
        return Err(Reason::BadRequest
            .because(format!("The arguments of this call cannot be judged, so it was not sent: {why}."))
            .remedy(
                "Call again with plain JSON, in which no two keys of an object differ only in letter case.",
            ));
    }
    let messages = Arc::new(json.and_then(Messages::new).map_err(|why| unreadable("MCP message", why))?);
    exchange.error_format = ErrorFormat::Mcp(messages.clone(), message.legacy.clone());
    messages.check_headers(&call.head.headers).map_err(|why| unreadable("MCP message", why))?;

    let (directory, run) = (&exchange.state.mcp, &exchange.run);
    // At once: the cancellation may itself be held, or refused, and the call must not leave meanwhile.
    messages.cancelled_ids().iter().for_each(|id| directory.cancel(run, message, id));
    let answers = messages.task_answers();
    directory.tasks.answered(answers.map(|(task, key)| mcp_tasks::input(run, &message.server, task, key)));
    call.tools = messages.tool_calls(&message.server);
    if call.tools.is_empty() {
        let methods = messages.methods();
        exchange.record.mcp_method = (!methods.is_empty()).then(|| exchange.mask(&methods));
    }
    message.content = Some(messages);
    Ok(())
}

/// Whether this is a request to the server's own OAuth endpoints, in which no server could find a message.
async fn is_oauth(call: &mut Call) -> Result<bool, Refusal> {
    const PATHS: [&str; 9] =
        ["auth", "token", "regist", "revo", "introspect", "oidc", "connect", "client", "device"];
    const FIELDS: [&str; 6] =
        ["grant_type", "token", "client_id", "client_name", "redirect_uris", "grant_types"];
    let path = call.head.uri.path().to_ascii_lowercase();
    if call.upgrade.is_some() || !PATHS.iter().any(|word| path.contains(word)) {
        return Ok(false);
    }
    let content = call.read_body("because it goes to an MCP server").await?;
    if content.len() > MAX_OAUTH {
        return Ok(false);
    }
    let fields = match Form::parse(&call.head.method, &call.head.headers, &content) {
        Ok(form) => form.values().into_iter().map(|(name, value)| (name, Value::from(value))).collect(),
        Err(_) if call.may_be_form(&content) => Value::Null,
        Err(_) => parse_unambiguous(&content).unwrap_or_default(),
    };
    let has = |name: &&str| field(&fields, name).is_some();
    Ok(FIELDS.iter().any(has)
        && !["method", "jsonrpc", "params"].iter().any(has)
        && !fields.to_string().contains("tools/call"))
}

/// Where that cannot be told from the start of the body, the rest gets a [`ToolCallGuard`].
async fn starts_as_mcp(exchange: &Exchange, call: &mut Call) -> Result<bool, Refusal> {
    if call.body.is_empty() || !call.may_be(&Method::POST) {
        return Ok(false);
    }
    let (headers, body) = (&call.head.headers, &mut call.body);
    if let Some(content) = body.content() {
        return Ok(exchange.compute(content.len(), || mcp::is_recognised_in(&content)).await);
    }
    // Reading ahead would tell the client to continue, or delay a gRPC stream on which the server speaks first.
    if !headers.contains_key(EXPECT)
        && !headers.contains_key(CONTENT_ENCODING)
        && Framing::of(headers).is_none()
    {
        let kind = headers.get(CONTENT_TYPE).and_then(|kind| kind.as_bytes().get(..16));
        let is_json = kind.is_some_and(|kind| kind.eq_ignore_ascii_case(b"application/json"));
        let pause = |start: &[u8]| {
            let has_version =
                memchr::memmem::find(&start[..start.len().min(START)], b"\"jsonrpc\"").is_some();
            if has_version || (is_json && start.is_empty()) { LONG_PAUSE } else { PAUSE }
        };
        let most = if body.size().is_some_and(|size| size > READ_AHEAD as u64) { START } else { READ_AHEAD };
        let (start, is_whole) =
            body.peek(pause, |start| start.len() > most || !Scanner::may_be_json(start)).await?;
        if mcp::is_recognised_in(&start) {
            return Ok(true);
        }
        if is_whole || !Scanner::may_be_json(&start) {
            return Ok(false);
        }
    }
    let encodings = codec::encodings(headers).unwrap_or_default();
    let decoder = (!encodings.is_empty()).then(|| PushDecoder::new(encodings, &exchange.buffers()));
    let (raw, decoded) = (Scanner::for_tool_calls(), Scanner::for_tool_calls());
    body.guard(ToolCallGuard { raw, decoded, decoder }, Alarm::of(exchange));
    Ok(false)
}

/// Breaks off an upload that turns out to be an MCP tool call, which no rule has judged.
struct ToolCallGuard {
    /// Some servers ignore `Content-Encoding`, so the bytes are scanned both ways.
    raw: Scanner,
    decoded: Scanner,
    decoder: Option<PushDecoder>,
}

impl Check for ToolCallGuard {
    async fn check_frame(&mut self, data: Option<&Bytes>) -> Result<(), Refusal> {
        let Some(data) = data else { return Ok(()) };
        self.raw.push(data);
        if let Some(decoder) = &mut self.decoder {
            let scan = |plain: &[u8]| {
                self.decoded.push(plain);
                Ok::<_, Refusal>(())
            };
            if !decoder.feed(data, scan).await? || self.decoded.finding() != Finding::Undecided {
                self.decoder = None;
            }
        }
        if self.raw.finding() != Finding::Mcp && self.decoded.finding() != Finding::Mcp {
            return Ok(());
        }
        Err(Reason::BadRequest
            .because("This upload turned out to be an MCP tool call, which no rule had judged, so it was broken off.")
            .remedy("Send it with the header `MCP-Protocol-Version`, or declare its server as a [[tool_server]]."))
    }
}
