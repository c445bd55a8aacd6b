//! Finding the tool calls that a request carries.

use std::time::Duration;

use http::Method;
use http::header::{CONTENT_ENCODING, CONTENT_TYPE, USER_AGENT};
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};

use super::{mcp, unreadable};
use crate::base::json::parse_unambiguous;
use crate::base::refusal::{Reason, Refusal};
use crate::config::tool_server::{Protocol, ToolServer};
use crate::matcher::scope::{PathReadings, host_matches, method_matches, methods_of};
use crate::provider::{BatchFile, Endpoint};
use crate::proxy::admit::call::Carrier;
use crate::proxy::admit::{Call, judge};
use crate::proxy::body::size_of_arguments;
use crate::proxy::exchange::Exchange;
use crate::proxy::exchange::error_format::ErrorFormat;
use crate::proxy::state::settings::Snapshot;
use crate::tool::graphql::PathKind;
use crate::tool::{git, graphql, http_server, provider};

const MAX_TOOLS: usize = 256;
const TWO_READINGS: &str = "its method override makes it another tool call";

/// The `[[tool_server]]` that a request goes to, under its own method or an override.
pub struct Declared<'a> {
    pub server: Option<&'a ToolServer>,
    is_for_every_method: bool,
}

/// Leaves them in `call.tools`.
pub async fn find(exchange: &mut Exchange, call: &mut Call, snapshot: &Snapshot) -> Result<(), Refusal> {
    let Declared { server: declared, is_for_every_method } = declared(snapshot, call)?;
    call.carrier = Carrier::Request;
    // An override must not pass a push or an MCP call off as a call to a declared server.
    if !is_for_every_method && declared.is_some_and(|server| server.protocol != Protocol::Mcp) {
        Box::pin(add_undeclared(exchange, call)).await?;
        if !call.tools.is_empty() || call.mcp().is_some() {
            return Err(judge::ambiguous(TWO_READINGS));
        }
    }
    match declared.map(|server| (server, server.protocol)) {
        Some((server, Protocol::Http)) => Box::pin(add_http_tool(call, server)).await?,
        Some((server, Protocol::Mcp)) => mcp::recognise(exchange, call, Some(server.name.clone())).await?,
        Some((server, Protocol::Graphql)) => {
            Box::pin(add_mutations(call, &server.name, PathKind::Endpoint)).await?
        }
        // A gateway may serve MCP beside its models, and any request can be made to look like a model call.
        None if !call.is_metered || matches!(call.endpoint, Some(Endpoint::Unmetered)) => {
            add_undeclared(exchange, call).await?
        }
        None => {}
    }
    if call.tools.len() > MAX_TOOLS {
        return Err(Reason::TooLarge.because(format!("A request may carry {MAX_TOOLS} tool calls.")));
    }
    add_provider_tools(call).await
}

async fn add_undeclared(exchange: &mut Exchange, call: &mut Call) -> Result<(), Refusal> {
    let path = decoded_path(call);
    let is_push = path.split(['/', ';']).any(|segment| segment.eq_ignore_ascii_case(git::SERVICE));
    let graphql = PathKind::of(&path);
    if is_push && (call.head.method != Method::GET || call.may_be(&Method::POST)) && !call.body.is_empty() {
        return Box::pin(add_push(exchange, call)).await;
    }
    mcp::recognise(exchange, call, None).await?;
    if let Some(kind) = graphql {
        let server = call.target.authority();
        Box::pin(add_mutations(call, &server, kind)).await?;
    }
    Ok(())
}

fn decoded_path(call: &Call) -> std::borrow::Cow<'_, str> {
    percent_decode_str(call.head.uri.path()).decode_utf8_lossy()
}

/// Adds the tools that a call to a model API asks its provider to run.
pub async fn add_provider_tools(call: &mut Call) -> Result<(), Refusal> {
    let (why, what) = match call.endpoint {
        Some(Endpoint::Model(_)) => ("to bound its cost", "model call"),
        Some(Endpoint::Free) if !call.body.is_empty() => ("to find the URLs in it", "call to a model API"),
        Some(Endpoint::Upload(_)) => {
            if !Box::pin(is_small_upload(call)).await? {
                return Ok(());
            }
            ("to find the requests of a batch in it", "input file of a batch")
        }
        _ => return Ok(()),
    };
    let (content, host) = (call.read_body(why).await?, call.target.authority());
    let find = || match &call.endpoint {
        Some(Endpoint::Model(route)) => {
            provider::find(route.format(), &host, route.model_in_path(), &content)
        }
        Some(Endpoint::Upload(_)) => BatchFile::content_in(&call.head.headers, &content)
            .map_or(Ok(Vec::new()), |file| provider::find_in_batch_file(&host, &file)),
        _ => provider::find_in_free_call(&host, &content),
    };
    let tools =
        call.body.account().compute(content.len(), find).await.map_err(|why| unreadable(what, why))?;
    if !tools.is_empty() {
        call.body.charge_parsed(size_of_arguments(&tools))?;
        call.tools.extend(tools);
    }
    Ok(())
}

/// A large or slow upload streams.
async fn is_small_upload(call: &mut Call) -> Result<bool, Refusal> {
    if call.body.content().is_some() {
        return Ok(true);
    } else if call.body.size().is_some_and(|size| size > BatchFile::MAX_BYTES as u64) {
        return Ok(false);
    }
    Ok(call.body.peek(|_| Duration::from_secs(5), |start| start.len() > BatchFile::MAX_BYTES).await?.1)
}

