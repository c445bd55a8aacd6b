//! A closed port on the agent's own loopback. Clients send even their calls to localhost to the proxy, and a test runner
//! takes a 403 to mean that its server is up.

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use http::Response;
use tokio::net::TcpSocket;

use crate::base::body::Body;
use crate::base::refusal::Reason;
use crate::base::target::Target;
use crate::config::file::HostPort;
use crate::config::rule::{Opened, Rule};
use crate::policy::matches_host;
use crate::proxy::exchange::error_format::{self, ErrorFormat};
use crate::proxy::state::ProxyState;
use crate::run::Run;

/// None if a rule may open the port, as one for `localhost:*` does. The request is then judged.
pub fn reply(state: &ProxyState, run: &Run, target: &Target) -> Option<Response<Body>> {
    let config = &state.settings().config;
    let opens = |rule: &Arc<Rule>| rule.internal != Opened::Nothing && matches_host(rule, target);
    let may_be_opened = config.profile(run.profile()).is_ok_and(|profile| profile.rules.iter().any(opens))
        || config
            .upstream
            .connect_to
            .contains_key(&HostPort { host: target.host.clone(), port: target.port });
    let refusal =
        Reason::UpstreamFailed.because(format!("Nothing listens on {} in this run.", target.host_and_port()));
    (!may_be_opened).then(|| error_format::reply(&refusal, ErrorFormat::Json))
}

/// For an agent that shares this machine's loopback. It tests by binding, since the port may not be dialled.
pub fn is_closed_here(target: &Target) -> bool {
    let bind = |ip: IpAddr| {
        let socket = if ip.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        // On Linux it then conflicts only with a listener, and does not get in the way of one that is starting.
        socket.set_reuseaddr(cfg!(target_os = "linux"))?;
        socket.bind((ip, target.port).into())
    };
    match target.host.ip() {
        Some(ip) => bind(ip).is_ok(),
        // A machine may have no IPv6.
        None => {
            bind(Ipv4Addr::LOCALHOST.into()).is_ok()
                && !bind(Ipv6Addr::LOCALHOST.into()).is_err_and(|error| error.kind() == ErrorKind::AddrInUse)
        }
    }
}
