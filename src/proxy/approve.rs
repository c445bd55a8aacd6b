//! Putting a call before a person.

use super::call::Call;
use super::exchange::Exchange;
use super::judge::{self, Judged};
use super::question::{self, Presented, Shown};
use crate::approval::hold::{self, Ask, HoldState, Release};
use crate::approval::quorum::Quorum;
use crate::approval::{Concern, Question, WAITING_HINT};
use crate::base::crypto::{Hash, hash};
use crate::base::refusal::{Reason, Refusal};
use crate::config::approvals::Unattended;
use crate::config::rule::Rule;
use crate::config::values::Verdict;
use crate::credential::swap::Swaps;
use crate::policy::Decision;
use crate::tool::call::{ToolCall, ToolSource};

/// Proof that the policy allows a call, or that a person released it and the policy still does not deny it.
pub struct Permit {
    judged: Judged,
    is_approved: bool,
}

impl Permit {
    pub fn judged(&self) -> &Judged {
        &self.judged
    }

    pub fn is_approved(&self) -> bool {
        self.is_approved
    }
}

/// One reason to ask.
#[derive(Clone)]
pub struct Worry {
    pub concern: Concern,
    pub note: String,
    /// What would make asking unnecessary.
    pub remedy: String,
    is_about_tool: bool,
    /// How the concern's subject ends, if its rule reads the run's marks.
    marked: String,
}

impl Worry {
    pub fn new(rule: &str, call: &Call, note: String, remedy: String) -> Self {
        let concern = Concern {
            rule: rule.to_owned(),
            rule_digest: String::new(),
            subject: call.target.authority(),
            quorum: None,
        };
        Self { concern, note, remedy, is_about_tool: false, marked: String::new() }
    }

    /// An approval of the same call at an earlier step answers this too, unless it did not show these marks,
    /// or did not take the same people.
    fn is_answered_by(&self, seen: &[Concern]) -> bool {
        let showed_marks =
            |seen: &Concern| seen.rule == self.concern.rule && seen.subject.ends_with(&self.marked);
        (self.marked.is_empty() || seen.iter().any(showed_marks))
            && (self.concern.quorum.is_none() || seen.iter().any(|seen| seen.quorum == self.concern.quorum))
    }
}

/// Holds the call if its verdict is `ask`, or if there is another `worry` about it.
pub async fn permit(
    exchange: &mut Exchange,
    call: &mut Call,
    mut judged: Judged,
    swaps: &Swaps,
    worry: Option<Worry>,
) -> Result<Permit, Refusal> {
    let mut answered: Vec<Concern> = Vec::new();
    loop {
        let mut worries = worries_of(&judged, call);
        worries.extend(worry.clone());
        worries.iter_mut().for_each(|worry| worry.concern.subject = exchange.mask(&worry.concern.subject));
        worries.retain(|worry| !answered.contains(&worry.concern));
        if worries.is_empty() {
            let verdict = if answered.is_empty() { Verdict::Allow } else { Verdict::Ask };
            exchange.record.verdict = Some(judged.decision.waived.unwrap_or(verdict).as_str().to_owned());
            return Ok(Permit { judged, is_approved: !answered.is_empty() });
        }
        exchange.record.verdict = Some(Verdict::Ask.as_str().to_owned());
        answered.extend(worries.iter().map(|worry| worry.concern.clone()));
        let release = Box::pin(ask_about(exchange, call, &judged, swaps, worries)).await?;
        exchange.released_by(&release);
        // Minutes may have passed. The run may have ended, and a new rule or mark may deny the call, or hold it
        // for a reason that the approver did not see.
        judged = judge::judge(exchange, call).await?;
    }
}

/// One for each rule that asks, about the request and about each of its tool calls.
fn worries_of(judged: &Judged, call: &Call) -> Vec<Worry> {
    let mut worries: Vec<Worry> = Vec::new();
    for (tool, decision) in judged.parts(call).filter(|(_, decision)| decision.verdict == Verdict::Ask) {
        for rule in &decision.asking {
            let worry = by_rule(judged, call, tool, decision, rule.as_deref());
            if !worries.iter().any(|known| known.concern == worry.concern) {
                worries.push(worry);
            }
        }
    }
    worries
}

fn by_rule(
    judged: &Judged,
    call: &Call,
    tool: Option<&ToolCall>,
    decision: &Decision,
    rule: Option<&Rule>,
) -> Worry {
    let name = rule.map(|rule| rule.name.as_str());
    let author = if name == decision.rule_name() { decision.author() } else { Decision::name_author(name) };
    let what = tool.map_or("It".into(), |tool| format!("The tool {:?}", tool.full_name()));
    let (note, remedy) = (format!("{what} is held by {author}."), judge::remedy(rule, &call.target, tool));
    let mut worry = Worry {
        is_about_tool: tool.is_some(),
        ..Worry::new(name.unwrap_or("policy.default"), call, note, remedy)
    };
    worry.concern.rule_digest = rule.map(Rule::digest).unwrap_or_default();
    worry.concern.quorum = rule.and_then(Quorum::of);
    if let Some(quorum) = &worry.concern.quorum {
        worry.note += &format!(" It needs the approval of {}.", quorum.describe());
    }
    if let Some(tool) = tool {
        worry.concern.subject = format!("{} on {}", tool.full_name(), tool.server);
    }
    // A grant under such a rule is for the marks that the approver saw, and a new mark asks again.
    if rule.and_then(|rule| rule.when.as_ref()).is_some_and(|when| when.reads("run.marks")) {
        for (mark, cause) in judged.progress.iter().flat_map(|progress| &progress.marks) {
            worry.marked += &format!(", marked {mark}");
            worry.note += &format!(" The run is marked {mark:?} by {cause}.");
        }
        worry.concern.subject += &worry.marked;
    }
    worry
}

