//! MCP on its way through: recognising it, answering for a refused call, and screening what servers say.

pub mod directory;
mod screen;
pub mod stdio;
mod stream;
mod tasks;

use std::sync::Arc;
use std::time::Duration;

use http::header::{CONTENT_ENCODING, CONTENT_TYPE, EXPECT};
use http::{Method, Response, StatusCode};

use self::directory::Session;
pub use self::screen::Screen;
pub use self::stream::screened;
use super::call::Call;
use super::carried::{Carried, Carrier, unreadable};
use super::exchange::Exchange;
use super::refusal::Shape;
use crate::base::body::{self, Body};
use crate::base::json::parse_unambiguous;
use crate::base::refusal::{Reason, Refusal};
use crate::pin;
use crate::tool::mcp::{self, Messages};

/// The most that is read of a JSON POST to an unknown endpoint, and the longest pause in it that is waited out.
const RECOGNISE_UP_TO: usize = 1 << 20;
const RECOGNISE_PAUSE: Duration = Duration::from_millis(100);
/// How long a POST of the legacy transport waits for its real status, before it is answered as accepted.
const ACCEPT_AFTER: Duration = Duration::from_millis(500);

/// A request to an MCP server.
pub struct Message {
    pub server: String,
    /// None for one with no body, such as the GET that opens a stream.
    pub content: Option<Arc<Messages>>,
    /// The stream on which its answers arrive, under the 2024-11-05 transport.
    pub legacy: Option<Session>,
    pub is_stdio: bool,
    /// Tells apart the clients of one run, whose request ids may be the same.
    pub client: String,
}

pub async fn recognise(
    exchange: &mut Exchange,
    call: &mut Call,
    declared: Option<String>,
) -> Result<Carried, Refusal> {
    let gate = exchange.gate.clone();
    let (legacy_server, legacy) = gate.mcp.session_for(&exchange.run, call).unzip();
    let has_headers = || call.head.headers.keys().any(|name| mcp::HEADERS.contains(&name.as_str()));
    let is_known =
        declared.is_some() || legacy_server.is_some() || has_headers() || gate.mcp.has_spoken(call);
    if !is_known && !looks_like_mcp(exchange, call).await? {
        return Ok(Carried::default());
    }
    if call.websocket.is_some() {
        return Err(unreadable("MCP connection", "the messages of a WebSocket are not read"));
    }
    let endpoint = directory::endpoint(call);
    let legacy_server = match legacy_server {
        None => directory::legacy_server(&gate.store, &exchange.run, &endpoint).await?,
        known => known,
    };
    let server = legacy_server.or(declared).unwrap_or_else(|| exchange.mask(&endpoint));
    let session_id = call.head.headers.get("mcp-session-id").map(|id| String::from_utf8_lossy(id.as_bytes()));
    let client = session_id.map_or_else(|| call.path_and_query().to_owned(), String::from);
    Box::pin(read(
        exchange,
        call,
        Message { server, content: None, legacy: legacy.flatten(), is_stdio: false, client },
    ))
    .await
}

/// Best effort: whatever is large, slow or not JSON goes on as an ordinary upload.
async fn looks_like_mcp(exchange: &Exchange, call: &mut Call) -> Result<bool, Refusal> {
    let headers = &call.head.headers;
    let is_json = headers
        .get(CONTENT_TYPE)
        .is_some_and(|kind| kind.as_bytes().to_ascii_lowercase().starts_with(b"application/json"));
    let is_plain = !headers.contains_key(EXPECT) && !headers.contains_key(CONTENT_ENCODING);
    if call.head.method != Method::POST || !is_json || !is_plain || call.least_size() > RECOGNISE_UP_TO as u64
    {
        return Ok(false);
    }
    let pause = |start: &[u8]| {
        let is_promising = start.is_empty()
            || memchr::memmem::find(&start[..start.len().min(4096)], b"\"jsonrpc\"").is_some();
        if is_promising { 50 * RECOGNISE_PAUSE } else { RECOGNISE_PAUSE }
    };
    let (start, is_whole) =
        call.peek(&exchange.gate.memory, &exchange.run, pause, |start| start.len() > RECOGNISE_UP_TO).await?;
    Ok(is_whole && mcp::is_recognised_in(&start))
}

