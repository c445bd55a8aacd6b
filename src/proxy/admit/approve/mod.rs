//! Approving: holding a call until a person has answered each reason to ask.
//!
//! An approval is tied to a fingerprint of the call and of the reasons that were shown, and the store releases it to
//! one copy of that call (`approval::hold`). A reason that comes up in a later round is asked about anew.

mod abandoned;
mod covers;
pub(super) mod question;
mod reasons;

use self::covers::Covers;
use self::question::{Presented, Shown};
use self::reasons::{ApprovalReason, DEFAULT_RULE};
use super::candidate::Round;
use super::count::Counted;
use super::price::Priced;
use super::{Call, Stop, confirm};
use crate::approval::cover::MAX_COVERS;
use crate::approval::grant::{self, Lookup};
use crate::approval::hold::{self, Ask, HoldState, Release};
use crate::approval::quorum::Quorum;
use crate::approval::{Concern, Question, WAITING_HINT};
use crate::base::crypto::{Hash, hash};
use crate::base::refusal::{Reason, Refusal};
use crate::config::approvals::Unattended;
use crate::config::values::Verdict;
use crate::tool::call::ToolSource;

/// Proof that there is no reason to ask about the call, or that a person has answered each one.
pub(super) struct Approved<'a> {
    pub priced: Priced<'a>,
    _proof: (),
}

