//! Joining an isolated agent's network to the gate in this process.

use std::net::Ipv4Addr;
use std::sync::Arc;

use anyhow::Result;
use futures_util::future::BoxFuture;
use tokio::net::TcpStream;

use super::agent_network::{AgentNetwork, literal_addresses};
use super::capture::{Capture, Exit, Routes};
use super::publish::Mapping;
use crate::audit::{Kind, Record};
use crate::base::target::Target;
use crate::proxy::inbound::sandbox::SandboxListener;
use crate::proxy::protocol::tcp;
use crate::proxy::state::ProxyState;
use crate::run::Run;
use crate::sandbox::Network;

impl Exit for Arc<SandboxListener> {
    fn proxy(&self, socket: TcpStream) {
        self.serve_proxy(socket);
    }

    fn captured(&self, guess: Target, socket: TcpStream) {
        self.serve_captured(guess, socket);
    }

    fn no_route(&self, target: Target) -> BoxFuture<'_, ()> {
        Box::pin(async move { drop(tcp::record_no_route(&self.state, &self.run, &target)) })
    }

    fn published(&self, mapping: Mapping) {
        let record = Record { message: Some(mapping.to_string()), ..Record::new(Kind::PortPublished) };
        let runs = self.run.lineage.clone();
        self.state.store.log(record.entry(runs));
    }

    fn is_local(&self) -> bool {
        true
    }
}

/// The proxy has the same port inside as outside, so a child run's variables hold there too.
pub fn join(gate: &Arc<ProxyState>, run: &Arc<Run>, network: Arc<Network>) -> Result<Arc<Capture>> {
    let network = AgentNetwork::new(network);
    let finder = network.clone();
    let own_server = Box::new(move |target: Target| {
        let addresses = literal_addresses(&target.host).unwrap_or_default();
        Box::pin(finder.clone().own_server(addresses, target.port)) as _
    });
    let exit = Arc::new(Arc::new(SandboxListener { state: gate.clone(), run: run.clone(), own_server }));
    let capture = Capture::open(network, exit, (Ipv4Addr::LOCALHOST, gate.address.port).into())?;

    let (mut reloads, follower) = (gate.reloads(), (gate.clone(), run.clone(), capture.clone()));
    let set_routes = move || {
        let (gate, run, capture) = &follower;
        if let Ok(profile) = gate.settings().config.profile(run.profile()) {
            let (http, tcp) =
                (profile.reachable_hosts().cloned().collect(), profile.tcp_hosts().cloned().collect());
            capture.set_routes(Routes { http, tcp });
        }
    };
    set_routes();
    gate.spawn_background(async move {
        while reloads.changed().await.is_ok() {
            set_routes();
        }
    });
    Ok(capture)
}