pub fn declared<'a>(snapshot: &'a Snapshot, call: &Call) -> Result<Declared<'a>, Refusal> {
    // The root's declarations first, so that a child's profile cannot put another reading in their place.
    let servers = snapshot.profiles.iter().rev().flat_map(|profile| &profile.tool_servers);
    let servers = servers.map(|server| &**server).filter(|server| host_matches(&server.host, &call.target));
    let mut found = Declared { server: None, is_for_every_method: true };
    if servers.clone().next().is_none() {
        return Ok(found);
    }
    for method in methods_of(&call.head).map_err(|why| judge::ambiguous(&why))?.iter() {
        let matching = servers.clone().find_map(|server| {
            is_declared_for(server, call, method).map(|is| is.then_some(server)).transpose()
        });
        match (matching.transpose()?, found.server) {
            (None, _) => found.is_for_every_method = false,
            (Some(server), Some(other)) if !server.reads_like(other) => {
                return Err(judge::ambiguous(TWO_READINGS));
            }
            (server, _) => found.server = server,
        }
    }
    Ok(found)
}

fn is_declared_for(server: &ToolServer, call: &Call, method: &Method) -> Result<bool, Refusal> {
    // Web frameworks answer HEAD by running the handler for GET.
    let as_get = method == Method::HEAD && method_matches(server.method.as_ref(), &Method::GET);
    if !(as_get || method_matches(server.method.as_ref(), method)) {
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

async fn add_http_tool(call: &mut Call, server: &ToolServer) -> Result<(), Refusal> {
    let what = format!("call to the tool server {:?}", server.name);
    let mut body = Value::Null;
    if http_server::needs_body(server) && !call.body.is_empty() {
        let content = call.read_body_to_parse("to find its tool call").await?;
        if call.may_be_form(&content) {
            return Err(unreadable(&what, "it is sent as a form"));
        }
        body = call
            .body
            .with_parsed(|| parse_unambiguous(&content))
            .await
            .map_err(|why| unreadable(&what, why))?;
    }
    let tool = http_server::call(server, &decoded_path(call), call.head.uri.query(), &body);
    call.tools.push(tool.map_err(|why| unreadable(&what, why))?);
    Ok(())
}

async fn add_push(exchange: &mut Exchange, call: &mut Call) -> Result<(), Refusal> {
    if let Some(what) = doubt_about(&PathReadings::of(call.head.uri.path())) {
        return Err(judge::ambiguous(&format!("its path has {what}, and names the repository of a push")));
    }
    let path = decoded_path(call).into_owned();
    let repository = git::repository(&path)
        .ok_or_else(|| unreadable("git push", format!("its path does not end in `/{}`", git::SERVICE)))?;
    let start = if call.head.headers.contains_key(CONTENT_ENCODING) || call.body.content().is_some() {
        call.read_body("to find the refs that it pushes").await?
    } else {
        let mut arrival = git::Arrival::default();
        call.body.peek(|_| Duration::from_secs(60), |start| arrival.is_enough(start)).await?.0
    };
    let incomplete = || format!("its commands do not end within {} MiB", git::MAX_COMMANDS >> 20);
    let parsed = exchange.compute(start.len(), || git::parse(&start)).await;
    let push =
        parsed.and_then(|push| push.ok_or_else(incomplete)).map_err(|why| unreadable("git push", why))?;
    call.body.charge_parsed(push.parsed_size())?;
    if let Some(tool) = call.body.with_parsed(|| push.tool_call(call.target.authority(), repository)).await {
        (call.tools, call.carrier) = (vec![tool], Carrier::Push);
    }
    if call.head.headers.get(USER_AGENT).is_some_and(|agent| agent.as_bytes().starts_with(b"git/")) {
        exchange.error_format = ErrorFormat::Push(push.into());
    }
    Ok(())
}

/// Servers take a GraphQL document from the body or from the URL, so both are read.
async fn add_mutations(call: &mut Call, server: &str, place: PathKind) -> Result<(), Refusal> {
    let in_url = || form_urlencoded::parse(call.head.uri.query().unwrap_or_default().as_bytes());
    let names_stored = in_url().any(|(name, _)| graphql::STORED_DOCUMENT.contains(&&*name));
    let mut requests: Vec<Value> = in_url()
        .filter(|(name, text)| name == "query" && (place == PathKind::Endpoint || text.contains("mutation")))
        .map(|(_, text)| json!({"query": text}))
        .collect();
    if !call.body.is_empty() {
        let content = call.read_body_to_parse("to find its mutations").await?;
        let kinds = call.head.headers.get_all(CONTENT_TYPE).iter();
        let kind: String =
            kinds.map(|kind| String::from_utf8_lossy(kind.as_bytes()).to_lowercase()).collect();
        requests.extend(match call.may_be_form(&content) {
            true => Some(Value::Null),
            false => call.body.with_parsed(|| graphql::request_in(&content, &kind, place)).await,
        });
    }
    // What is sent on a socket is not read, and a POST may name a persisted document in its URL.
    let may_run_stored =
        place == PathKind::Endpoint && call.may_be(&Method::POST) && (requests.is_empty() || names_stored);
    if call.upgrade.is_some() || may_run_stored {
        requests.push(Value::Null);
    }
    let size = requests.iter().map(graphql::parsed_size).sum();
    let parse =
        || requests.iter().flat_map(|request| graphql::mutations(server, request)).collect::<Vec<_>>();
    let mutations = call.body.compute_charged(size, parse).await?;
    call.tools.extend(mutations);
    Ok(())
}
