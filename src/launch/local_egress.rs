//! Joining an isolated agent's network to the gate in this process.

use std::net::Ipv4Addr;
use std::sync::Arc;

use anyhow::Result;
use tokio::net::TcpStream;

use super::capture::{Capture, Exit};
use crate::base::target::Target;
use crate::proxy::inbound::sandbox::SandboxListener;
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
}

/// The proxy has the same port inside as outside, so a child run's variables hold there too.
pub fn join(gate: &Arc<ProxyState>, run: &Arc<Run>, network: Arc<Network>) -> Result<()> {
    let capture = Arc::new(Capture::new(network));
    let finder = capture.clone();
    let own_server = Box::new(move |target| Box::pin(finder.clone().own_server(target)) as _);
    let exit: Arc<dyn Exit> =
        Arc::new(Arc::new(SandboxListener { state: gate.clone(), run: run.clone(), own_server }));
    capture.open(&exit, (Ipv4Addr::LOCALHOST, gate.address.port).into())?;

    let (mut reloads, follower) = (gate.reloads(), (gate.clone(), run.clone(), capture.clone()));
    let add_ports = move || {
        let (gate, run, capture) = &follower;
        if let Ok(profile) = gate.settings().config.profile(run.profile()) {
            capture.add(&exit, profile.reachable_hosts());
        }
    };
    add_ports();
    gate.spawn_background(async move {
        while reloads.changed().await.is_ok() {
            add_ports();
        }
    });
    Ok(())
}
