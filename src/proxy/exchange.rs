//! One request's record and reservation. However the request ends, dropping this closes both, once.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use http::{Method, Response};
use tokio::sync::Notify;

use super::gate::Gate;
use super::refusal::{self, Shape};
use super::seats::Held;
use crate::approval::hold::Release;
use crate::audit::{Flag, Kind, Record};
use crate::base::body::Body;
use crate::base::clock::Timestamp;
use crate::base::crypto::new_id;
use crate::base::memory::{Allowance, Pool};
use crate::base::metrics::METRICS;
use crate::base::money::Money;
use crate::base::redact::{self, STAND_IN_LABEL};
use crate::base::refusal::{Reason, Refusal};
use crate::base::tasks::CpuPermit;
use crate::base::text::shorten;
use crate::credential::scrub::FILLER;
use crate::run::Run;
use crate::spend::reservation::{Charge, Reservation};
use crate::upstream::MemoryOwner;

const MAX_RECORDED_URL: usize = 2048;
const MAX_RECORDED_MESSAGE: usize = 4096;

pub struct Exchange {
    pub gate: Arc<Gate>,
    pub run: Arc<Run>,
    pub record: Record,
    pub shape: Shape,
    /// For the MCP messages that the shape keeps, to answer them should the server fail.
    pub(super) shape_charge: Option<Allowance>,
    pub reservation: Option<Reservation>,
    /// What the reservation is closed with, should the exchange end now.
    pub charge: Charge,
    /// A subscription pays for the call, so its cost is what the API would have charged.
    pub is_notional: bool,
    /// False where it turns out that nothing was decided.
    pub is_recorded: bool,
    /// Told when the call begins to wait for a person.
    pub on_hold: Option<Arc<Notify>>,
    /// Set when the search for real keys stops the streaming request. It is the cause of whatever fails next.
    pub leak: Arc<OnceLock<Refusal>>,
    /// For its connection upstream.
    pub(super) seat: Option<Arc<Held>>,
    beyond_seat: Option<Allowance>,
    started: Instant,
    closed: Option<Arc<AtomicBool>>,
}

impl Exchange {
    pub fn open(gate: Arc<Gate>, run: Arc<Run>) -> Self {
        let record =
            Record { at: Timestamp::now(), request: Some(new_id("req")), ..Record::new(Kind::Request) };
        let charge = Charge::Exactly(Money::ZERO);
        METRICS.requests_open.inc();
        Self {
            gate,
            run,
            record,
            shape: Shape::Json,
            shape_charge: None,
            reservation: None,
            charge,
            is_notional: false,
            is_recorded: true,
            on_hold: None,
            leak: Arc::default(),
            seat: None,
            beyond_seat: None,
            started: Instant::now(),
            closed: None,
        }
    }

    /// Records the method and URL. Masking comes first, since the cut could leave half a secret unrecognisable.
    pub fn describe(&mut self, method: &Method, url: &str) {
        let action = [method.as_str(), " ", &redact::text(url)].concat();
        self.record.action = Some(shorten(&self.mask(&action), MAX_RECORDED_URL).into_owned());
    }

    /// Hides real keys, and this run's token and stand-ins, in text that is stored or shown.
    pub fn mask(&self, text: &str) -> String {
        let mut text = self.gate.keyring.scrubber().scrub_text(text).into_owned();
        for (name, key) in self.own_keys() {
            if text.len() >= key.len() && text.contains(key) {
                text = text.replace(key, &format!("{STAND_IN_LABEL} for {name}]"));
            }
        }
        text
    }

    /// As [`Self::mask`], for what is not text. Each key is overwritten, so that nothing around it moves.
    pub fn mask_bytes(&self, bytes: &[u8]) -> Vec<u8> {
        let mut masked = self.gate.keyring.scrubber().scrub(bytes).into_owned();
        for (_, key) in self.own_keys() {
            memchr::memmem::find_iter(bytes, key).for_each(|at| masked[at..at + key.len()].fill(FILLER));
        }
        masked
    }

    fn own_keys(&self) -> impl Iterator<Item = (&str, &String)> {
        let keys = &self.run.keys;
        keys.stand_ins.iter().map(|(name, key)| (name.as_str(), key)).chain([("the proxy", &keys.token)])
    }

