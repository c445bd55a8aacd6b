//! A client's connection to the proxy, with or without TLS, and the slot that it holds while it is open.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

use crate::proxy::state::ProxyState;
use crate::quota::slots::ConnectionSlot;
use crate::tls::listener::Greeting;
use crate::upstream::idle::IdleLimited;
use crate::upstream::reading::{ONE_RECORD, ReadAhead};

pub type Socket = ReadAhead<IdleLimited>;

pub struct Client {
    pub stream: Greeting<Socket>,
    pub slot: Arc<ConnectionSlot>,
}

pub fn socket(state: &ProxyState, socket: TcpStream, slot: &ConnectionSlot) -> Socket {
    let socket = IdleLimited::for_writes(socket, state.settings().config.upstream.idle_timeout.0);
    ReadAhead::new(socket, ONE_RECORD, slot.account.clone())
}

macro_rules! either {
    ($client:ident.$method:ident($($argument:expr),*)) => {
        match &mut $client.stream {
            Greeting::Plain(stream) => Pin::new(stream).$method($($argument),*),
            Greeting::Tls(stream) => Pin::new(stream).$method($($argument),*),
        }
    };
}

impl AsyncRead for Client {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        either!(self.poll_read(cx, buf))
    }
}

impl AsyncWrite for Client {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        either!(self.poll_write(cx, buf))
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        either!(self.poll_write_vectored(cx, bufs))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        either!(self.poll_flush(cx))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        either!(self.poll_shutdown(cx))
    }
}
