//! A client's side of a connection under `protocol = "tcp"`. It is judged before a byte is read, since in many
//! protocols the server speaks first.

use std::io;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use futures_util::stream::{self, StreamExt, TryStreamExt};
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::sync::Notify;
use tokio_util::io::{ReaderStream, StreamReader};

use super::client::Client;
use super::replay::Replay;
use super::sniff::{self, Sniffed};
use crate::base::refusal::Refusal;
use crate::base::target::Target;
use crate::proxy::protocol::tcp::{self, Passthrough};
use crate::proxy::state::ProxyState;
use crate::run::Run;
use crate::tls::listener::TLS_HANDSHAKE;

/// On a CONNECT from a gateway's launcher. It asks for no tunnel, and reports a connection that found no route.
pub const NO_ROUTE_HEADER: &str = "tollgate-no-route";
/// What is taken from a client while its connection is held. The rest waits in the kernel.
const MAX_EARLY: usize = 16 << 10;
const READ_SIZE: usize = 8 << 10;

/// A connection that has not been refused so far.
pub(super) enum Opening {
    Open(Box<Passthrough>),
    /// It waits for a person.
    Held(BoxFuture<'static, Result<Passthrough, Refusal>>),
}

impl Opening {
    pub async fn begin(state: &Arc<ProxyState>, run: &Arc<Run>, target: Target) -> Result<Self, Refusal> {
        let held = Arc::new(Notify::new());
        let mut connecting = Box::pin(tcp::connect_tcp(state.clone(), run.clone(), target, held.clone()));
        tokio::select! {
            connected = &mut connecting => Ok(Self::Open(connected?.into())),
            () = held.notified() => Ok(Self::Held(connecting)),
        }
    }

    /// `early` holds what the client has sent so far.
    pub async fn relay(self, mut client: Client, mut early: Vec<u8>) {
        let passthrough = match self {
            Self::Open(passthrough) => *passthrough,
            Self::Held(connecting) => tokio::select! {
                biased;
                // What a client sent before it gave up must not be delivered by a late approval.
                () = hangs_up(&mut client, &mut early) => return,
                connected = connecting => match connected {
                    Ok(passthrough) => passthrough,
                    Err(_) => return,
                },
            },
        };
        // The check is part of the client's half alone, so that a server can still speak first.
        let (mut reader, writer) = tokio::io::split(client);
        let check = passthrough.server_name_check();
        let checked = async move {
            if begins_tls(&mut reader, &mut early).await?
                && let Some(Sniffed::Tls { server_name: Some(name) }) =
                    sniff::read(&mut reader, &mut early).await
            {
                check(name).map_err(io::Error::other)?;
            }
            io::Result::Ok(ReaderStream::with_capacity(Replay::new(early, reader), READ_SIZE))
        };
        let reader = StreamReader::new(stream::once(checked).try_flatten().boxed());
        passthrough.relay(tokio::io::join(reader, writer)).await;
    }
}

/// Whether the client's first bytes are the type and the major version of a TLS handshake record.
async fn begins_tls(client: &mut (impl AsyncRead + Unpin), early: &mut Vec<u8>) -> io::Result<bool> {
    while matches!(early[..], [] | [TLS_HANDSHAKE]) {
        early.reserve(READ_SIZE);
        if client.read_buf(early).await? == 0 {
            break;
        }
    }
    Ok(early.starts_with(&[TLS_HANDSHAKE, 3]))
}

async fn hangs_up(client: &mut Client, early: &mut Vec<u8>) {
    while early.len() < MAX_EARLY {
        if !client.read_buf(early).await.is_ok_and(|length| length > 0) {
            return;
        }
    }
    std::future::pending().await
}
