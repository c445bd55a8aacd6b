//! Inspecting: finding out what a call is. This takes the snapshot of the config that the call is judged under.

mod keys;
mod mcp;
mod tool_calls;

use http::Method;

pub(super) use self::tool_calls::declared;
use super::{Call, Protocol, judge};
use crate::base::refusal::{Reason, Refusal};
use crate::provider::PossibleCall;
use crate::proxy::exchange::Exchange;
use crate::proxy::exchange::error_format::ErrorFormat;
use crate::proxy::state::settings::Snapshot;

/// Proof that the call's tool calls are known under this snapshot, and that what has arrived of it has no real key. So none
/// is shown to an approver or stored with a held call. The rest of its body is searched as it comes.
pub(super) struct Inspected(Snapshot);

pub(super) async fn inspect(exchange: &mut Exchange, call: &mut Call) -> Result<Inspected, Refusal> {
    let settings = exchange.state.settings();
    if call.protocol == Protocol::Http {
        let (service, head) = (settings.service(&call.target), &call.head);
        exchange.error_format =
            ErrorFormat::for_caller(service.as_ref().map(|service| service.api), &head.headers);
        let (host, is_socket) = (call.target.host.as_str(), call.upgrade.is_some());
        call.endpoint =
            service.map(|service| service.endpoint(host, &head.method, head.uri.path(), is_socket));
        call.is_metered = call.endpoint.is_some();
        // The meter goes by the request's own method.
        if call.endpoint.is_some() && call.head.method != Method::POST && call.may_be(&Method::POST) {
            return Err(judge::ambiguous("its method override makes it a POST to a model API"));
        }
    }
    let snapshot = Snapshot::of(settings, &exchange.run)?;
    match call.protocol {
        Protocol::Http => {
            forget_earlier_round(call);
            recognise_model_call(exchange, call).await?;
            keys::replace_for_model(exchange, call).await?;
            tool_calls::find(exchange, call, &snapshot).await?;
            keys::refuse(exchange, call).await.inspect_err(|_| {
                // Without the arguments, which may have the key in a form that masking misses.
                exchange.arguments = None;
                exchange.record.tools =
                    call.tools.iter().map(|it| exchange.tool_record(it, None, "deny")).collect();
            })?;
        }
        // Every message on a WebSocket is searched for keys, whether it is a call or not (`protocol::websocket`).
        Protocol::SocketCall => {
            forget_earlier_round(call);
            Box::pin(tool_calls::add_provider_tools(call)).await?;
        }
        // The line stays on the agent's machine, so it is not searched for keys.
        Protocol::McpStdio => {
            forget_earlier_round(call);
            Box::pin(mcp::read(exchange, call)).await?;
        }
        // A reply's tool call was found by `protocol::reply_tools`, and an unread connection shows nothing to inspect.
        Protocol::ReplyTool | Protocol::Tls | Protocol::Tcp => {}
    }
    Ok(Inspected(snapshot))
}

/// At a host that is not known as a model API. The host gains no trust by it, so `is_metered` stays false.
async fn recognise_model_call(exchange: &mut Exchange, call: &mut Call) -> Result<(), Refusal> {
    if call.endpoint.is_some() {
        return Ok(());
    }
    let possible = PossibleCall::of(&call.head, call.upgrade.is_some());
    let Some(possible) = possible else { return Ok(()) };
    if possible.needs_body() {
        let content = Box::pin(call.read_body("because its path is that of a model call")).await?;
        if !exchange.compute(content.len(), || possible.is_confirmed_by(&content)).await {
            return Ok(());
        }
    }
    exchange.error_format = ErrorFormat::for_caller(Some(possible.api()), &call.head.headers);
    call.endpoint = Some(possible.into_endpoint(&call.target, call.head.uri.path()));
    Ok(())
}

fn forget_earlier_round(call: &mut Call) {
    (call.tools, call.json, call.form) = Default::default();
    drop(call.body.take_parsed_charge());
}

fn unreadable(what: &str, why: impl std::fmt::Display) -> Refusal {
    Reason::BadRequest.because(format!("This {what} cannot be judged, so it was not sent: {why}."))
}

impl Inspected {
    pub fn snapshot(&self) -> &Snapshot {
        &self.0
    }

    pub fn into_snapshot(self) -> Snapshot {
        self.0
    }
}
