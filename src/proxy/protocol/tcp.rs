//! `intercept = false`: a TLS connection that is passed through unread, on the strength of its host alone.

use std::sync::Arc;

use http::Method;

use crate::base::refusal::Refusal;
use crate::base::target::Target;
use crate::proxy::admit::judge::passes_unread;
use crate::proxy::admit::{Call, Candidate, Refused, Watch, admit};
use crate::proxy::exchange::Exchange;
use crate::proxy::state::ProxyState;
use crate::quota::slots::RELAY_BYTES;
use crate::run::Run;
use crate::upstream::dial::Duplex;

pub struct Passthrough {
    /// Records the connection once it closes.
    _exchange: Exchange,
    server: Box<dyn Duplex>,
    watch: Watch,
}

/// None if the connection is to be intercepted. A refusal is not recorded here, but with each request that gets it.
pub async fn connect(
    state: &Arc<ProxyState>,
    run: &Arc<Run>,
    target: &Target,
) -> Result<Option<Passthrough>, Refusal> {
    if !passes_unread(state, run, target).await? {
        return Ok(None);
    }
    match Box::pin(open(state, run, target)).await {
        Ok(passthrough) => Ok(Some(passthrough)),
        // The policy may have changed while it waited.
        Err(_) if !passes_unread(state, run, target).await? => Ok(None),
        Err(refusal) => Err(refusal),
    }
}

async fn open(state: &Arc<ProxyState>, run: &Arc<Run>, target: &Target) -> Result<Passthrough, Refusal> {
    let mut exchange = Exchange::open(state.clone(), run.clone());
    exchange.is_recorded = false;
    exchange.take_slot(RELAY_BYTES)?;
    exchange.describe(&Method::CONNECT, &target.to_string());
    let call = Call::tcp(target.clone(), exchange.account());

    let cause = |refused: Refused| refused.into_parts().2;
    let admitted = admit(Candidate::inspect(exchange, call).await.map_err(cause)?).await.map_err(cause)?;
    let watch = admitted.watch();
    let (mut exchange, server) = admitted.into_connection().map_err(cause)?;
    (exchange.is_recorded, exchange.record.status) = (true, Some(200));
    exchange.sending();
    Ok(Passthrough { _exchange: exchange, server, watch })
}

impl Passthrough {
    /// Ends when either side closes, or when a reload or a new mark takes the permission away.
    pub async fn relay(self, client: impl Duplex) {
        let (mut client, mut server) = (self.watch.guard(client), self.watch.guard_server(self.server));
        tokio::select! {
            _ = tokio::io::copy_bidirectional(&mut client, &mut server) => {}
            () = self.watch.withdrawn() => {}
        }
    }
}
