//! Connections that pass unread, on the strength of their host and port alone: TLS under `intercept = false`, and
//! anything under `protocol = "tcp"`.

use std::sync::Arc;
use std::time::Duration;

use http::Method;
use tokio::sync::Notify;
use tokio_util::io::InspectReader;

use crate::audit::Record;
use crate::base::refusal::{Reason, Refusal, Remedy};
use crate::base::target::{Host, Target};
use crate::proxy::admit::judge::{self, passes_unread};
use crate::proxy::admit::{Call, Candidate, Refused, Watch, admit};
use crate::proxy::exchange::Exchange;
use crate::proxy::state::ProxyState;
use crate::quota::slots::RELAY_BYTES;
use crate::run::Run;
use crate::upstream::dial::Duplex;

/// How long a proxy that is closing waits for the server, once the client has sent its last byte.
const LAST_REPLY_WITHIN: Duration = Duration::from_secs(1);

pub struct Passthrough {
    /// Records the connection once it closes.
    exchange: Exchange,
    server: Box<dyn Duplex>,
    watch: Watch,
    target: Target,
}

/// None if the connection is to be intercepted. A refusal is not recorded here, but with each request that gets it.
pub async fn connect_tls(
    state: &Arc<ProxyState>,
    run: &Arc<Run>,
    target: &Target,
) -> Result<Option<Passthrough>, Refusal> {
    if !passes_unread(state, run, target).await? {
        return Ok(None);
    }
    let mut exchange = Exchange::open(state.clone(), run.clone());
    exchange.is_recorded = false;
    exchange.take_slot(RELAY_BYTES)?;
    exchange.describe(&Method::CONNECT, &target.to_string());
    let call = Call::tls(target.clone(), exchange.account());
    match Box::pin(open(exchange, call)).await.map_err(|refused| refused.into_parts().2) {
        Ok(passthrough) => Ok(Some(passthrough)),
        // The policy may have changed while it waited.
        Err(_) if !passes_unread(state, run, target).await? => Ok(None),
        Err(refusal) => Err(refusal),
    }
}

/// A refusal is recorded. `on_hold` is told if the connection begins to wait for a person.
pub async fn connect_tcp(
    state: Arc<ProxyState>,
    run: Arc<Run>,
    target: Target,
    on_hold: Arc<Notify>,
) -> Result<Passthrough, Refusal> {
    let mut exchange = Exchange::open(state, run);
    exchange.on_hold = Some(on_hold);
    exchange.describe(&Method::CONNECT, &target.tcp_url());
    exchange.take_slot(RELAY_BYTES).map_err(|refusal| exchange.note(refusal))?;
    let call = Call::tcp(target, exchange.account());
    open(exchange, call).await.map_err(|refused| {
        let (mut exchange, call, mut refusal) = refused.into_parts();
        if refusal.reason == Reason::InternalAddress && refusal.remedy.is_some() {
            refusal = refusal.remedy(Remedy::by_flag(format!(
                "To allow it, set `internal = true` on its TCP rule or, beside `--allow-tcp`, pass `--allow-internal {}`.",
                call.target.host_and_port()
            )));
        }
        exchange.note(refusal)
    })
}

/// What is said of a connection that no rule opens.
pub fn no_route(state: &ProxyState, target: &Target) -> Refusal {
    let settings = state.settings();
    judge::tcp::no_route(&settings.config, &settings.upstream.router, target)
}

/// Records a connection that failed before it could be judged, since nothing led to its target.
pub fn record_no_route(state: &Arc<ProxyState>, run: &Arc<Run>, target: &Target) -> Refusal {
    let mut exchange = Exchange::open(state.clone(), run.clone());
    exchange.describe(&Method::CONNECT, &target.tcp_url());
    exchange.note(no_route(state, target))
}

async fn open(exchange: Exchange, call: Call) -> Result<Passthrough, Refused> {
    let target = call.target.clone();
    let admitted = admit(Candidate::inspect(exchange, call).await?).await?;
    let watch = admitted.watch();
    let (mut exchange, server) = admitted.into_connection()?;
    (exchange.is_recorded, exchange.record.status) = (true, Some(200));
    exchange.sending();
    Ok(Passthrough { exchange, server, watch, target })
}

impl Passthrough {
    /// Judges the server name of a TLS handshake on this connection. A refusal is recorded.
    pub fn server_name_check(&self) -> impl FnOnce(Host) -> Result<(), Refusal> + Send + use<> {
        let (state, run, target) =
            (self.exchange.state.clone(), self.exchange.run.clone(), self.target.clone());
        move |name| {
            judge::tcp::check_server_name(&state, &target, name).map_err(|refusal| {
                let mut exchange = Exchange::open(state, run);
                exchange.describe(&Method::CONNECT, &target.tcp_url());
                exchange.note(refusal)
            })
        }
    }

    /// Ends when both sides have closed, or when a reload or a new mark takes the permission away.
    pub async fn relay(self, client: impl Duplex) {
        let Self { mut exchange, server, watch, .. } = self;
        let (state, client_is_done) = (exchange.state.clone(), Notify::new());
        // Counted in the record itself, so that a connection which is cut has its numbers too.
        let Record { bytes_sent, bytes_received, .. } = &mut *exchange.record;
        let (sent, received) = (bytes_sent.insert(0), bytes_received.insert(0));
        let mut client = InspectReader::new(watch.guard(client), |bytes: &[u8]| match bytes.len() {
            0 => client_is_done.notify_one(),
            length => *sent += length as u64,
        });
        let mut server =
            InspectReader::new(watch.guard_server(server), |bytes: &[u8]| *received += bytes.len() as u64);
        // A server need not close in turn, and `run` would wait for it after its agent has gone.
        let abandoned = async {
            client_is_done.notified().await;
            state.draining.cancelled().await;
            tokio::time::sleep(LAST_REPLY_WITHIN).await;
        };
        let cause = tokio::select! {
            copied = tokio::io::copy_bidirectional(&mut client, &mut server) => {
                copied.err().and_then(|error| Refusal::behind(&error))
            }
            () = watch.withdrawn() => watch.check().await.err(),
            () = abandoned => None,
        };
        exchange.record.message = cause.map(|refusal| exchange.mask(&refusal.message));
    }
}
