//! Finding the tool calls that a request carries.

use std::time::Duration;

use http::Method;
use http::header::{CONTENT_ENCODING, CONTENT_TYPE, USER_AGENT};
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};

use super::call::Call;
use super::exchange::Exchange;
use super::refusal::Shape;
use super::{judge, mcp};
use crate::base::json::{parse_unambiguous, size_in_memory};
use crate::base::refusal::{Reason, Refusal};
use crate::config::tool_server::{Protocol, ToolServer};
use crate::matcher::scope::{PathReadings, host_matches, method_matches};
use crate::provider::{Endpoint, Route, Service};
use crate::tool::call::ToolCall;
use crate::tool::graphql::PathKind;
use crate::tool::{git, graphql, http_server, provider};

const MAX_TOOLS: usize = 256;

#[derive(Default)]
pub struct Carried {
    pub tools: Vec<ToolCall>,
    pub carrier: Carrier,
}

#[derive(Default)]
pub enum Carrier {
    /// The request as a whole is what a person approves.
    #[default]
    Request,
    /// The commands are: they name the commits, so the pack need not be read.
    Push,
    Mcp(Box<mcp::Message>),
    /// The tool call came in a reply, and the request that it answers is not judged again.
    Reply,
}

impl Carried {
    pub fn mcp(&self) -> Option<&mcp::Message> {
        if let Carrier::Mcp(message) = &self.carrier { Some(message) } else { None }
    }

    /// Whether there is an HTTP action beside the tool calls.
    pub fn is_sent_over_http(&self) -> bool {
        !matches!(self.carrier, Carrier::Reply) && self.mcp().is_none_or(|message| !message.is_stdio)
    }
}

/// Leaves them in `call.carried`. `service` is the model API at its host, if there is one.
pub async fn find(
    exchange: &mut Exchange,
    call: &mut Call,
    service: Option<&Service>,
) -> Result<(), Refusal> {
    let profiles = exchange.gate.settings().profiles_of(&exchange.run)?;
    // The root's declarations first, so that a child's profile cannot put another reading in their place.
    let servers = profiles.iter().rev().flat_map(|profile| &profile.tool_servers);
    let declared = servers
        .filter_map(|server| is_declared_for(server, call).map(|is| is.then_some(server)).transpose())
        .next()
        .transpose()?;
    let path = percent_decode_str(call.head.uri.path()).decode_utf8_lossy().into_owned();
    let (name, endpoint) = (declared.map(|server| server.name.clone()), service.map(|at| call.endpoint(at)));
    call.carried = match declared.map(|server| (server, server.protocol)) {
        Some((server, Protocol::Http)) => Box::pin(of_tool_server(exchange, call, server, &path)).await?,
        Some((_, Protocol::Mcp)) => mcp::recognise(exchange, call, name).await?,
        Some((server, Protocol::Graphql)) => {
            let tools = Box::pin(mutations(exchange, call, &server.name, PathKind::Endpoint)).await?;
            Carried { tools, carrier: Carrier::Request }
        }
        // A gateway may serve MCP beside its models.
        None if matches!(endpoint, None | Some(Endpoint::Unmetered)) => {
            undeclared(exchange, call, &path).await?
        }
        None => Carried::default(),
    };
    if call.carried.tools.len() > MAX_TOOLS {
        return Err(Reason::TooLarge.because(format!("A request may carry {MAX_TOOLS} tool calls.")));
    }
    match endpoint {
        Some(Endpoint::Model(route)) => add_provider_tools(exchange, call, &route).await?,
        Some(Endpoint::Free) if call.has_body() => {
            let content =
                call.content(&exchange.gate.memory, &exchange.run, "to find the URLs in it").await?;
            let host = call.target.authority();
            let tools =
                exchange.turn(content.len()).await.run(|| provider::find_in_free_call(&host, &content));
            add_found(exchange, call, tools.map_err(|why| unreadable("call to a model API", why))?)?;
        }
        _ => {}
    }
    Ok(())
}

async fn undeclared(exchange: &mut Exchange, call: &mut Call, path: &str) -> Result<Carried, Refusal> {
    let is_push = path.split(['/', ';']).any(|segment| segment.eq_ignore_ascii_case(git::SERVICE));
    if is_push && call.head.method != Method::GET && call.has_body() {
        return Box::pin(of_push(exchange, call, path)).await;
    }
    let mut carried = mcp::recognise(exchange, call, None).await?;
    if let Some(place) = PathKind::of(path) {
        let server = call.target.authority();
        carried.tools.extend(Box::pin(mutations(exchange, call, &server, place)).await?);
    }
    Ok(carried)
}

/// Adds the tools that a model call asks its provider to run.
pub async fn add_provider_tools(exchange: &Exchange, call: &mut Call, route: &Route) -> Result<(), Refusal> {
    let content = call.content(&exchange.gate.memory, &exchange.run, "to bound its cost").await?;
    let host = call.target.authority();
    let tools = exchange
        .turn(content.len())
        .await
        .run(|| provider::find(route.format(), &host, route.model_in_path(), &content));
    add_found(exchange, call, tools.map_err(|why| unreadable("model call", why))?)
}

/// For tool calls from a body that was not charged for its parsed form.
fn add_found(exchange: &Exchange, call: &mut Call, tools: Vec<ToolCall>) -> Result<(), Refusal> {
    if !tools.is_empty() {
        call.charge_parsed(&exchange.gate.memory, &exchange.run, size_of_arguments(&tools))?;
        call.carried.tools.extend(tools);
    }
    Ok(())
}

pub fn size_of_arguments(tools: &[ToolCall]) -> usize {
    tools.iter().map(|tool| size_in_memory(&tool.args)).sum()
}

