//! One call's record and reservation. However the call ends, dropping this closes both, once.

mod alarm;
pub mod error_format;
pub mod headers;
mod record;

use std::borrow::Cow;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use http::{Method, Response, StatusCode};
use serde::Deserialize;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

pub use self::alarm::Alarm;
use self::error_format::ErrorFormat;
use self::record::OpenRecord;
use crate::approval::delivery::Tracker;
use crate::approval::hold::Release;
use crate::audit::{Flag, Kind, Record, ToolRecord, arguments, name_of};
use crate::base::body::Body;
use crate::base::clock::Timestamp;
use crate::base::crypto::new_id;
use crate::base::metrics::METRICS;
use crate::base::model_metrics::PaidCall;
use crate::base::money::Money;
use crate::base::redact::{self, STAND_IN_LABEL};
use crate::base::refusal::{Reason, Refusal};
use crate::base::text::shorten;
use crate::credential::scrub::FILLER;
use crate::provider::Usage;
use crate::proxy::state::ProxyState;
use crate::quota::Account;
use crate::quota::memory::{Allowance, Pool};
use crate::quota::slots::Slot;
use crate::run::Run;
use crate::spend::first_call::FirstCall;
use crate::spend::reservation::{Charge, Reservation};
use crate::store::Deferred;
use crate::tool::call::ToolCall;
use crate::upstream::MemoryOwner;

const MAX_RECORDED_URL: usize = 2048;
const MAX_RECORDED_MESSAGE: usize = 4096;
/// `serve` has no flags that open a host, and those of `run` do not reach it.
const FOR_THE_OPERATOR: &str = " No flag adds to a gateway's policy: it takes a rule in the config of `tollgate serve`, or another profile.";

pub struct Exchange {
    pub state: Arc<ProxyState>,
    pub run: Arc<Run>,
    pub record: OpenRecord,
    /// Of the record's tool calls.
    pub arguments: Option<arguments::Masked>,
    pub error_format: ErrorFormat,
    /// For the MCP messages that the error format keeps, to answer them should the server fail.
    format_charge: Option<Allowance>,
    pub reservation: Option<Reservation>,
    /// What the reservation is closed with, should the exchange end now.
    pub charge: Charge,
    /// Set while it is the call that finds out whether a model with no price is free.
    pub first_call: Option<FirstCall>,
    /// A subscription pays for the call, so its cost is what the API would have charged.
    pub is_notional: bool,
    /// Its model as the metrics name it.
    pub listed_model: Option<Arc<str>>,
    /// False where it turns out that nothing was decided.
    pub is_recorded: bool,
    /// The server has answered a request that may have changed something.
    pub has_taken_effect: bool,
    /// Told when the call begins to wait for a person.
    pub on_hold: Option<Arc<Notify>>,
    /// Ends that wait, for a call that goes on without its client.
    pub client_left: Option<CancellationToken>,
    /// Set once it has been held for a person.
    pub delivery: Option<Box<Tracker>>,
    /// Set when a guard stops the request while it streams. It is the cause of whatever fails next.
    pub broken_off: Arc<OnceLock<Refusal>>,
    /// For its connection upstream.
    slot: Option<Arc<Slot>>,
    beyond_slot: Option<Allowance>,
    started: Instant,
    /// Set once it is sent. It has the `sent` record, until that is logged or the exchange closes first.
    sent: Option<Deferred>,
    /// Kept beside the record until the end, since changing that while `sent` shares it would copy it.
    answer: Option<StatusCode>,
}

impl Exchange {
    pub fn open(state: Arc<ProxyState>, run: Arc<Run>) -> Self {
        let record =
            Record { at: Timestamp::now(), request: Some(new_id("req")), ..Record::new(Kind::Request) };
        let charge = Charge::Exactly(Money::ZERO);
        METRICS.requests_open.inc();
        Self {
            state,
            run,
            record: record.into(),
            arguments: None,
            error_format: ErrorFormat::Json,
            format_charge: None,
            reservation: None,
            charge,
            first_call: None,
            is_notional: false,
            listed_model: None,
            is_recorded: true,
            has_taken_effect: false,
            on_hold: None,
            client_left: None,
            delivery: None,
            broken_off: Arc::default(),
            slot: None,
            beyond_slot: None,
            started: Instant::now(),
            sent: None,
            answer: None,
        }
    }

    /// Records the method and URL. Masking comes first, since the cut could leave half a secret unrecognisable.
    pub fn describe(&mut self, method: &Method, url: &str) {
        let action = [method.as_str(), " ", &redact::text(url)].concat();
        self.record.action = Some(shorten(&self.masked(&action), MAX_RECORDED_URL).into_owned());
    }

    /// Hides real keys, and this run's token and stand-ins, in text that is stored or shown.
    pub fn mask(&self, text: &str) -> String {
        self.masked(text).into_owned()
    }

