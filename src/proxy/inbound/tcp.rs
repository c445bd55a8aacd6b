//! A client's side of a connection under `protocol = "tcp"`. It is judged before a byte is read, since in many
//! protocols the server speaks first.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use tokio::io::AsyncReadExt;
use tokio::sync::Notify;

use super::client::Client;
use super::replay::Replay;
use crate::base::refusal::Refusal;
use crate::base::target::Target;
use crate::proxy::protocol::tcp::{self, Passthrough};
use crate::proxy::state::ProxyState;
use crate::run::Run;

/// On a CONNECT from a gateway's launcher. It asks for no tunnel, and reports a connection that found no route.
pub const NO_ROUTE_HEADER: &str = "tollgate-no-route";
/// What is taken from a client while its connection is held. The rest waits in the kernel.
const MAX_EARLY: usize = 16 << 10;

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
        passthrough.relay(Replay::new(early, client)).await;
    }
}

async fn hangs_up(client: &mut Client, early: &mut Vec<u8>) {
    while early.len() < MAX_EARLY {
        if !client.read_buf(early).await.is_ok_and(|length| length > 0) {
            return;
        }
    }
    std::future::pending().await
}