    /// Where its run pays for what it holds in passing.
    pub fn buffers(&self) -> Arc<Pool> {
        let of_seat = self.seat.as_ref().map(|seat| seat.allowance.pool().clone());
        of_seat.unwrap_or_else(|| self.gate.memory.buffers_of(self.run.root()))
    }

    /// For parsing or searching this many bytes.
    pub async fn turn(&self, bytes: usize) -> CpuPermit {
        self.gate.memory.turn(self.run.root(), bytes).await
    }

    /// Charges its run for this much more memory, until it closes.
    pub fn hold(&mut self, bytes: usize) -> Result<(), Refusal> {
        let Some(seat) = self.seat.as_ref().filter(|_| bytes > 0) else { return Ok(()) };
        self.beyond_seat.get_or_insert_with(|| seat.allowance.pool().empty()).grow(bytes)
    }

    pub fn memory_owner(&self) -> MemoryOwner {
        let seat = self.seat.clone().map(|seat| seat as _);
        MemoryOwner { buffers: self.buffers(), seat, ended: self.run.ending() }
    }

    /// The usual budget guards money, so it leaves a subscription alone.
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
    }

    /// Marks the point after which the server may have the request. A request that is still open a few
    /// milliseconds later gets a record then, so that a long stream is not lost to a crash.
    pub fn sending(&mut self) {
        self.charge = Charge::Estimated;
        let closed = self.closed.insert(Arc::default()).clone();
        let (record, runs) = (Record { kind: Kind::Sent, ..self.record.clone() }, self.run.lineage.clone());
        self.gate.store.log_later(move || (!closed.load(Ordering::Relaxed)).then(|| record.entry(runs)));
    }

    /// Records a refusal, and returns it as the agent may see it.
    pub fn note(&mut self, refusal: Refusal) -> Refusal {
        let mut refusal = self.leak.get().cloned().unwrap_or(refusal);
        if refusal.reason == Reason::SecretLeak {
            self.flag(Flag::SecretLeak);
        }
        refusal.message = shorten(&self.mask(&refusal.message), MAX_RECORDED_MESSAGE).into_owned();
        refusal.remedy = refusal.remedy.map(|remedy| self.mask(&remedy));
        if self.record.reason.is_none() {
            METRICS.count_refusal(refusal.reason);
        }
        self.record.reason = Some(refusal.reason.code().to_owned());
        self.record.status = Some(refusal.reason.status().as_u16());
        (self.record.message, self.record.remedy) = (Some(refusal.message.clone()), refusal.remedy.clone());
        self.record.verdict.get_or_insert_with(|| "deny".into());
        refusal
    }

    fn measure(&self) {
        METRICS.requests_open.dec();
        if self.is_recorded {
            METRICS.requests.inc();
            METRICS.request_seconds.observe(self.started.elapsed().as_secs_f64());
        }
        let cost = match (&self.reservation, &self.charge) {
            (Some(_), Charge::Exactly(cost)) => *cost,
            (Some(reservation), Charge::Estimated) => reservation.amount,
            _ => return,
        };
        METRICS.spent_usd.inc_by(cost.usd());
    }

    pub fn refuse(mut self, refusal: Refusal) -> Response<Body> {
        refusal::reply(&self.note(refusal), self.shape.clone())
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        self.closed.iter().for_each(|closed| closed.store(true, Ordering::Relaxed));
        if let Some(leak) = self.leak.get().cloned() {
            self.note(leak);
        }
        self.measure();
        let mut record = std::mem::take(&mut self.record);
        record.duration_ms = self.started.elapsed().as_millis().try_into().ok();
        if record.status.is_none() {
            let was_sent = if self.closed.is_some() {
                "after the request was sent"
            } else {
                "and the request was not sent"
            };
            record.message.get_or_insert_with(|| format!("The connection closed {was_sent}."));
        }
        match self.reservation.take() {
            Some(reservation) => reservation.close(self.charge.clone(), record),
            None if !self.is_recorded => {}
            None if self.closed.is_none()
                && record.reason.is_some()
                && !self.gate.store.has_room_for_refusal() => {}
            None => {
                let runs = self.run.lineage.clone();
                self.gate.store.log(move || Some(record.entry(runs)));
            }
        }
    }
}
