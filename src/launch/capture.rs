//! The listeners in the isolated agent's network: the proxy, the name server, and the ports on which clients
//! that ignore the proxy variables arrive. Each name gets an address of its own, since in SSH or a database's protocol
//! nothing else tells which host the client wants.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;

use anyhow::{Context, Result};
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use rustix::net::SocketType;
use tokio::net::{TcpStream, UdpSocket};

use super::agent_network::{AgentNetwork, literal_addresses};
use super::publish::Mapping;
use super::resolver;
use crate::base::target::{Host, Target};
use crate::matcher::pattern::{HostPattern, Ports};
use crate::proxy::inbound::sniff::{SHARED_ADDRESS, stands_for_a_name};

const WEB_PORTS: [u16; 2] = [80, 443];
const MAX_NAMES: usize = 253;
/// Later names share an address, which HTTP can do, and leave the rest to the hosts of TCP rules.
const MAX_OTHER_NAMES: usize = 128;

/// Where connections from the agent's network go.
pub trait Exit: Send + Sync + 'static {
    /// A client that speaks to a proxy.
    fn proxy(&self, socket: TcpStream);
    /// A client that believes it has reached a server. `guess` is that server, unless the client names another.
    fn captured(&self, guess: Target, socket: TcpStream);
    /// Records a connection that was refused because nothing leads to its target.
    fn no_route(&self, target: Target) -> BoxFuture<'_, ()>;
    /// Records that a port of the agent's is open to this machine.
    fn published(&self, mapping: Mapping);
    /// Whether `localhost` in a rule is this machine.
    fn is_local(&self) -> bool;
}

/// The hosts of the rules that can let something through.
#[derive(Default)]
pub struct Routes {
    pub http: Vec<HostPattern>,
    pub tcp: Vec<HostPattern>,
}

pub struct Capture {
    pub network: Arc<AgentNetwork>,
    pub exit: Arc<dyn Exit>,
    table: Mutex<Table>,
}

#[derive(Default)]
struct Table {
    routes: Routes,
    /// In the order of their addresses.
    names: Vec<Host>,
    /// The latest name that got the shared address.
    latest_shared: Option<Host>,
    /// How a rule spells the host at a loopback or other literal address.
    spellings: HashMap<SocketAddr, Host>,
}

impl Capture {
    pub fn open(network: Arc<AgentNetwork>, exit: Arc<dyn Exit>, proxy: SocketAddr) -> Result<Arc<Self>> {
        let capture = Arc::new(Self { network, exit, table: Mutex::default() });
        capture.listen(proxy).context("cannot listen in the agent's network")?;
        Ok(capture)
    }

    fn listen(self: &Arc<Self>, proxy: SocketAddr) -> io::Result<()> {
        let (sockets, address) = (&self.network.sockets, (Ipv4Addr::LOCALHOST, 53).into());
        // Clients look for IPv4 addresses only if an interface has one besides 127.0.0.1.
        sockets.add_address(SHARED_ADDRESS)?;
        // Without it, each address is added when it is needed.
        sockets.take_every_address(SHARED_ADDRESS).ok();
        // It needs nftables. Without it a connection can reach the wrong server, but only one of the agent's own.
        sockets.confine_wildcard_listeners(SHARED_ADDRESS).ok();
        let (names, capture, exit) =
            (sockets.socket(address, SocketType::DGRAM)?, self.clone(), self.exit.clone());
        rustix::net::bind(&names, &address)?;
        tokio::spawn(resolver::serve(UdpSocket::from_std(names.into())?, move |name| {
            capture.address_for(name)
        }));
        self.network.listen(proxy, move |socket| exit.proxy(socket))?;
        WEB_PORTS.into_iter().try_for_each(|port| self.capture((SHARED_ADDRESS, port).into()))
    }

