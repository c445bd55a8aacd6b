//! Inspecting: finding out what a call is. This takes the snapshot of the config that the call is judged under.

mod keys;
mod mcp;
mod tool_calls;

use super::{Call, Protocol};
use crate::base::refusal::{Reason, Refusal};
use crate::proxy::exchange::Exchange;
use crate::proxy::exchange::error_format::ErrorFormat;
use crate::proxy::state::settings::Snapshot;

/// Proof that the call's tool calls are known under this snapshot, and that it carries no real key. So none is shown
/// to an approver or stored with a held call.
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
    }
    let snapshot = Snapshot::of(settings, &exchange.run)?;
    match call.protocol {
        Protocol::Http => {
            forget_earlier_round(call);
            keys::replace_for_model(exchange, call).await?;
            tool_calls::find(exchange, call, &snapshot).await?;
            keys::refuse(exchange, call).await?;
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
        // The one is a tool call already, and the other is not read.
        Protocol::ReplyTool | Protocol::Tcp => {}
    }
    Ok(Inspected(snapshot))
}

fn forget_earlier_round(call: &mut Call) {
    (call.tools, call.json) = Default::default();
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
