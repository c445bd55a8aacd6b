//! Putting a call before a person.

use base64::Engine;
use http::HeaderMap;

use super::call::Call;
use super::exchange::Exchange;
use super::judge::{self, Judged};
use crate::approval::hold::{self, Ask, Held, Release};
use crate::approval::{Concern, HeldRequest, Question, fingerprint};
use crate::base::crypto::Hash;
use crate::base::refusal::{Reason, Refusal};
use crate::base::text::{byte_size, shorten};
use crate::config::approvals::Unattended;
use crate::config::values::Verdict;
use crate::credential::stand_in::is_secret_name;
use crate::credential::swap::Swaps;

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
pub struct Worry {
    pub rule: String,
    pub note: String,
    /// What would make asking unnecessary.
    pub remedy: String,
}

/// Holds the call if its verdict is `ask`, or if there is another `worry` about it.
pub async fn permit(
    exchange: &mut Exchange,
    call: &mut Call,
    judged: Judged,
    swaps: &Swaps,
    worry: Option<Worry>,
) -> Result<Permit, Refusal> {
    let decision = &judged.decision;
    let by_policy = (decision.verdict == Verdict::Ask).then(|| Worry {
        rule: decision.rule_name().unwrap_or("policy.default").to_owned(),
        note: format!("It is held by {}.", decision.author()),
        remedy: judge::remedy(decision, &call.target),
    });
    let worries: Vec<Worry> = by_policy.into_iter().chain(worry).collect();
    if worries.is_empty() {
        return Ok(Permit { judged, is_approved: false });
    }
    exchange.record.verdict = Some(Verdict::Ask.as_str().to_owned());
    let release = Box::pin(ask_about(exchange, call, &judged, swaps, worries)).await?;
    exchange.released_by(&release);
    // Minutes may have passed: the run may have ended and the policy may have changed.
    Ok(Permit { judged: judge::judge(exchange, call).await?, is_approved: true })
}

async fn ask_about(
    exchange: &mut Exchange,
    call: &mut Call,
    judged: &Judged,
    swaps: &Swaps,
    worries: Vec<Worry>,
) -> Result<Release, Refusal> {
    let (gate, run) = (exchange.gate.clone(), exchange.run.clone());
    let concern = |worry: &Worry| Concern { rule: worry.rule.clone(), subject: call.target.authority() };
    let concerns: Vec<Concern> = worries.iter().map(concern).collect();
    // Before the body is read, so that a call under a standing grant streams like any other.
    let (id, wanted) = (run.id.clone(), concerns.clone());
    if let Some(release) = gate.store.read(move |tx| hold::granted(tx, &id, &wanted)).await? {
        return Ok(release);
    }
    let content = call.content(&gate.memory, &run, "to show it to an approver").await?;
    let summary = summary(exchange, call, content.len(), swaps.credential());
    let (notes, remedies): (Vec<_>, Vec<_>) =
        worries.into_iter().map(|worry| (worry.note, worry.remedy)).unzip();
    let question = Question { summary, notes, concerns, top_up: None };
    let fingerprint = fingerprint::of_request(&call.head.method, &call.url(), &all_headers(call), &content);
    let request = shown(exchange, call, &content);
    ask(exchange, judged, fingerprint, question, request, &remedies.join(" ")).await
}

/// Files the question, or joins it, and waits for the answer.
pub async fn ask(
    exchange: &mut Exchange,
    judged: &Judged,
    fingerprint: Hash,
    question: Question,
    request: HeldRequest,
    remedy: &str,
) -> Result<Release, Refusal> {
    let (store, config) = (exchange.gate.store.clone(), &judged.settings.config.approvals);
    let attended = is_attended(exchange, judged);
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
    match store.write(move |tx| hold::enter(tx, &ask)).await? {
        Held::Decided(Err(refusal)) if !attended && refusal.reason == Reason::ApprovalDenied => Err(refusal
            .remedy(format!(
                "{remedy} To decide from another terminal, set `approvals.unattended = \"wait\"`."
            ))),
        Held::Decided(outcome) => outcome,
        Held::Waiting(ticket) => {
            let id = &ticket.id;
            tracing::info!("a call is waiting: `tollgate approvals show {id}`, then `approve` or `deny` it");
            exchange.record.approval = Some(id.clone());
            ticket.wait(&store).await
        }
    }
}

pub fn is_attended(exchange: &Exchange, judged: &Judged) -> bool {
    let config = &judged.settings.config.approvals;
    exchange.gate.is_watched || config.unattended == Unattended::Wait || !config.destinations().is_empty()
}

fn summary(exchange: &Exchange, call: &Call, size: usize, credential: Option<&str>) -> String {
    let url = shorten(&exchange.mask(&call.url()), 300).into_owned();
    let what = match call.websocket {
        Some(_) => format!("Open a WebSocket to {url}"),
        None => format!("Send {} to {url}", call.head.method),
    };
    let with = if size > 0 { format!(" with a body of {}", byte_size(size)) } else { String::new() };
    let using = credential.map(|name| format!(", using the credential \"{name}\"")).unwrap_or_default();
    format!("{what}{with}{using}")
}

fn all_headers(call: &Call) -> HeaderMap {
    let mut headers = call.head.headers.clone();
    for (name, value) in call.trailers().into_iter().flatten() {
        headers.append(name, value.clone());
    }
    headers
}

/// In the URL and body only known keys are hidden: masking by a field's name would let an agent hide data from
/// the approver. A header that is named like a secret is hidden too, and says how much it hides.
pub fn shown(exchange: &Exchange, call: &Call, content: &[u8]) -> HeldRequest {
    let header = |(name, value): (&http::HeaderName, &http::HeaderValue)| {
        let given = String::from_utf8_lossy(value.as_bytes());
        let masked = exchange.mask(&given);
        let is_unknown_secret = masked == given && is_secret_name(name.as_str()) && name != "idempotency-key";
        let start = || shorten(&given, given.find(' ').filter(|&at| at < 16).map_or(0, |at| at + 1));
        (
            name.to_string(),
            if is_unknown_secret {
                format!("{} [masked, {}]", start(), byte_size(given.len()))
            } else {
                masked
            },
        )
    };
    let (body, body_is_base64) = match std::str::from_utf8(content) {
        Ok(text) => (exchange.mask(text), false),
        Err(_) => (
            base64::engine::general_purpose::STANDARD.encode(exchange.gate.keyring.scrubber().scrub(content)),
            true,
        ),
    };
    let headers = all_headers(call).iter().map(header).collect();
    HeldRequest {
        method: call.head.method.to_string(),
        url: exchange.mask(&call.url()),
        headers,
        body,
        body_is_base64,
    }
}
