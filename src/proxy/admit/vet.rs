//! Vetting: resolving the destination once, and keeping only the addresses that the guard lets through.
//!
//! It comes after approval because a DNS query alone can carry data out.

use super::approve::Approved;
use super::call::Carrier;
use super::price::{Billing, Priced};
use super::{Stop, confirm};
use crate::audit::Flag;
use crate::upstream::route::Addresses;

/// Proof that no address of the call is internal, unless its rule opens it, and that none is a cloud metadata service
/// or Tollgate itself.
pub(super) struct Vetted<'a> {
    pub priced: Priced<'a>,
    /// The only ones that can be dialled. None for a call that does not use the network.
    pub addresses: Option<Addresses>,
    _proof: (),
}

pub(super) async fn vet(Approved { mut priced, .. }: Approved<'_>) -> Result<Vetted<'_>, Stop> {
    let judged = &mut priced.judged;
    confirm::recheck(judged).await?;
    let (call, router) = (&judged.round.call, &judged.round.snapshot.settings.upstream.router);
    let addresses = match &call.carrier {
        Carrier::Socket(message) => Some(message.addresses.clone()),
        _ if call.protocol.checks().address_guard => {
            Some(router.vet(&call.target, |ip| judged.ruling.decision.opens(ip)).await?)
        }
        _ => None,
    };
    if let Billing::Model(metered) = &mut priced.billing
        && let Some(refusal) = metered.refusal_if_public.take()
        && !addresses.as_ref().is_some_and(Addresses::are_internal)
    {
        priced.judged.round.exchange.record.flags.retain(|flag| *flag != Flag::Unpriced);
        return Err(refusal.into());
    }
    Ok(Vetted { priced, addresses, _proof: () })
}
