//! Confirming: after the last wait, the call's verdict and price must still stand.
//!
//! A call may wait for its body, a person, DNS, money, a key and a connection. A reload or a new mark during any of
//! those sends it round again. [`confirm`] is what guarantees that. Steps that tell the outside world anything, such as
//! a DNS query or a question to a person, call [`recheck`] first as well.

use super::connect::{Connected, Link};
use super::judge::{self, Judged, NotDenied};
use super::price::{Billing, Priced};
use super::{Call, Stop};
use crate::base::refusal::Refusal;
use crate::credential::swap::Swaps;
use crate::pin;
use crate::store::Store;

/// Proof that the call has passed every step, under the policy and the marks that are in force now.
pub(super) struct Confirmed(Box<Terms>);

/// What the steps have settled. Behind a [`Confirmed`] it can only be read.
pub(super) struct Terms {
    pub ruling: NotDenied,
    pub swaps: Swaps,
    pub billing: Billing,
    pub link: Link,
    pub is_approved: bool,
}

impl Confirmed {
    pub fn into_terms(self) -> Terms {
        *self.0
    }
}

impl std::ops::Deref for Confirmed {
    type Target = Terms;

    fn deref(&self) -> &Terms {
        &self.0
    }
}

pub(super) async fn confirm(Connected { priced, link, .. }: Connected<'_>) -> Result<Confirmed, Stop> {
    let Priced { mut judged, swaps, billing, .. } = priced;
    recheck(&mut judged).await?;
    judged.round.exchange.run.check_active()?;
    let is_approved = !judged.round.history.answered.is_empty();
    Ok(Confirmed(Terms { ruling: judged.ruling, swaps, billing, link, is_approved }.into()))
}

/// Stops a round whose ruling is out of date. Without a wait since the last look, it only compares two pointers.
pub(super) async fn recheck(judged: &mut Judged<'_>) -> Result<(), Stop> {
    if judged.round.waits.any() {
        judged.round.exchange.state.store.ready().await?;
        refuse_changed_tools(&judged.round.exchange.state.store, pinned_tools(&judged.round.call)).await?;
        recheck_marks_and_spend(judged).await?;
        judged.round.exchange.run.check_active()?;
        judged.round.waits.clear();
    }
    let round = &judged.round;
    if round.exchange.state.is_current(&round.snapshot.settings) { Ok(()) } else { Err(Stop::Stale) }
}

/// The first look at the pins of a call's MCP tools.
pub(super) async fn check_pins(judged: &mut Judged<'_>) -> Result<(), Stop> {
    if !pinned_tools(&judged.round.call).is_empty() {
        judged.round.waits.note();
        Box::pin(recheck(judged)).await?;
    }
    Ok(())
}

/// The server and the name of each MCP tool that it calls.
pub(super) fn pinned_tools(call: &Call) -> Vec<(String, String)> {
    let tools = call.tools.iter().filter(|_| call.mcp().is_some());
    tools.map(|tool| (tool.server.clone(), tool.name.clone())).collect()
}

pub(super) async fn refuse_changed_tools(store: &Store, tools: Vec<(String, String)>) -> Result<(), Refusal> {
    if tools.is_empty() {
        return Ok(());
    }
    let withheld = store.read(move |tx| {
        for (server, name) in tools {
            if tx.is_withheld(&server, &name)? {
                return Ok(Some(pin::changed(&format!("The tool {name:?} is new or has changed"), &server)));
            }
        }
        Ok(None)
    });
    withheld.await?.map_or(Ok(()), Err)
}

async fn recheck_marks_and_spend(Judged { round, ruling, .. }: &Judged<'_>) -> Result<(), Stop> {
    let Some(then) = &ruling.progress else { return Ok(()) };
    let run = &round.exchange.run;
    let now = judge::read_progress(&round.exchange.state, run, &round.history.own_marks).await?;
    // An approval is for the marks that it showed, so any new mark means a new round.
    if !now.marks.keys().eq(then.marks.keys()) {
        return Err(Stop::Stale);
    }
    // The spend changes all the time, and matters only where it changes a verdict.
    let stands = now.spent == then.spent
        || judge::evaluate(run, round.snapshot, &round.call, Some(&now))
            .await
            .is_ok_and(|again| again.is_same_as(ruling));
    if stands { Ok(()) } else { Err(Stop::Stale) }
}