fn is_declared_for(server: &ToolServer, call: &Call) -> Result<bool, Refusal> {
    // Web frameworks answer HEAD by running the handler for GET.
    let as_get = call.head.method == Method::HEAD && method_matches(server.method.as_ref(), &Method::GET);
    if !host_matches(&server.host, &call.target)
        || !(as_get || method_matches(server.method.as_ref(), &call.head.method))
    {
        return Ok(false);
    }
    let path = PathReadings::of(call.head.uri.path());
    if let Some(what) = doubt_about(&path) {
        return Err(judge::ambiguous(&format!(
            "its path has {what}, and its host is the tool server {:?}",
            server.name
        )));
    }
    Ok(server
        .path
        .as_ref()
        .is_none_or(|patterns| patterns.iter().any(|pattern| pattern.nearly_matches(path.first()))))
}

/// A name that is taken from a path needs one reading of it.
fn doubt_about(path: &PathReadings<'_>) -> Option<&'static str> {
    path.ambiguity.or(path.second().map(|_| "an escaped slash"))
}

pub fn unreadable(what: &str, why: impl std::fmt::Display) -> Refusal {
    Reason::BadRequest.because(format!("This {what} cannot be judged, so it was not sent: {why}."))
}

async fn of_tool_server(
    exchange: &Exchange,
    call: &mut Call,
    server: &ToolServer,
    path: &str,
) -> Result<Carried, Refusal> {
    let what = format!("call to the tool server {:?}", server.name);
    let mut body = Value::Null;
    if http_server::needs_body(server) && call.has_body() {
        let content =
            call.content_to_parse(&exchange.gate.memory, &exchange.run, "to find its tool call").await?;
        if call.may_be_form(&content) {
            return Err(unreadable(&what, "it is sent as a form"));
        }
        let parsed = exchange.turn(call.parsed_size()).await.run(|| parse_unambiguous(&content));
        body = parsed.map_err(|why| unreadable(&what, why))?;
    }
    let tool = http_server::call(server, path, call.head.uri.query(), &body)
        .map_err(|why| unreadable(&what, why))?;
    Ok(Carried { tools: vec![tool], carrier: Carrier::Request })
}

async fn of_push(exchange: &mut Exchange, call: &mut Call, path: &str) -> Result<Carried, Refusal> {
    if let Some(what) = doubt_about(&PathReadings::of(call.head.uri.path())) {
        return Err(judge::ambiguous(&format!("its path has {what}, and names the repository of a push")));
    }
    let repository = git::repository(path)
        .ok_or_else(|| unreadable("git push", format!("its path does not end in `/{}`", git::SERVICE)))?;
    let (memory, run) = (&exchange.gate.memory, &exchange.run);
    let start = if call.head.headers.contains_key(CONTENT_ENCODING) {
        call.content(memory, run, "to find the refs that it pushes").await?
    } else {
        let mut arrival = git::Arrival::default();
        call.peek(memory, run, |_| Duration::from_secs(60), |start| arrival.is_enough(start)).await?.0
    };
    let incomplete = || format!("its commands do not end within {} MiB", git::MAX_COMMANDS >> 20);
    let push = exchange
        .turn(start.len())
        .await
        .run(|| git::parse(&start))
        .and_then(|push| push.ok_or_else(incomplete))
        .map_err(|why| unreadable("git push", why))?;
    call.charge_parsed(memory, run, push.parsed_size())?;
    let tool =
        exchange.turn(call.parsed_size()).await.run(|| push.tool_call(call.target.authority(), repository));
    let tools = Vec::from_iter(tool);
    if call.head.headers.get(USER_AGENT).is_some_and(|agent| agent.as_bytes().starts_with(b"git/")) {
        exchange.shape = Shape::Push(push.into());
    }
    Ok(Carried { carrier: if tools.is_empty() { Carrier::Request } else { Carrier::Push }, tools })
}

/// Servers take the document from the body or from the URL, so both are read.
async fn mutations(
    exchange: &Exchange,
    call: &mut Call,
    server: &str,
    place: PathKind,
) -> Result<Vec<ToolCall>, Refusal> {
    let in_url = form_urlencoded::parse(call.head.uri.query().unwrap_or_default().as_bytes());
    let mut requests: Vec<Value> = in_url
        .filter(|(name, text)| name == "query" && (place == PathKind::Endpoint || text.contains("mutation")))
        .map(|(_, text)| json!({"query": text}))
        .collect();
    if call.has_body() {
        let content =
            call.content_to_parse(&exchange.gate.memory, &exchange.run, "to find its mutations").await?;
        let kinds = call.head.headers.get_all(CONTENT_TYPE).iter();
        let kind: String =
            kinds.map(|kind| String::from_utf8_lossy(kind.as_bytes()).to_lowercase()).collect();
        requests.extend(match call.may_be_form(&content) {
            true => Some(Value::Null),
            false => {
                exchange.turn(call.parsed_size()).await.run(|| graphql::request_in(&content, &kind, place))
            }
        });
    }
    // What is sent on a socket is not read, and a POST with no document may name a persisted one in its URL.
    let is_bare_post = place == PathKind::Endpoint && call.head.method == Method::POST && requests.is_empty();
    if call.websocket.is_some() || is_bare_post {
        requests.push(Value::Null);
    }
    let size = requests.iter().map(graphql::parsed_size).sum();
    let mut allowance = exchange.gate.memory.for_body(exchange.run.root())?;
    allowance.grow(size)?;
    Ok(exchange
        .turn(size)
        .await
        .run(|| requests.iter().flat_map(|request| graphql::mutations(server, request)).collect()))
}
