//! Systems without Linux's namespaces. No value of these types can exist.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::process::Command;
use std::sync::Arc;

use anyhow::{Result, bail};
use rustix::net::SocketType;
use rustix::process::Pid;
use tokio::sync::Notify;

use super::{Bounds, Plan, Unavailable};
use crate::base::dir::Dir;

pub enum Sandbox {}

pub enum Network {}

impl Sandbox {
    pub fn create(
        _: Bounds,
        _: impl FnOnce(&mut Command) -> io::Result<()>,
    ) -> Result<Result<Self, Unavailable>> {
        let fix = "Run the agent in a container whose only way out is `tollgate serve`".into();
        Ok(Err(Unavailable { cause: "isolation needs Linux".into(), fix }))
    }

    pub fn handles(&self) -> io::Result<(Pid, Dir)> {
        match *self {}
    }

    pub fn network(&self) -> Arc<Network> {
        match *self {}
    }

    pub fn start(self, _: &Plan, _: Arc<Notify>) -> Result<Pid> {
        match self {}
    }
}

impl Network {
    pub fn socket(&self, _: SocketAddr, _: SocketType) -> io::Result<OwnedFd> {
        match *self {}
    }

    pub fn take_every_address(&self, _: Ipv4Addr) -> io::Result<()> {
        match *self {}
    }

    pub fn confine_wildcard_listeners(&self, _: Ipv4Addr) -> io::Result<()> {
        match *self {}
    }

    pub fn handshake_socket(&self) -> io::Result<OwnedFd> {
        match *self {}
    }

    pub fn init(&self) -> Pid {
        match *self {}
    }

    pub fn add_address(&self, _: Ipv4Addr) -> io::Result<()> {
        match *self {}
    }
}

pub fn enter(_: i32, _: i32) -> Result<u8> {
    bail!("isolation needs Linux")
}