    /// Listens at the addresses that a client would dial for these hosts. Those of earlier routes stay, and are refused.
    pub fn set_routes(self: &Arc<Self>, routes: Routes) {
        let table = &mut *self.table.lock();
        table.routes = routes;
        // Backwards, so that of two spellings of one address the first TCP rule's stays.
        for pattern in table.routes.tcp.iter().chain(&table.routes.http).rev() {
            let literal = pattern.host().and_then(|host| Some((literal_addresses(&host)?, host)));
            // The shared address keeps the agent from taking the port on all addresses before a name is looked up.
            let addresses = literal.as_ref().map_or(vec![SHARED_ADDRESS.into()], |(all, _)| all.clone());
            for address in
                addresses.into_iter().flat_map(|ip| ports_of(pattern).map(move |port| (ip, port).into()))
            {
                table.spellings.extend(literal.iter().map(|(_, host)| (address, host.clone())));
                match self.capture(address) {
                    Err(error) if address.is_ipv4() => {
                        tracing::warn!("only the proxy leads to {pattern}: {error}")
                    }
                    _ => {}
                }
            }
        }
        for (index, name) in table.names.iter().enumerate() {
            self.capture_name(&table.routes, name, nth_address(index));
        }
    }

    /// Listens there before it returns, since the client connects as soon as it has the answer.
    fn address_for(self: &Arc<Self>, name: Host) -> Ipv4Addr {
        let table = &mut *self.table.lock();
        if let Some(index) = table.names.iter().position(|known| *known == name) {
            return nth_address(index);
        }
        let is_tcp = table.routes.tcp.iter().any(|pattern| pattern.matches_host(&name));
        if table.names.len() >= if is_tcp { MAX_NAMES } else { MAX_OTHER_NAMES } {
            table.latest_shared = Some(name);
            return SHARED_ADDRESS;
        }
        let address = nth_address(table.names.len());
        self.capture_name(&table.routes, &name, address);
        table.names.push(name);
        address
    }

    fn capture_name(self: &Arc<Self>, routes: &Routes, name: &Host, address: Ipv4Addr) {
        let patterns = routes.http.iter().chain(&routes.tcp).filter(|pattern| pattern.matches_host(name));
        for port in patterns.flat_map(ports_of).chain(WEB_PORTS) {
            // It fails where the agent has taken the port, which `set_routes` has warned of.
            self.capture((address, port).into()).ok();
        }
    }

    fn capture(self: &Arc<Self>, address: SocketAddr) -> io::Result<()> {
        let capture = self.clone();
        self.network.listen(address, move |socket| capture.serve(address, socket))
    }

    fn serve(&self, address: SocketAddr, socket: TcpStream) {
        let (table, port) = (self.table.lock(), address.port());
        let mut http_ports = table.routes.http.iter().flat_map(ports_of).chain(WEB_PORTS);
        // At the shared address only HTTP can say which host it wants, so nothing else is left waiting there.
        if address.ip() != SHARED_ADDRESS || http_ports.any(|known| known == port) {
            self.exit.captured(Target { host: table.host_at(address), port, tls: true }, socket);
        } else if let Some(host) = table.latest_shared.clone() {
            let exit = self.exit.clone();
            tokio::spawn(async move {
                exit.no_route(Target { host, port, tls: true }).await;
                drop(socket);
            });
        }
    }

    /// Whom a client that dialled this address wanted, as far as can be told. It is good for a report, not for a route.
    pub fn wanted_at(&self, address: SocketAddr) -> Option<Target> {
        let table = self.table.lock();
        let host = match address.ip() == SHARED_ADDRESS {
            true => table.latest_shared.clone()?,
            false => table.host_at(address),
        };
        let is_known = !host.ip().is_some_and(stands_for_a_name);
        is_known.then_some(Target { host, port: address.port(), tls: true })
    }
}

impl Table {
    fn host_at(&self, address: SocketAddr) -> Host {
        let name = (0..self.names.len()).find(|index| address.ip() == IpAddr::V4(nth_address(*index)));
        let known = name.and_then(|index| self.names.get(index)).or_else(|| self.spellings.get(&address));
        known.cloned().unwrap_or_else(|| address.ip().into())
    }
}

fn nth_address(index: usize) -> Ipv4Addr {
    Ipv4Addr::from_bits(SHARED_ADDRESS.to_bits() + 1 + index as u32)
}

fn ports_of(pattern: &HostPattern) -> impl Iterator<Item = u16> + use<> {
    let ports = match pattern.ports() {
        Ports::Default => WEB_PORTS.to_vec(),
        Ports::Only(port) => vec![port],
        Ports::Any => Vec::new(),
    };
    ports.into_iter()
}