async fn read(exchange: &mut Exchange, call: &mut Call, mut message: Message) -> Result<Carried, Refusal> {
    let (gate, run, mut tools) = (exchange.gate.clone(), exchange.run.clone(), Vec::new());
    let content = call.content_to_parse(&gate.memory, &run, "because it goes to an MCP server").await?;
    if !content.is_empty() {
        let json = exchange
            .turn(call.parsed_size())
            .await
            .run(|| parse_unambiguous(&content))
            .map_err(|why| why.to_string());
        let messages = Arc::new(json.and_then(Messages::new).map_err(|why| unreadable("MCP message", why))?);
        exchange.shape = Shape::Mcp(messages.clone(), message.legacy.clone());
        messages.check_headers(&call.head.headers).map_err(|why| unreadable("MCP message", why))?;
        // At once: the cancellation may itself be held, or refused, and the call must not leave meanwhile.
        messages.cancelled_ids().iter().for_each(|id| gate.mcp.cancel(&run, &message, id));
        let answers = messages.task_answers();
        gate.mcp.tasks.answered(answers.map(|(task, key)| tasks::input(&run, &message.server, task, key)));
        tools = messages.tool_calls(&message.server);
        message.content = Some(messages);
    }
    Ok(Carried { tools, carrier: Carrier::Mcp(Box::new(message)) })
}

/// Refuses a call to a tool that has changed since it was pinned.
pub async fn check_pins(exchange: &Exchange, call: &mut Call) -> Result<(), Refusal> {
    for tool in call.carried.mcp().map(|_| call.carried.tools.clone()).unwrap_or_default() {
        let (server, name) = (tool.server.clone(), tool.name.clone());
        if exchange.gate.store.read(move |tx| pin::is_withheld(tx, &server, &name)).await? {
            return Err(changed(&format!("The tool {:?} is new or has changed", tool.name), &tool.server));
        }
    }
    Ok(())
}

pub fn changed(what: &str, server: &str) -> Refusal {
    Reason::ToolChanged
        .because(format!(
            "{what} since {server} was first seen, and is withheld until a person has trusted it."
        ))
        .remedy(
            "To allow it, read the change in `tollgate tools list`, then run `tollgate tools trust SERVER`.",
        )
}

/// Gives up `clearing` if the client cancels the call first, so that a late approval does not send it.
pub async fn unless_cancelled<T>(
    watch: Option<directory::Cancellable>,
    clearing: impl Future<Output = Result<T, Refusal>>,
) -> Result<T, Refusal> {
    let Some(watch) = watch else { return clearing.await };
    tokio::select! {
        biased;
        () = watch.cancelled() => Err(Reason::ApprovalPending.because("The client cancelled this call, so it was not sent.")),
        cleared = clearing => cleared,
    }
}

/// A legacy client sends nothing more, not even a cancellation, until its POST is answered. So a call that is
/// held is answered as accepted, and goes on without the connection.
pub async fn accept_early(
    gate: &super::gate::Gate,
    session: Session,
    passing: impl Future<Output = Response<Body>> + Send + 'static,
    content: Arc<Messages>,
) -> Response<Body> {
    let (answer, answered) = tokio::sync::oneshot::channel::<Response<Body>>();
    gate.spawn(async move {
        if let Err(late) = answer.send(passing.await)
            && !late.status().is_success()
            && let Some(failure) =
                content.refusal(&format!("Tollgate: the server answered {}.", late.status()), false)
        {
            session.inject(&failure);
        }
    });
    tokio::time::timeout(ACCEPT_AFTER, answered).await.ok().and_then(Result::ok).unwrap_or_else(|| {
        let mut accepted = Response::new(body::whole("Accepted"));
        *accepted.status_mut() = StatusCode::ACCEPTED;
        accepted
    })
}
