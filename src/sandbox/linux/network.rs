//! Sockets of the agent's network namespace, for use outside it. A socket stays in the namespace that it was
//! made in, so `init` makes them and hands them over.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use parking_lot::Mutex;
use rustix::net::{AddressFamily, SocketFlags, SocketType, ipproto, socket_with};
use rustix::process::Pid;

use super::{channel, netlink, sys};

/// Of all TCP packets, keeps the two answers to a new connection: SYN+ACK, and RST+ACK with no sequence number.
const HANDSHAKE_ANSWERS: [(u16, u8, u8, u32); 8] = [
    (0xb1, 0, 0, 0),    // x = the length of the IP header
    (0x50, 0, 0, 13),   // load the TCP flags
    (0x15, 3, 0, 0x12), // SYN+ACK: keep
    (0x15, 0, 3, 0x14), // not RST+ACK: drop
    (0x40, 0, 0, 4),    // load the sequence number
    (0x15, 0, 1, 0),    // not zero: drop
    (0x06, 0, 0, 80),   // keep the headers
    (0x06, 0, 0, 0),    // drop
];

/// The kinds of socket that `init` makes, as the byte that asks for each.
mod order {
    pub const TCP: u8 = 0;
    pub const TCP6: u8 = 1;
    pub const UDP: u8 = 2;
    pub const UDP6: u8 = 3;
    pub const RAW_TCP: u8 = 4;
    pub const ROUTES: u8 = 5;
    pub const FILTERS: u8 = 6;
}

pub struct Network {
    to_init: Mutex<UnixStream>,
    init: Pid,
}

impl Network {
    pub(super) fn new(to_init: UnixStream, init: Pid) -> Self {
        Self { to_init: to_init.into(), init }
    }

    /// A process that is in this network.
    pub fn init(&self) -> Pid {
        self.init
    }

    /// A non-blocking socket that can be bound or connected to this address.
    pub fn socket(&self, address: SocketAddr, kind: SocketType) -> io::Result<OwnedFd> {
        self.fetch(match (kind == SocketType::DGRAM, address.is_ipv6()) {
            (false, false) => order::TCP,
            (false, true) => order::TCP6,
            (true, false) => order::UDP,
            (true, true) => order::UDP6,
        })
    }

    /// A non-blocking socket that gets a copy of the IPv4 packet with which each new connection is accepted or refused.
    pub fn handshake_socket(&self) -> io::Result<OwnedFd> {
        let socket = self.fetch(order::RAW_TCP)?;
        sys::attach_filter(socket.as_fd(), &HANDSHAKE_ANSWERS).map(|()| socket)
    }

    /// The owner of a user namespace has every capability in it, so this works from outside.
    pub fn add_address(&self, address: Ipv4Addr) -> io::Result<()> {
        sys::add_to_loopback(self.fetch(order::UDP)?.as_fd(), address)
    }

    /// A connection to any IPv4 address then ends on loopback, where it is seen. `own` has been added before.
    pub fn take_every_address(&self, own: Ipv4Addr) -> io::Result<()> {
        netlink::send(&self.fetch(order::ROUTES)?, &netlink::local_route(own))
    }

    /// Keeps a server that listens on all addresses to loopback and `own`, so that it does not answer for other hosts.
    pub fn confine_wildcard_listeners(&self, own: Ipv4Addr) -> io::Result<()> {
        netlink::send(&self.fetch(order::FILTERS)?, &netlink::wildcard_filter(own))
    }

    fn fetch(&self, order: u8) -> io::Result<OwnedFd> {
        let mut init = self.to_init.lock();
        init.write_all(&[order])?;
        let socket = channel::receive_descriptor(&init)?;
        socket.ok_or_else(|| io::Error::other("no such socket can be made in the agent's network"))
    }
}

fn make(order: u8) -> io::Result<OwnedFd> {
    let (family, kind, protocol) = match order {
        order::TCP => (AddressFamily::INET, SocketType::STREAM, None),
        order::TCP6 => (AddressFamily::INET6, SocketType::STREAM, None),
        order::UDP => (AddressFamily::INET, SocketType::DGRAM, None),
        order::UDP6 => (AddressFamily::INET6, SocketType::DGRAM, None),
        order::RAW_TCP => (AddressFamily::INET, SocketType::RAW, Some(ipproto::TCP)),
        order::ROUTES => (AddressFamily::NETLINK, SocketType::RAW, None),
        order::FILTERS => (AddressFamily::NETLINK, SocketType::RAW, Some(rustix::net::netlink::NETFILTER)),
        _ => return Err(io::ErrorKind::InvalidInput.into()),
    };
    Ok(socket_with(family, kind, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, protocol)?)
}

pub fn raise_loopback() -> io::Result<()> {
    sys::raise_loopback(make(order::UDP)?.as_fd())
}

/// `init`'s side. Returns when `run` has gone.
pub fn supply(mut run: UnixStream) -> io::Result<()> {
    let mut order = [0];
    loop {
        run.read_exact(&mut order)?;
        let socket = make(order[0]);
        channel::send_descriptor(&run, socket.as_ref().ok().map(AsFd::as_fd))?;
    }
}
