//! The proxy's side of `tollgate mcp`, which hands over each line that passes between a client and a stdio server.
//! It is no public interface.

use bytes::Bytes;
use futures_util::{FutureExt, TryFutureExt};
use http::{Response, StatusCode};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};

use super::ServerFilter;
use crate::audit::OVER_STDIO;
use crate::base::body::{self, Body};
use crate::base::refusal::{Reason, Refusal};
use crate::base::text::shorten;
use crate::proxy::admit::{Call, Candidate, PassedLine, Refused, admit};
use crate::proxy::exchange::Exchange;
use crate::run::variables::{self, Variables};

/// Followed by `SERVER/CLIENT/STEP`.
pub const PATH: &str = "/mcp/";
/// The body of a 202 whose line passes as it is.
pub const PASS: &str = "pass";

/// What a server's environment gets and loses.
#[derive(Default, Serialize, Deserialize)]
pub struct ServerEnvironment {
    pub set: Variables,
    pub own_stand_ins: Vec<String>,
    /// The variables that hold the run's other stand-ins.
    pub remove: Vec<String>,
}

/// 204 means that the line passes as it is. Otherwise the body is what the client gets. For a line that waits for a
/// person a 202 comes at once, so that the next line need not wait too, and its body follows with the decision.
pub async fn answer(mut exchange: Exchange, call: Call) -> Response<Body> {
    let held = exchange.on_hold.insert(Default::default()).clone();
    let mut deciding = Box::pin(decide(exchange, call));
    tokio::select! {
        response = &mut deciding => return response,
        () = held.notified() => {}
    }
    let later = deciding.then(|response| {
        let passes = response.status() == StatusCode::NO_CONTENT;
        if passes { body::whole(PASS) } else { response.into_body() }.collect()
    });
    let frames = later.map_ok(|content| Frame::data(content.to_bytes())).into_stream();
    let mut response = Response::new(StreamBody::new(frames).boxed_unsync());
    *response.status_mut() = StatusCode::ACCEPTED;
    response
}

async fn decide(mut exchange: Exchange, call: Call) -> Response<Body> {
    let path = call.head.uri.path().strip_prefix(PATH).unwrap_or_default().to_owned();
    let mut parts = path.split('/').map(|part| percent_decode_str(part).decode_utf8_lossy().into_owned());
    let (server, client) = (parts.next().unwrap_or_default(), parts.next().unwrap_or_default());
    exchange.record.action = Some(exchange.mask(&format!("{OVER_STDIO} {}", shorten(&server, 200))));
    let call = Call::on_stdio(call, server.clone(), client);
    let answered = match parts.next().as_deref() {
        _ if exchange.run.has_ended() => Err(exchange.run.ended_refusal()),
        _ if names_http_server(&exchange, &server) => Err(Reason::BadRequest.because(format!(
            "{server:?} has a slash or is a [[tool_server]] with a `host`, so it names a server on HTTP. Choose another name."
        ))),
        Some("environment") => environment(&exchange, &server).map(Some),
        Some("to-client") => to_client(&exchange, call).await,
        Some("to-server") => {
            return match to_server(exchange, call).await {
                Ok((passed, answer)) => reply(passed.into_exchange(), answer),
                Err(refused) => {
                    let (exchange, _, refusal) = refused.into_parts();
                    exchange.refuse(refusal)
                }
            };
        }
        _ => Err(Reason::BadRequest.because("This path is for `tollgate mcp`.")),
    };
    match answered {
        Ok(content) => reply(exchange, content),
        Err(refusal) => exchange.refuse(refusal),
    }
}

/// Without `content`, the line passes as it is.
fn reply(mut exchange: Exchange, content: Option<Bytes>) -> Response<Body> {
    exchange.record.status = Some(StatusCode::OK.as_u16());
    // Only a tool call is a decision.
    exchange.is_recorded = !exchange.record.tools.is_empty();
    let status = if content.is_some() { StatusCode::OK } else { StatusCode::NO_CONTENT };
    let mut response = Response::new(body::whole(content.unwrap_or_default()));
    *response.status_mut() = status;
    response
}

/// The agent can say anything here in a server's name, and must not reach the pins of one that it does not run.
fn names_http_server(exchange: &Exchange, name: &str) -> bool {
    let settings = exchange.state.settings();
    let mut declared = settings.config.profiles.values().flat_map(|profile| &profile.tool_servers);
    name.contains('/') || declared.any(|server| server.name == name && !server.host.is_empty())
}

fn environment(exchange: &Exchange, server: &str) -> Result<Bytes, Refusal> {
    let Exchange { state, run, .. } = exchange;
    let profiles = state.settings().profiles_of(run)?;
    let mut given = ServerEnvironment::default();
    if let Some(profile) = profiles.first() {
        given.set = variables::of_run(run, profile, &state.address);
        let declared = profile.tool_servers.iter().filter(|declared| declared.name == server);
        let own: Vec<&String> = declared.flat_map(|declared| declared.credentials.iter()).collect();
        for credential in &profile.credentials {
            if own.contains(&&credential.name) {
                given.own_stand_ins.extend(run.keys.stand_ins.get(&credential.name).cloned());
            } else {
                given.remove.extend(credential.env.iter().cloned());
            }
        }
        given.set.retain(|name, _| !given.remove.contains(name));
    }
    Ok(serde_json::to_vec(&given).unwrap_or_default().into())
}

/// A line with no tool call passes unjudged, unless it is not for the server and comes back with its answer.
async fn to_server(exchange: Exchange, call: Call) -> Result<(PassedLine, Option<Bytes>), Refused> {
    let candidate = Candidate::inspect(exchange, call).await?;
    let answer = candidate.call().mcp_messages().and_then(|messages| messages.answer_about_own_task());
    let candidate = match PassedLine::without_tools(candidate) {
        Ok(passed) => return Ok((passed, answer.map(|answer| answer.to_string().into()))),
        Err(candidate) => candidate,
    };
    let admitted = admit(candidate).await?;
    let (Exchange { state, run, record, .. }, call) = (admitted.exchange(), admitted.call());
    if let (Some(messages), [tool], Some(approval)) = (call.mcp_messages(), &call.tools[..], &record.approval)
    {
        state.mcp.expect_answer(run, messages, tool, approval);
    }
    Ok((admitted.into_line(), None))
}

async fn to_client(exchange: &Exchange, mut call: Call) -> Result<Option<Bytes>, Refusal> {
    let line = call.read_body("because an MCP server sent it").await?;
    let Some(filter) = ServerFilter::for_reply_to(exchange, &call) else { return Ok(None) };
    Ok(filter.filter(&line).await?.map(Bytes::from))
}
