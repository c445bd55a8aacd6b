//! Marking the run. Marks are committed before the call leaves, so the agent never holds a reply that the run is
//! not marked for.

use super::price::Priced;
use super::reserve::Reserved;
use super::watch::Flow;
use super::{Stop, confirm};
use crate::base::refusal::Refusal;
use crate::base::text::shorten;
use crate::config::values::Verdict;
use crate::policy::Decision;
use crate::proxy::exchange::Exchange;
use crate::run::marks;
use crate::upstream::route::Addresses;

/// Proof that the marks of every matching rule are committed.
pub(super) struct Marked<'a> {
    pub priced: Priced<'a>,
    pub addresses: Option<Addresses>,
    _proof: (),
}

pub(super) async fn mark(Reserved { mut priced, addresses, .. }: Reserved<'_>) -> Result<Marked<'_>, Stop> {
    let judged = &mut priced.judged;
    if !judged.ruling.decision.marks.is_empty() {
        // After this, the same mark from another call could not be told from this call's own.
        confirm::recheck(judged).await?;
        let marks = &judged.ruling.decision.marks;
        // The agent can send on a two-way connection what it has read there. So its own marks count against it,
        // and `confirm` sends it round again to be judged under them.
        let counts_own = Flow::of(&judged.round.call, &priced.billing) == Flow::TwoWay;
        if let Some(before) = judged.ruling.progress.as_ref().filter(|_| !counts_own) {
            let new = marks.iter().filter(|mark| !before.marks.contains_key(*mark));
            judged.round.history.own_marks.extend(new.cloned());
        }
        commit(judged.round.exchange, marks).await?;
        if counts_own {
            // A quick commit may be done before it is awaited, and the marks must be read again all the same.
            judged.round.waits.note();
        }
    }
    Ok(Marked { priced, addresses, _proof: () })
}

/// A denied call reads nothing, so only the rule that denied it marks the run.
pub(super) async fn for_denial(exchange: &Exchange, decision: &Decision) -> Result<(), Refusal> {
    match &decision.rule {
        Some(rule) if rule.action == Verdict::Deny => commit(exchange, &rule.marks).await,
        _ => Ok(()),
    }
}

async fn commit(exchange: &Exchange, new: &[String]) -> Result<(), Refusal> {
    Ok(marks::add(&exchange.state.store, &exchange.run, new, &cause(exchange)).await?)
}

/// What an approver is told has marked the run.
pub(super) fn cause(exchange: &Exchange) -> String {
    match exchange.record.tools.as_slice() {
        [tool] => format!("the tool {} on {}", tool.name, tool.server),
        _ => shorten(exchange.record.action.as_deref().unwrap_or_default(), 300).into_owned(),
    }
}