pub(super) async fn approve(Counted { mut priced, .. }: Counted<'_>) -> Result<Approved<'_>, Stop> {
    if reasons::exist(&priced) {
        Box::pin(answer_reasons(&mut priced)).await?;
    }
    let Priced { judged, swaps, .. } = &mut priced;
    if let Some(ticket) = judged.round.history.interrupted.take() {
        let exchange = &mut *judged.round.exchange;
        // No person has approved it.
        exchange.record.approval.take_if(|id| *id == ticket.id);
        let id = ticket.id.clone();
        Box::pin(ticket.allowed_by_reload(&exchange.state.store)).await?;
        exchange.track_delivery().released_by(&id);
    }
    let record = &mut *judged.round.exchange.record;
    if !judged.round.history.answered.is_empty() {
        record.verdict = Some(judged.ruling.decision.waived.unwrap_or(Verdict::Ask).as_str().to_owned());
    }
    record.credential = swaps.credential().map(str::to_owned);
    Ok(Approved { priced, _proof: () })
}

async fn answer_reasons(priced: &mut Priced<'_>) -> Result<(), Stop> {
    let covers = Covers::of(&mut priced.judged.round).await?;
    let mut open = reasons::of(priced, &covers);
    let Priced { judged, swaps, .. } = priced;
    open.retain(|reason| !judged.round.history.answered.contains(&reason.concern));
    if !open.is_empty() {
        confirm::recheck(judged).await?;
        let round = &mut judged.round;
        round.exchange.record.verdict = Some(Verdict::Ask.as_str().to_owned());
        let concerns: Vec<_> = open.iter().map(|reason| reason.concern.clone()).collect();
        let release = get_release(round, swaps.credential(), open).await?;
        round.exchange.released_by(&release);
        round.history.answered.extend(concerns);
    }
    Ok(())
}

/// If a reload has denied a call that was held, nobody need answer its question any more.
pub(super) async fn end_question(round: Round<'_>, refusal: &Refusal) {
    if let Some(ticket) = round.history.interrupted.take_if(|_| refusal.reason == Reason::PolicyDenied) {
        let why = round.exchange.mask(&refusal.message);
        // The call is refused either way.
        Box::pin(ticket.denied_by_reload(&round.exchange.state.store, why)).await.ok();
    }
}

/// From a grant, from the approval of an earlier step of the same action, or else from a person.
async fn get_release(
    round: &mut Round<'_>,
    credential: Option<&str>,
    mut reasons: Vec<ApprovalReason>,
) -> Result<Release, Stop> {
    // Before the body is read, so that a call under a grant streams like any other.
    let concerns = reasons.iter().map(|reason| reason.concern.clone()).collect();
    let Lookup { open, granted } =
        grant::take_any(&round.exchange.state.store, &round.exchange.run, concerns).await?;
    if let Some(granted) = granted.filter(|_| open.is_empty()) {
        return Ok(Release::under(granted));
    }
    reasons.retain(|reason| open.contains(&reason.concern));
    if let Some(release) = as_follow_up(round, &reasons).await? {
        return Ok(release);
    }
    let presented = question::present(round, credential).await?;
    let asking = asking_about(round, presented, &reasons);
    let release = ask(round, asking).await?;
    round.exchange.track_delivery().released_by(release.approval());
    Ok(release)
}

/// An MCP call that was approved in the model's reply, or that continues an approved call, is not asked about twice.
async fn as_follow_up(round: &Round<'_>, reasons: &[ApprovalReason]) -> Result<Option<Release>, Refusal> {
    let keys = follow_up_keys(&round.call);
    if keys.is_empty() || !reasons.iter().all(|reason| reason.is_about_tool) {
        return Ok(None);
    }
    let (run, reasons) = (round.exchange.run.clone(), reasons.to_vec());
    let suffices = move |seen: &[Concern]| reasons.iter().all(|reason| reason.is_answered_by(seen));
    Ok(round
        .exchange
        .state
        .store
        .write(run.lock(), move |tx| hold::take_follow_up(tx, &run, &keys, suffices))
        .await?)
}

fn follow_up_keys(call: &Call) -> Vec<Hash> {
    let (Some(messages), [tool]) = (call.mcp_messages(), call.tools.as_slice()) else { return Vec::new() };
    match messages.continued_state() {
        Some(state) => vec![tool.as_continued(state)],
        None => tool.names_for_models().iter().map(|name| tool.as_seen_in_reply(name)).collect(),
    }
}

pub(super) struct Asking {
    /// Calls with the same fingerprint join one question.
    pub fingerprint: Hash,
    pub question: Question,
    pub request: Shown,
    /// What would make asking unnecessary.
    pub remedy: String,
    /// How long the caller can wait, if that is less than until the approval expires.
    pub patience: Option<std::time::Duration>,
}

fn asking_about(round: &Round<'_>, presented: Presented, reasons: &[ApprovalReason]) -> Asking {
    let concerns: Vec<_> = reasons.iter().map(|reason| reason.concern.clone()).collect();
    // An approval answers only the reasons that it showed, with the approvers that they then needed.
    let shown = concerns.iter().flat_map(|concern| [concern.rule.as_bytes(), concern.subject.as_bytes()]);
    let quorums: Vec<_> =
        concerns.iter().filter_map(|concern| concern.quorum.as_ref()).map(Quorum::describe).collect();
    let fingerprint =
        hash(shown.chain(quorums.iter().map(String::as_bytes)).chain([&presented.fingerprint[..]]));

    // That the default asks too tells the approver nothing, once a rule does.
    let is_ruled =
        |subject: &str| concerns.iter().any(|one| one.rule != DEFAULT_RULE && one.subject == subject);
    let noted = reasons.iter().filter(|it| it.concern.rule != DEFAULT_RULE || !is_ruled(&it.concern.subject));
    let mut notes: Vec<_> = noted.map(|reason| round.exchange.mask(&reason.note)).collect();
    notes.dedup();
    let covers = phrases(&concerns);
    let offers_always = !covers.is_empty()
        && round.exchange.run.project.is_some()
        && reasons.iter().all(|reason| reason.may_last);
    let question = Question {
        summary: presented.summary,
        notes,
        concerns,
        covers,
        offers_always,
        ..Question::default()
    };
    // MCP clients give up after a minute, and then the model is told nothing.
    let is_mcp =
        round.call.mcp().is_some() || round.call.tools.iter().any(|tool| tool.source == ToolSource::Mcp);
    let patience = is_mcp.then_some(round.snapshot.settings.config.approvals.mcp_wait.0);
    Asking { fingerprint, question, request: presented.request, remedy: reasons::remedy(reasons), patience }
}

/// What a grant for all of them would cover. Empty if one of them can be approved only once.
fn phrases(concerns: &[Concern]) -> Vec<String> {
    let mut phrases: Vec<String> = Vec::new();
    for cover in concerns.iter().flat_map(|concern| &concern.covers) {
        if phrases.len() <= MAX_COVERS && !phrases.contains(&cover.phrase) {
            phrases.push(cover.phrase.clone());
        }
    }
    if phrases.len() > MAX_COVERS || concerns.iter().any(|concern| concern.covers.is_empty()) {
        phrases.clear();
    }
    phrases
}

/// Files the question, or joins it, and waits for the answer. A reload ends the wait, unless it is for money.
pub(super) async fn ask(round: &mut Round<'_>, asking: Asking) -> Result<Release, Stop> {
    // Money that an earlier round reserved is not kept from other calls while a person decides.
    round.history.claim.keep(None);
    let Asking { fingerprint, question, request: Shown { request, allowance }, remedy, patience } = asking;
    let (attended, config) = (is_attended(round), &round.snapshot.settings.config.approvals);
    let is_top_up = question.top_up.is_some();
    let keeps_own_approval = is_top_up && !round.history.answered.is_empty();
    let exchange = &mut *round.exchange;
    let store = exchange.state.store.clone();
    let written = exchange.compute(request.body.len(), move || serde_json::to_vec(&request)).await;
    let mut request =
        written.map_err(|_| Reason::Unavailable.because("The call cannot be held for approval."))?;
    request.shrink_to_fit();
    let ask = Ask {
        run: exchange.run.clone(),
        fingerprint,
        question,
        request,
        expire: config.expire.0,
        max_pending: config.max_pending,
        attended,
        notify: config.destinations(),
        resumes: round.history.interrupted.take().map(|ticket| *ticket),
    };
    let resumed = ask.resumes.as_ref().map(|ticket| ticket.id.clone());
    let entered = store.write(ask.run.lock(), move |tx| {
        let _kept = allowance;
        hold::enter(tx, &ask)
    });
    match entered.await? {
        HoldState::Decided(Err(refusal)) if !attended && refusal.reason == Reason::ApprovalDenied => {
            Err(refusal
                .remedy(format!(
                    "{remedy} To decide from another terminal, set `approvals.unattended = \"wait\"`."
                ))
                .into())
        }
        HoldState::Decided(outcome) => Ok(outcome?),
        HoldState::Waiting(ticket) => {
            let id = &ticket.id;
            if resumed.as_ref() != Some(id) {
                tracing::info!(target: WAITING_HINT, "a call is waiting: `tollgate approvals show {id}`, then `approve` or `deny` it");
            }
            if !keeps_own_approval {
                exchange.record.approval = Some(id.clone());
            }
            if !is_top_up && resumed.as_ref() != Some(id) {
                exchange.track_delivery().waits_for(id);
                if let Some(question) = ticket.as_filer() {
                    abandoned::follow(exchange, &round.call, round.snapshot.settings.clone(), question);
                }
            }
            exchange.on_hold.iter().for_each(|waiter| waiter.notify_one());
            let (state, settings) = (&exchange.state, &round.snapshot.settings);
            let mut reloads = state.reloads();
            let reloaded = async {
                while is_top_up || state.is_current(settings) {
                    // The state owns the sender.
                    reloads.changed().await.ok();
                }
            };
            let left = exchange.client_left.clone().unwrap_or_default();
            let interrupted = async { left.run_until_cancelled(reloaded).await.unwrap_or_default() };
            let release = ticket.wait(&store, patience, interrupted).await?;
            if release.is_none() && left.is_cancelled() {
                return Err(Reason::Superseded.because("Its client has stopped waiting.").into());
            }
            round.history.interrupted = release.is_none().then(|| Box::new(ticket));
            release.ok_or(Stop::Stale)
        }
    }
}

/// Whether anybody could answer a question.
pub(super) fn is_attended(round: &Round<'_>) -> bool {
    let config = &round.snapshot.settings.config.approvals;
    round.exchange.state.is_watched
        || config.unattended == Unattended::Wait
        || !config.destinations().is_empty()
}
