//! The calls of a run that were not made, sorted by whether they need attention.

use std::collections::BTreeSet;

use anyhow::Result;

use super::untrusted;
use crate::account::routine::Routine;
use crate::approval::{Approval, decide};
use crate::audit::Record;
use crate::audit::query::{Filter, MAX_PAGE};
use crate::base::refusal::Reason;
use crate::base::text::{count, shorten};
use crate::control::Control;
use crate::run::status::RunStatus;
use crate::tls::IF_UNTRUSTED;

const MAX_SHOWN: usize = 8;
const MAX_GROUPS: usize = 1000;
/// Records beyond these count as refusals that need attention.
const MAX_PAGES: usize = 100;
/// Tollgate had nothing against these calls.
const FAILURES: [Reason; 2] = [Reason::UpstreamFailed, Reason::UpstreamTimeout];

#[derive(Default)]
pub struct Refusals {
    /// Child runs' included.
    all: u64,
    pub failures: u64,
    /// The agent itself sent these calls again.
    superseded: u64,
    /// Denials of telemetry and the like, and their rules.
    routine: u64,
    routine_rules: BTreeSet<String>,
    /// One for each remedy, with the first call that it would have helped.
    groups: Vec<(Record, u64)>,
    failed_handshakes: Vec<Record>,
    /// Where a client left during its TLS handshake. Some reject a certificate that way.
    abandoned: BTreeSet<String>,
    /// Such a call got no refusal, so nothing else shows that the agent went on without it.
    unanswered: Vec<Approval>,
    causes: Routine,
}

impl Refusals {
    pub async fn of(control: &Control, status: &RunStatus) -> Result<Self> {
        let mut refusals = Self {
            all: status.refusals.values().sum(),
            failures: FAILURES.iter().filter_map(|reason| status.refusals.get(reason.code())).sum(),
            superseded: status.refusals.get(Reason::Superseded.code()).copied().unwrap_or(0),
            unanswered: control.held(&status.id).await?,
            causes: Routine::of_command(status.command.as_deref()),
            ..Self::default()
        };
        let mut after = None;
        for _ in 0..if refusals.all > 0 { MAX_PAGES } else { 1 } {
            let (run, search) = (Some(status.id.clone()), Some("\"reason\":".into()));
            let page = control.audit(Filter { run, search, after, ..Filter::default() }).await?;
            page.iter().for_each(|stored| refusals.add(stored.parsed().record));
            after = page.last().map(|stored| stored.seq);
            if page.len() < MAX_PAGE as usize {
                break;
            }
        }
        refusals.groups.sort_by_key(|(record, _)| urgency(record));
        refusals.groups.truncate(MAX_SHOWN);
        Ok(refusals)
    }

    fn add(&mut self, record: Record) {
        let Some(reason) = &record.reason else { return };
        // It is not among the run's refusals.
        if reason == Reason::BrowserBackground.code() {
            return;
        }
        if reason == Reason::ClientClosed.code() {
            let target =
                record.action.as_deref().map(|action| action.trim_start_matches("CONNECT ").to_owned());
            if self.abandoned.len() < MAX_SHOWN {
                self.abandoned.extend(target);
            }
            return;
        }
        if untrusted::is_failed_handshake(&record) && self.failed_handshakes.len() < MAX_GROUPS {
            self.failed_handshakes.push(record);
            return;
        }
        if let Some(cause) = self.causes.cause(&record) {
            self.routine += 1;
            self.routine_rules.insert(cause.to_owned());
            return;
        }
        let advice =
            |record: &Record| (record.reason.clone(), record.remedy.clone().or(record.message.clone()));
        let (own, has_room) = (advice(&record), self.groups.len() < MAX_GROUPS);
        match self.groups.iter_mut().find(|(first, _)| advice(first) == own) {
            Some((_, times)) => *times += 1,
            None => self.groups.extend(has_room.then_some((record, 1))),
        }
    }

    /// Without the routine ones and the failures.
    pub fn total(&self) -> u64 {
        self.all.saturating_sub(self.routine + self.failures)
    }

    /// Under `--fail-on-refusal`.
    pub fn fail_the_run(&self) -> bool {
        self.total() > self.superseded || !self.unanswered.is_empty()
    }

    pub fn lines(&self) -> Vec<String> {
        let mut lines = Vec::new();
        for approval in self.unanswered.iter().take(MAX_SHOWN) {
            lines.push(format!(
                "held, and no answer reached the agent: {}",
                shorten(&approval.question.summary, 160)
            ));
            lines.push(format!(
                "    {}: {}, and the call was not made",
                approval.id,
                decide::outcome(approval)
            ));
        }
        if self.unanswered.len() > MAX_SHOWN {
            lines.push(format!(
                "and {} more such; see `tollgate audit list`",
                self.unanswered.len() - MAX_SHOWN
            ));
        }
        lines.extend(untrusted::lines(&self.failed_handshakes));
        for (record, times) in &self.groups {
            let (reason, action) =
                (record.reason.as_deref().unwrap_or_default(), record.action.as_deref().unwrap_or_default());
            let more = if *times > 1 { format!(" and {} more", times - 1) } else { String::new() };
            let outcome = if is_among(record, &FAILURES) { "failed" } else { "refused" };
            lines.push(format!("{outcome} ({reason}): {}{more}", shorten(action, 120)));
            let advice = record.message.iter().chain(&record.remedy).flat_map(|text| text.lines());
            lines.extend(advice.map(|line| format!("    {line}")));
        }
        let shown: u64 = self.groups.iter().map(|(_, times)| times).sum();
        let rest = (self.total() + self.failures).saturating_sub(shown + self.failed_handshakes.len() as u64);
        if rest > 0 {
            lines.push(format!("{rest} more refused; for the rest, see `tollgate audit list`"));
        }
        lines
    }

    pub fn print_routine(&self) {
        if !self.abandoned.is_empty() {
            let targets = Vec::from_iter(self.abandoned.iter().map(|target| shorten(target, 120))).join(", ");
            tracing::info!("  a client left during its TLS handshake for {targets}. {IF_UNTRUSTED}");
        }
        if self.routine > 0 {
            let rules = Vec::from_iter(self.routine_rules.iter().map(String::as_str)).join(", ");
            tracing::info!(
                "  kept back as usual: {} of telemetry and the like ({rules})",
                count(self.routine, "call")
            );
        }
    }
}

/// A misused key comes before what a rule refused, and that before what a server failed to answer.
fn urgency(record: &Record) -> u8 {
    if is_among(
        record,
        &[Reason::SecretLeak, Reason::ForeignKey, Reason::CredentialScope, Reason::ToolChanged],
    ) {
        0
    } else {
        1 + u8::from(is_among(record, &FAILURES) || is_among(record, &[Reason::Superseded]))
    }
}

fn is_among(record: &Record, reasons: &[Reason]) -> bool {
    reasons.iter().any(|it| record.reason.as_deref() == Some(it.code()))
}
