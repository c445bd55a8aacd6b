//! The admission pipeline. Whatever an agent sends, by any [`Protocol`], passes [`admit`].
//!
//! Each step has a file of its name. It consumes the proof that the step before it returned, and returns one that
//! no other file can make. So a step cannot be left out or moved, and a call that is denied gets no further. The
//! call and its ruling are read-only. The price, the keys and the addresses are fields that later steps could change.
//!
//! | Step | What holds after it |
//! |---|---|
//! | [`call`] | The tunnel, the URL and the Host header name one destination |
//! | [`inspect`] | Its tool calls are known, and no real key can leave in it. From here on it is read-only |
//! | [`judge`] | The policy denies neither the request nor any of its tool calls |
//! | [`price`] | Each key in it is this run's stand-in, in scope, and its cost has a [`price::Bound`] |
//! | [`count`] | It is within the run's limits on requests |
//! | [`approve`] | A person has answered each reason to ask |
//! | [`vet`] | Its addresses are public, or a rule opens them |
//! | [`reserve`] | Its worst case is committed against the budget |
//! | [`mark`] | Its marks are committed |
//! | [`connect`] | Its real keys and its connection are at hand, so nothing is left to wait for |
//! | [`confirm`] | The run is active, and the policy and marks are still those that it was judged by |
//!
//! The first two make a [`Candidate`], from which each round starts. [`admitted`] then swaps the keys and hands the call to
//! its protocol, and [`watch`] follows whatever stays open.

mod admitted;
mod approve;
mod call;
mod candidate;
mod confirm;
mod connect;
mod count;
mod inspect;
pub mod judge;
mod mark;
mod price;
mod protocol;
mod reserve;
mod vet;
mod watch;

pub use self::admitted::{Admitted, Outbound, PassedLine, Permit};
pub use self::call::Call;
pub use self::candidate::{Candidate, Refused};
use self::candidate::{Round, Waits};
use self::confirm::Confirmed;
pub use self::price::{Billing, unbounded};
pub use self::protocol::Protocol;
pub use self::watch::{Preview, Watch, cut_off};
use crate::base::refusal::{Reason, Refusal};
use crate::proxy::exchange::Exchange;
use crate::store::StoreError;

/// Each round after the first takes a reload, a new mark, spend that changes the ruling, or a newly known price.
const MAX_ROUNDS: usize = 100;

/// One pass through the steps, under one snapshot of the config.
async fn pipeline(round: Round<'_>) -> Result<Confirmed, Stop> {
    let judged = judge::judge(round).await?;
    let priced = price::price(judged).await?;
    let counted = count::count(priced).await?;
    let approved = approve::approve(counted).await?;
    let vetted = vet::vet(approved).await?;
    let reserved = reserve::reserve(vetted).await?;
    let marked = mark::mark(reserved).await?;
    let connected = connect::connect(marked).await?;
    confirm::confirm(connected).await
}

/// Why a round ended early.
enum Stop {
    Refused(Refusal),
    /// The config, the marks or the price changed during a wait, so the call must go round again.
    Stale,
}

/// Returns once the call may leave. The caller must send it without waiting for anything else.
pub async fn admit(mut candidate: Candidate) -> Result<Admitted, Refused> {
    let (waits, cancellation) = (Waits::default(), candidate.cancellation());
    // An MCP call that its client has cancelled must not be sent by a late approval.
    let cancelled = async {
        match &cancellation {
            Some(cancellation) => cancellation.cancelled().await,
            None => std::future::pending().await,
        }
    };
    let outcome = {
        let rounds = std::pin::pin!(until_confirmed(&mut candidate, &waits));
        tokio::select! {
            biased;
            () = cancelled => Err(Reason::ApprovalPending.because("The client cancelled this call, so it was not sent.")),
            outcome = waits.during(rounds) => outcome,
        }
    };
    match outcome {
        Ok(confirmed) => Ok(Admitted::new(candidate, confirmed)),
        Err(refusal) => Err(candidate.refused(refusal)),
    }
}

async fn until_confirmed(candidate: &mut Candidate, waits: &Waits) -> Result<Confirmed, Refusal> {
    for _ in 0..MAX_ROUNDS {
        match pipeline(candidate.round(waits)).await {
            Ok(confirmed) => return Ok(confirmed),
            Err(Stop::Refused(refusal)) => {
                approve::end_question(candidate.round(waits), &refusal).await;
                return Err(refusal);
            }
            Err(Stop::Stale) => {}
        }
        Box::pin(candidate.start_over()).await?;
    }
    Err(Reason::Unavailable.because("The policy kept changing, so this call was not sent. Try again."))
}

/// For a request that is answered from memory. Nothing leaves, so it only must not be denied.
pub async fn judge_only(mut candidate: Candidate) -> Result<Exchange, Refused> {
    let waits = Waits::default();
    match judge::judge(candidate.round(&waits)).await.map(drop) {
        Ok(()) | Err(Stop::Stale) => Ok(candidate.into_exchange()),
        Err(Stop::Refused(refusal)) => Err(candidate.refused(refusal)),
    }
}

impl From<Refusal> for Stop {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

impl From<StoreError> for Stop {
    fn from(error: StoreError) -> Self {
        Self::Refused(error.into())
    }
}
