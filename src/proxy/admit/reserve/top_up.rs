//! A call that the budget cannot fit: refusing it, or asking a person for more money.

use bytes::Bytes;

use crate::approval::{Question, TopUp};
use crate::base::crypto::hash;
use crate::base::money::Money;
use crate::base::refusal::Reason;
use crate::config::file::AtBudget;
use crate::proxy::admit::approve::question::shown;
use crate::proxy::admit::approve::{self, Asking};
use crate::proxy::admit::judge::Judged;
use crate::proxy::admit::{Stop, confirm};
use crate::store::ledger::share::Need;
use crate::store::ledger::{Cap, Tightest};

const RAISE: &str = "To allow it, raise `--budget` or `limits.budget_usd`.";

/// Returns once a person has raised the budget. That approves the money, and answers no rule about the call.
pub(super) async fn ask(
    judged: &mut Judged<'_>,
    tightest: &Tightest,
    need: Need,
    takes_no_limit: bool,
) -> Result<(), Stop> {
    confirm::recheck(judged).await?;
    let Tightest { run, cap, budget, room, .. } = tightest;
    let in_flight = room.unspent - room.free;
    let held = if in_flight > Money::ZERO {
        format!(", and calls in flight hold {in_flight} of that")
    } else {
        String::new()
    };
    if let Some([adjective, renewal, key]) = cap.as_ref().map(Cap::words) {
        let message = format!(
            "The {run} has {} left of a {adjective} budget of {budget}{held}. This call could cost {}. All runs \
             of the {run} share that budget, and it starts again {renewal}.",
            room.unspent, need.least
        );
        return Err(Reason::BudgetExhausted
            .because(message)
            .remedy(format!("To allow it, raise `budget.{key}`."))
            .into());
    }
    let mut facts = format!(
        "The run {run} has {} left of its {budget} budget{held}. This call could cost {}.",
        room.unspent, need.least
    );
    let mut remedy = RAISE.to_owned();
    if takes_no_limit {
        facts += " Its server takes no output limit, so each call needs room for the model's longest reply.";
        let enough = (tightest.first_budget + need.least).usd().ceil();
        remedy +=
            &format!(" `--budget {enough}` leaves {} to spend beside that room.", tightest.first_budget);
    }
    if judged.round.exchange.first_call.is_some() {
        facts += " Its model has no price, so a high one is assumed until a reply shows which model it is.";
        remedy += " If the model is free, give it a [[price]] with rates of 0.";
    }
    let exhausted =
        |more: &str| Reason::BudgetExhausted.because(format!("{facts}{more}")).remedy(remedy.clone());

    let round = &mut judged.round;
    let owner = round.exchange.run.lineage.iter().zip(&round.snapshot.profiles).find(|(id, _)| *id == run);
    // Every call that finds this budget used up joins the one question.
    let fingerprint = hash([b"top up", run.as_bytes(), &budget.nanos().to_be_bytes()]);
    let (state, root) = (&round.exchange.state, round.exchange.run.root().to_owned());
    let asks = match owner.map(|(_, profile)| profile.limits.at_budget) {
        Some(Some(AtBudget::Ask)) => approve::is_attended(round),
        // The person at the terminal is asked about the run that they started, until they say no.
        Some(None) if state.is_attached && state.is_watched && *run == root => {
            !state.store.read(move |tx| tx.was_denied(&root, fingerprint)).await?
        }
        _ => false,
    };
    if !asks {
        return Err(exhausted("").into());
    }
    // As much again as the run began with, or more if this one call needs it.
    let amount_usd = tightest.first_budget.max(need.comfortable - room.free);
    let mut question = Question {
        summary: format!(
            "Raise the budget of {run} by {amount_usd}, from {budget} to {}",
            *budget + amount_usd
        ),
        notes: vec![facts.clone()],
        top_up: Some(TopUp { run: run.clone(), amount_usd }),
        ..Question::default()
    };
    let content = match round.exchange.record.model {
        Some(_) => round.call.read_body("to show it to an approver").await?,
        None => Bytes::new(),
    };
    let with_body =
        round.exchange.compute(content.len(), || shown(round.exchange, &round.call, &content)).await;
    // The question is about money, and can be answered without the call's body.
    let request = with_body.or_else(|_| {
        question.notes.push("The call's body is too large to be shown.".into());
        shown(round.exchange, &round.call, &[])
    })?;
    match approve::ask(round, Asking { fingerprint, question, request, remedy: RAISE.into(), patience: None })
        .await
    {
        Ok(release) if round.history.answered.is_empty() => round.exchange.released_by(&release),
        // The record names who approved the call itself. The top-up has records of its own.
        Ok(_) => {}
        Err(Stop::Refused(refusal))
            if matches!(refusal.reason, Reason::ApprovalDenied | Reason::ApprovalExpired) =>
        {
            return Err(exhausted(&format!(" No top-up was given. {}", refusal.message)).into());
        }
        Err(stop) => return Err(stop),
    }
    confirm::recheck(judged).await
}