    fn masked<'a>(&self, text: &'a str) -> Cow<'a, str> {
        let mut text = self.state.keyring.scrubber().scrub_text(text);
        for (name, key) in self.own_keys() {
            if text.len() >= key.len() && text.contains(key) {
                text = text.replace(key, &format!("{STAND_IN_LABEL} for {name}]")).into();
            }
        }
        text
    }

    /// As [`Self::mask`], for what is not text. Each key is overwritten, so that nothing around it moves.
    pub fn mask_bytes(&self, bytes: &[u8]) -> Vec<u8> {
        let mut masked = self.state.keyring.scrubber().scrub(bytes).into_owned();
        for (_, key) in self.own_keys() {
            memchr::memmem::find_iter(bytes, key).for_each(|at| masked[at..at + key.len()].fill(FILLER));
        }
        masked
    }

    fn own_keys(&self) -> impl Iterator<Item = (&str, &String)> {
        let keys = &self.run.keys;
        keys.stand_ins.iter().map(|(name, key)| (name.as_str(), key)).chain([("the proxy", &keys.token)])
    }

    pub fn tool_record(&self, tool: &ToolCall, rule: Option<&str>, verdict: &str) -> ToolRecord {
        let masked = |text: &str| shorten(&self.mask(text), 200).into_owned();
        ToolRecord {
            name: masked(&tool.name),
            toolset: tool.toolset.as_deref().map(masked),
            source: name_of(&tool.source),
            server: masked(&tool.server),
            rule: rule.map(str::to_owned),
            verdict: verdict.to_owned(),
        }
    }

    /// Masks the arguments of the record's tool calls, which take `size` bytes.
    pub async fn keep_arguments(&mut self, tools: &[ToolCall], size: usize) {
        if self.state.settings().config.audit.records_arguments() {
            let all: Vec<_> = tools.iter().map(|tool| &tool.args).collect();
            let mask = || arguments::Masked::new(&all, &|text| self.mask(text));
            self.arguments = Some(self.compute(size, mask).await);
        }
    }

    fn sealed_arguments(&self) -> Option<arguments::Sealed> {
        self.arguments.as_ref()?.seal(self.state.store.key())
    }

    /// Closes one that stands for nothing that was admitted, and so does not count in the metrics.
    pub fn only_record(mut self) {
        self.is_recorded = false;
        self.record.sealed_arguments = self.sealed_arguments();
        self.arguments = None;
        let (record, runs) = (std::mem::take(&mut *self.record), self.run.lineage.clone());
        self.state.store.log(record.entry(runs));
    }

    /// Where its run pays for what it holds in passing.
    pub fn buffers(&self) -> Arc<Pool> {
        let of_slot = self.slot.as_ref().map(|slot| slot.allowance.pool().clone());
        of_slot.unwrap_or_else(|| self.state.memory.buffers_of(self.run.root()))
    }

    pub fn account(&self) -> Account {
        self.state.account_of(&self.run)
    }

    /// See [`Account::compute`].
    pub async fn compute<T>(&self, bytes: usize, work: impl FnOnce() -> T) -> T {
        self.state.memory.cpu_permit(self.run.root(), bytes).await.run(work)
    }

    /// Takes one of its run's slots, for a call that holds `bytes` more than a small one does.
    pub fn take_slot(&mut self, bytes: usize) -> Result<(), Refusal> {
        self.slot = Some(self.state.slots.take(self.run.root(), bytes)?.into());
        Ok(())
    }

    /// `parsed` pays for what was built from the request's body.
    pub fn note_admitted(&mut self, parsed: Option<Allowance>) {
        match self.error_format {
            // A failure from here on may come in the middle of the pack, where git heeds only an error status.
            ErrorFormat::Push(_) => self.error_format = ErrorFormat::Git,
            ErrorFormat::Mcp(..) => self.format_charge = parsed,
            _ => {}
        }
    }

    /// Charges its run for this much more memory, until it closes.
    pub fn hold(&mut self, bytes: usize) -> Result<(), Refusal> {
        let Some(slot) = self.slot.as_ref().filter(|_| bytes > 0) else { return Ok(()) };
        self.beyond_slot.get_or_insert_with(|| slot.allowance.pool().empty()).grow(bytes)
    }

    pub fn memory_owner(&self) -> MemoryOwner {
        let slot = self.slot.clone().map(|slot| slot as _);
        MemoryOwner { buffers: self.buffers(), slot, ended: self.run.ending() }
    }

    /// The default budget does not apply to a subscription, which costs no money per call.
    pub fn is_uncapped(&self) -> bool {
        self.is_notional && !self.run.budget_is_set
    }

    pub fn flag(&mut self, flag: Flag) {
        if !self.record.flags.contains(&flag) {
            self.record.flags.push(flag);
        }
    }

    pub fn released_by(&mut self, release: &Release) {
        self.record.approval = Some(release.approval().to_owned());
        self.record.approver = Some(release.approver().to_owned());
        self.record.covered_by = release.coverage();
        self.record.held_until = Some(Timestamp::now());
    }

    pub fn track_delivery(&mut self) -> &mut Tracker {
        self.delivery.get_or_insert_with(|| Tracker::new(self.state.store.clone()).into())
    }

    /// Marks the point after which the server may have the request. A request that is still open a few
    /// milliseconds later gets a record then, so that a long stream is not lost to a crash.
    pub fn sending(&mut self) {
        // A model with no price counts as nothing, unless its reply names one that has.
        self.charge =
            if self.first_call.is_some() { Charge::Exactly(Money::ZERO) } else { Charge::Estimated };
        self.delivery.iter_mut().for_each(|delivery| delivery.sent("It was sent."));
        let (record, sealed_arguments) = (self.record.shared(), self.sealed_arguments());
        let runs = self.run.lineage.clone();
        let entry =
            move || Record { kind: Kind::Sent, sealed_arguments, ..Arc::unwrap_or_clone(record) }.entry(runs);
        self.sent = Some(self.state.store.log_later(entry));
    }

    /// The status of the server's reply, for the record.
    pub fn answered(&mut self, status: StatusCode) {
        self.answer = Some(status);
    }

    /// Records a refusal, and returns it as the agent may see it.
    pub fn note(&mut self, refusal: Refusal) -> Refusal {
        let mut refusal = self.broken_off.get().cloned().unwrap_or(refusal);
        if self.has_taken_effect {
            refusal = refusal.without_retry();
        }
        if refusal.reason == Reason::SecretLeak {
            self.flag(Flag::SecretLeak);
        }
        refusal.message = shorten(&self.mask(&refusal.message), MAX_RECORDED_MESSAGE).into_owned();
        if let Some(remedy) = &mut refusal.remedy {
            remedy.text = self.mask(&remedy.text);
            // Taken, since a refusal may be noted twice.
            if !self.state.is_attached && std::mem::take(&mut remedy.names_flag) {
                remedy.text.push_str(FOR_THE_OPERATOR);
            }
        }
        self.delivery.iter_mut().for_each(|delivery| delivery.refused(&refusal.message));
        if self.record.reason.is_none() {
            METRICS.count_refusal(refusal.reason);
        }
        self.record.reason = Some(refusal.reason.code().to_owned());
        self.record.status = Some(refusal.reason.status().as_u16());
        self.record.message = Some(refusal.message.clone());
        self.record.remedy = refusal.remedy.as_ref().map(|remedy| remedy.text.clone());
        self.record.verdict.get_or_insert_with(|| "deny".into());
        refusal
    }

    fn measure(&self, took: Duration) {
        METRICS.requests_open.dec();
        if self.is_recorded {
            METRICS.requests.inc();
            METRICS.request_seconds.observe(took.as_secs_f64());
        }
        let cost = match (&self.reservation, &self.charge) {
            (Some(_), Charge::Exactly(cost)) => *cost,
            (Some(reservation), Charge::Estimated) => reservation.amount,
            _ if self.record.notional_usd.is_some() => Money::ZERO,
            _ => return,
        };
        METRICS.spent_usd.inc_by(cost.usd());
        let notional = self.record.notional_usd.unwrap_or_default();
        if cost + notional > Money::ZERO || self.record.usage.is_some() {
            self.measure_by_model(cost, notional);
        }
    }

    fn measure_by_model(&self, spent: Money, notional: Money) {
        let usage = self.record.usage.as_deref().and_then(|usage| Usage::deserialize(usage).ok());
        let all = usage.as_ref().map(Usage::all_tokens).unwrap_or_default();
        let (read, written) = (all.read_from_cache(), all.written_to_cache());
        let tokens =
            [all.prompt().saturating_sub(read).saturating_sub(written), read, written, all.generated()];
        let unnamed = if self.record.model.is_some() { "unlisted" } else { "none" };
        let model = self.listed_model.as_deref().unwrap_or(unnamed);
        let profile = self.run.profiles.last().map_or("", String::as_str);
        METRICS.models.count(&PaidCall { model, profile, spent, notional, tokens });
    }

    pub fn refuse(mut self, refusal: Refusal) -> Response<Body> {
        error_format::reply(&self.note(refusal), self.error_format.clone())
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        let was_sent = self.sent.take().is_some();
        if let Some(refusal) = self.broken_off.get().cloned() {
            self.note(refusal);
        }
        let took = self.started.elapsed();
        self.measure(took);
        let mut record = std::mem::take(&mut *self.record);
        record.sealed_arguments = self.sealed_arguments();
        record.status = record.status.or(self.answer.map(u16::from));
        record.duration_ms = took.as_millis().try_into().ok();
        if record.approval.is_some() {
            record.held_until.get_or_insert_with(Timestamp::now);
        }
        if record.status.is_none() {
            let when = if was_sent { "after the request was sent" } else { "and the request was not sent" };
            record.message.get_or_insert_with(|| format!("The connection closed {when}."));
        }
        match self.reservation.take() {
            Some(reservation) => {
                reservation.close(self.charge.clone(), record);
                self.state.spenders.note(&self.run);
            }
            None if !self.is_recorded => {}
            None if !was_sent && record.reason.is_some() && !self.state.store.has_room_for_refusal() => {}
            None => self.state.store.log(record.entry(self.run.lineage.clone())),
        }
    }
}
