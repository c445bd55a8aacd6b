//! Connecting: fetching the real keys and opening the connection. Both can be slow, so they come before `confirm`.
//! The server is told nothing yet beyond the TLS handshake.

use super::mark::Marked;
use super::price::Priced;
use super::{Protocol, Stop, confirm};
use crate::base::refusal::Refusal;
use crate::upstream::Line;
use crate::upstream::dial::{Duplex, Idle};
use crate::upstream::route::Addresses;

/// Proof that nothing is left to wait for.
pub(super) struct Connected<'a> {
    pub priced: Priced<'a>,
    pub link: Link,
    _proof: (),
}

/// What the call will leave on.
pub(super) enum Link {
    Http(Line, Addresses),
    Tcp(Box<dyn Duplex>, Addresses),
    /// Its protocol has a channel already: a WebSocket, a pipe or a reply.
    Existing,
}

pub(super) async fn connect(Marked { mut priced, addresses, .. }: Marked<'_>) -> Result<Connected<'_>, Stop> {
    let Priced { judged, swaps, .. } = &mut priced;
    let protocol = judged.round.call.protocol;
    let Some(addresses) = addresses.filter(|_| protocol.checks().address_guard) else {
        return Ok(Connected { priced, link: Link::Existing, _proof: () });
    };
    swaps.fetch(&judged.round.exchange.state.broker, &judged.round.exchange.run).await?;
    if judged.ruling.progress.is_none() {
        judged.round.waits.give_way().await;
    }
    confirm::recheck(judged).await?;

    let round = &judged.round;
    let (upstream, run) = (&round.snapshot.settings.upstream, &round.exchange.run);
    let connecting = async {
        Ok::<_, Refusal>(match protocol {
            Protocol::Tls | Protocol::Tcp => {
                // A database's or a shell's connection may rightly be silent for hours.
                let idle = if protocol == Protocol::Tcp { Idle::Allowed } else { Idle::Limited };
                Link::Tcp(Box::pin(upstream.connect_raw(&addresses, idle)).await?, addresses)
            }
            _ => Link::Http(upstream.line(&addresses, round.call.head.version).await?, addresses),
        })
    };
    let link = tokio::select! {
        biased;
        link = connecting => link?,
        () = run.ended() => return Err(run.ended_refusal().into()),
    };
    Ok(Connected { priced, link, _proof: () })
}