async fn ask_about(
    exchange: &mut Exchange,
    call: &mut Call,
    judged: &Judged,
    swaps: &Swaps,
    worries: Vec<Worry>,
) -> Result<Release, Refusal> {
    // Before the body is read, so that a call under a standing grant streams like any other.
    let run = exchange.run.clone();
    let ungranted = exchange.gate.store.read(move |tx| {
        let (mut open, mut grant) = (Vec::new(), None);
        for worry in worries {
            match hold::granted(tx, &run.id, std::slice::from_ref(&worry.concern))? {
                Some(release) => grant = Some(release),
                None => open.push(worry),
            }
        }
        Ok((open, grant))
    });
    let worries = match ungranted.await? {
        (open, Some(release)) if open.is_empty() => return Ok(release),
        (open, _) => open,
    };
    let follows =
        if worries.iter().all(|worry| worry.is_about_tool) { follow_up_keys(call) } else { Vec::new() };
    let concerns: Vec<_> = worries.iter().map(|worry| worry.concern.clone()).collect();
    if !follows.is_empty() {
        let (run, worries) = (exchange.run.clone(), worries.clone());
        let suffices = move |seen: &[Concern]| worries.iter().all(|worry| worry.is_answered_by(seen));
        if let Some(release) =
            exchange.gate.store.write(move |tx| hold::take_follow_up(tx, &run, &follows, suffices)).await?
        {
            return Ok(release);
        }
    }
    let mut presented = question::present(exchange, call, swaps.credential()).await?;
    // An approval answers the reasons that were shown with it, and no others.
    let reasons =
        worries.iter().flat_map(|worry| [worry.concern.rule.as_bytes(), worry.concern.subject.as_bytes()]);
    // Nor does one that was asked for before its rule came to demand more.
    let quorums: Vec<_> =
        concerns.iter().filter_map(|concern| concern.quorum.as_ref()).map(Quorum::describe).collect();
    let reasons = reasons.chain(quorums.iter().map(String::as_bytes));
    presented.fingerprint = hash(reasons.chain([&presented.fingerprint[..]]));
    let question = Question {
        summary: std::mem::take(&mut presented.summary),
        notes: worries.iter().map(|worry| exchange.mask(&worry.note)).collect(),
        concerns,
        top_up: None,
    };
    let mut remedies: Vec<_> = worries.into_iter().map(|worry| worry.remedy).collect();
    remedies.dedup();
    // MCP clients give up after a minute, and then the model is told nothing.
    let is_mcp =
        call.carried.mcp().is_some() || call.carried.tools.iter().any(|tool| tool.source == ToolSource::Mcp);
    let patience = is_mcp.then_some(judged.settings.config.approvals.mcp_wait.0);
    let Presented { fingerprint, request, .. } = presented;
    let asking = Asking { fingerprint, question, request, remedy: remedies.join(" "), patience };
    ask(exchange, judged, asking).await
}

/// The keys under which an earlier approval would cover this MCP call.
fn follow_up_keys(call: &Call) -> Vec<Hash> {
    let messages = call.carried.mcp().and_then(|message| message.content.as_ref());
    let (Some(messages), [tool]) = (messages, call.carried.tools.as_slice()) else { return Vec::new() };
    match messages.continued_state() {
        Some(state) => vec![tool.as_continued(state)],
        None => tool.names_for_models().iter().map(|name| tool.as_seen_in_reply(name)).collect(),
    }
}

pub struct Asking {
    pub fingerprint: Hash,
    pub question: Question,
    pub request: Shown,
    /// What would make asking unnecessary.
    pub remedy: String,
    /// How long the caller can wait, if that is less than until the approval expires.
    pub patience: Option<std::time::Duration>,
}

/// Files the question, or joins it, and waits for the answer.
pub async fn ask(exchange: &mut Exchange, judged: &Judged, asking: Asking) -> Result<Release, Refusal> {
    let Asking { fingerprint, question, request: Shown { request, allowance }, remedy, patience } = asking;
    let (store, config) = (exchange.gate.store.clone(), &judged.settings.config.approvals);
    let attended = is_attended(exchange, judged);
    let written = exchange.turn(request.body.len()).await.run(move || serde_json::to_vec(&request));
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
    };
    let entered = store.write(move |tx| {
        let _kept = allowance;
        hold::enter(tx, &ask)
    });
    match entered.await? {
        HoldState::Decided(Err(refusal)) if !attended && refusal.reason == Reason::ApprovalDenied => {
            Err(refusal.remedy(format!(
                "{remedy} To decide from another terminal, set `approvals.unattended = \"wait\"`."
            )))
        }
        HoldState::Decided(outcome) => outcome,
        HoldState::Waiting(ticket) => {
            let id = &ticket.id;
            tracing::info!(target: WAITING_HINT, "a call is waiting: `tollgate approvals show {id}`, then `approve` or `deny` it");
            exchange.record.approval = Some(id.clone());
            exchange.on_hold.iter().for_each(|waiter| waiter.notify_one());
            ticket.wait(&store, patience).await
        }
    }
}

pub fn is_attended(exchange: &Exchange, judged: &Judged) -> bool {
    let config = &judged.settings.config.approvals;
    exchange.gate.is_watched || config.unattended == Unattended::Wait || !config.destinations().is_empty()
}
