//! An isolated agent's network, as `run` uses it from outside: listening there, and connecting to the agent's servers.

use std::collections::HashSet;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::net::SocketType;
use tokio::net::{TcpSocket, TcpStream};

use crate::base::target::Host;
use crate::proxy::inbound::listener::accept_each;
use crate::proxy::inbound::sandbox::LocalPort;
use crate::sandbox::Network;

const BACKLOG: u32 = 4096;
pub const LOOPBACK: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];

pub struct AgentNetwork {
    pub sockets: Arc<Network>,
    /// Where Tollgate listens.
    taken: Mutex<HashSet<SocketAddr>>,
}

impl AgentNetwork {
    pub fn new(sockets: Arc<Network>) -> Arc<Self> {
        Arc::new(Self { sockets, taken: Mutex::default() })
    }

    /// Does nothing if Tollgate listens there already.
    pub fn listen(&self, address: SocketAddr, serve: impl Fn(TcpStream) + Send + 'static) -> io::Result<()> {
        // Held throughout, so that the listener is never taken for one of the agent's.
        let mut taken = self.taken.lock();
        if taken.contains(&address) {
            return Ok(());
        }
        let socket = self.tcp_socket(address)?;
        match (socket.bind(address), address.ip()) {
            (Err(error), IpAddr::V4(ip)) if error.kind() == io::ErrorKind::AddrNotAvailable => {
                self.sockets.add_address(ip).and_then(|()| socket.bind(address))?
            }
            (bound, _) => bound?,
        }
        tokio::spawn(accept_each(socket.listen(BACKLOG)?, serve));
        taken.insert(address);
        Ok(())
    }

    pub fn is_taken(&self, address: SocketAddr) -> bool {
        self.taken.lock().contains(&address)
    }

    /// Whether Tollgate listens on this port of the agent's loopback.
    pub fn has_loopback_port(&self, port: u16) -> bool {
        self.taken.lock().iter().any(|taken| taken.port() == port && taken.ip().is_loopback())
    }

    /// Connects to a server that the agent itself runs, and never to a listener of Tollgate's.
    pub async fn own_server(self: Arc<Self>, mut addresses: Vec<IpAddr>, port: u16) -> LocalPort {
        addresses.retain(|ip| ip.is_loopback() || ip.is_unspecified());
        if self.has_loopback_port(port) {
            return LocalPort::Captured;
        }
        for address in addresses.into_iter().map(|ip| SocketAddr::new(ip, port)) {
            let network = self.clone();
            let Ok(Ok(socket)) = tokio::task::spawn_blocking(move || network.tcp_socket(address)).await
            else {
                continue;
            };
            // TCP lets a socket connect to itself, if it happens to be given the very port that it dials.
            if let Ok(stream) = socket.connect(address).await
                && stream.local_addr().ok() != Some(address)
            {
                // A reload may have captured the port meanwhile.
                return if self.has_loopback_port(port) {
                    LocalPort::Captured
                } else {
                    LocalPort::Own(stream)
                };
            }
        }
        LocalPort::Closed
    }

    fn tcp_socket(&self, address: SocketAddr) -> io::Result<TcpSocket> {
        Ok(TcpSocket::from_std_stream(self.sockets.socket(address, SocketType::STREAM)?.into()))
    }
}

/// None for a name that a client asks the name server about.
pub fn literal_addresses(host: &Host) -> Option<Vec<IpAddr>> {
    host.ip().map(|ip| vec![ip]).or_else(|| host.is_localhost().then(|| LOOPBACK.to_vec()))
}
