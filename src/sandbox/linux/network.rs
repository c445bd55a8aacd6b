//! Sockets of the agent's network namespace, for use outside it. A socket stays in the namespace that it was
//! made in, so `init` makes them and hands them over.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use parking_lot::Mutex;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

use super::{channel, sys};

pub struct Network(Mutex<UnixStream>);

impl Network {
    pub(super) fn new(to_init: UnixStream) -> Self {
        Self(to_init.into())
    }

    /// A non-blocking socket that can be bound or connected to this address.
    pub fn socket(&self, address: SocketAddr, kind: SocketType) -> io::Result<OwnedFd> {
        let mut init = self.0.lock();
        init.write_all(&[address.is_ipv6().into(), (kind == SocketType::DGRAM).into()])?;
        let socket = channel::receive_descriptor(&init)?;
        socket.ok_or_else(|| io::Error::other("no such socket can be made in the agent's network"))
    }

    /// The owner of a user namespace has every capability in it, so this works from outside.
    pub fn add_address(&self, address: Ipv4Addr) -> io::Result<()> {
        sys::add_to_loopback(self.socket((address, 0).into(), SocketType::DGRAM)?.as_fd(), address)
    }
}

fn make(is_ipv6: bool, is_datagram: bool) -> io::Result<OwnedFd> {
    let family = if is_ipv6 { AddressFamily::INET6 } else { AddressFamily::INET };
    let kind = if is_datagram { SocketType::DGRAM } else { SocketType::STREAM };
    Ok(socket_with(family, kind, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None)?)
}

pub fn raise_loopback() -> io::Result<()> {
    sys::raise_loopback(make(false, true)?.as_fd())
}

/// `init`'s side. Returns when `run` has gone.
pub fn supply(mut run: UnixStream) -> io::Result<()> {
    let mut order = [0; 2];
    loop {
        run.read_exact(&mut order)?;
        let socket = make(order[0] != 0, order[1] != 0);
        channel::send_descriptor(&run, socket.as_ref().ok().map(AsFd::as_fd))?;
    }
}
