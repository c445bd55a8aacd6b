//! The listeners in the isolated agent's network: the proxy, the name server, and the ports on which clients
//! that ignore the proxy variables arrive.

use std::collections::HashSet;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use rustix::net::SocketType;
use tokio::net::{TcpListener, TcpSocket, TcpStream, UdpSocket};

use super::resolver;
use crate::base::target::{Host, Target};
use crate::matcher::pattern::{HostPattern, Ports};
use crate::proxy::inbound::listener::accept_each;
use crate::proxy::inbound::sniff::EVERY_NAME;
use crate::sandbox::Network;

const BACKLOG: u32 = 4096;
const LOOPBACK: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];

/// Where connections from the agent's network go.
pub trait Exit: Send + Sync + 'static {
    /// A client that speaks to a proxy.
    fn proxy(&self, socket: TcpStream);
    /// A client that believes it has reached a server. `guess` is that server, unless the client names another.
    fn captured(&self, guess: Target, socket: TcpStream);
}

pub struct Capture {
    network: Arc<Network>,
    taken: Mutex<HashSet<SocketAddr>>,
}

impl Capture {
    pub fn new(network: Arc<Network>) -> Self {
        Self { network, taken: Mutex::default() }
    }

    pub fn open(&self, exit: &Arc<dyn Exit>, proxy: SocketAddr) -> Result<()> {
        let open = || {
            let address = (Ipv4Addr::LOCALHOST, 53).into();
            let names = self.network.socket(address, SocketType::DGRAM)?;
            rustix::net::bind(&names, &address)?;
            tokio::spawn(resolver::serve(UdpSocket::from_std(names.into())?));
            let proxy_exit = exit.clone();
            self.listen(proxy, move |socket| proxy_exit.proxy(socket))?;
            [80, 443].into_iter().try_for_each(|port| self.capture(exit, EVERY_NAME.into(), port, None))
        };
        open().context("cannot listen in the agent's network")
    }

    /// Adds the addresses that a client would dial for these hosts.
    pub fn add<'a>(&self, exit: &Arc<dyn Exit>, hosts: impl Iterator<Item = &'a HostPattern>) {
        for pattern in hosts {
            let (host, ports) = match pattern.ports() {
                Ports::Default => (pattern.host(), vec![80, 443]),
                Ports::Only(port) => (pattern.host(), vec![port]),
                Ports::Any => continue,
            };
            let addresses =
                host.as_ref().and_then(literal_addresses).unwrap_or_else(|| vec![EVERY_NAME.into()]);
            for (ip, port) in addresses.into_iter().flat_map(|ip| ports.iter().map(move |port| (ip, *port))) {
                match self.capture(exit, ip, port, host.clone().filter(|_| ip != EVERY_NAME)) {
                    Err(error) if ip.is_ipv4() => {
                        tracing::warn!("only the proxy leads to {pattern}: {error}")
                    }
                    _ => {}
                }
            }
        }
    }

    fn capture(&self, exit: &Arc<dyn Exit>, ip: IpAddr, port: u16, host: Option<Host>) -> io::Result<()> {
        if self.taken.lock().contains(&(ip, port).into()) {
            return Ok(());
        }
        if let (IpAddr::V4(ip), false) = (ip, ip.is_loopback()) {
            self.network.add_address(ip)?;
        }
        let (exit, guess) = (exit.clone(), Target { host: host.unwrap_or(ip.into()), port, tls: true });
        self.listen((ip, port).into(), move |socket| exit.captured(guess.clone(), socket))
    }

    fn listen(&self, address: SocketAddr, serve: impl Fn(TcpStream) + Send + 'static) -> io::Result<()> {
        let socket = self.tcp_socket(address)?;
        socket.bind(address)?;
        let listener: TcpListener = socket.listen(BACKLOG)?;
        self.taken.lock().insert(address);
        tokio::spawn(accept_each(listener, serve));
        Ok(())
    }

    fn tcp_socket(&self, address: SocketAddr) -> io::Result<TcpSocket> {
        Ok(TcpSocket::from_std_stream(self.network.socket(address, SocketType::STREAM)?.into()))
    }

    /// A connection to a server that the agent itself runs at this target, if there is one.
    pub async fn own_server(self: Arc<Self>, target: Target) -> Option<TcpStream> {
        let mut addresses = literal_addresses(&target.host)?;
        addresses.retain(|ip| ip.is_loopback() || ip.is_unspecified());
        if self.taken.lock().iter().any(|taken| taken.port() == target.port && taken.ip().is_loopback()) {
            return None;
        }
        for address in addresses.into_iter().map(|ip| SocketAddr::new(ip, target.port)) {
            let capture = self.clone();
            let Ok(Ok(socket)) = tokio::task::spawn_blocking(move || capture.tcp_socket(address)).await
            else {
                continue;
            };
            if let Ok(stream) = socket.connect(address).await {
                return Some(stream);
            }
        }
        None
    }
}

/// None for a name that a client asks the name server about.
fn literal_addresses(host: &Host) -> Option<Vec<IpAddr>> {
    let is_local = host.as_str() == "localhost" || host.as_str().ends_with(".localhost");
    host.ip().map(|ip| vec![ip]).or_else(|| is_local.then(|| LOOPBACK.to_vec()))
}
