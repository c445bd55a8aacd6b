//! The one watcher for whatever stays open after admission: an upload that is still streaming, a WebSocket, an unread
//! connection, and a tool call that waits for the rest of its reply.
//!
//! After a reload, a new mark or spend that changes its ruling, the call is judged again. It goes on unless it would
//! now be denied, be held for a reason that nobody has answered, cost more, or be read in another way. The check comes after the
//! agent's bytes are read and before they are passed on. A mark is committed before the agent sees what caused it, so
//! nothing that it has read can get ahead of the check.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, Bytes};
use futures_util::future::BoxFuture;
use tokio::io::{AsyncRead, ReadBuf};

use super::candidate::{ReadOnly, Waits};
use super::judge::{self, Ruling};
use super::{Billing, Call, Protocol, inspect, mark};
use crate::approval::delivery::Tracker;
use crate::base::refusal::{Reason, Refusal};
use crate::base::stream::write_through;
use crate::config::values::Verdict;
use crate::policy::Decision;
use crate::policy::action::Progress;
use crate::proxy::body::{Check, RequestBody};
use crate::proxy::exchange::{Alarm, Exchange};
use crate::proxy::state::ProxyState;
use crate::proxy::state::held_replies::Recording;
use crate::proxy::state::settings::{Settings, Snapshot};
use crate::run::{Run, marks};
use crate::tool::reply::{CallKey, CallOutcome};
use crate::upstream::route::Addresses;

/// Between a run's end and the cut, so that its held calls can be told.
const GRACE_AFTER_END: Duration = Duration::from_millis(250);
/// For a connection that was made after its run ended, and only has to be told so.
const GRACE_IF_ALREADY_ENDED: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Watch(Arc<Watched>);

struct Watched {
    state: Arc<ProxyState>,
    run: Arc<Run>,
    /// What it was let through by.
    decision: Decision,
    addresses: Option<Addresses>,
    flow: Flow,
    /// For a mark that it sets later.
    cause: String,
    latest: tokio::sync::Mutex<Latest>,
    /// For an approved tool call that waits for the rest of its reply.
    delivery: parking_lot::Mutex<Option<Box<Tracker>>>,
}

/// What the call was last judged under.
struct Latest {
    call: Call,
    settings: Arc<Settings>,
    seen: Option<Seen>,
}

/// How much the agent can send once it has read the answer.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Flow {
    /// One request or tool call. Its own marks do not count against it.
    OneWay,
    /// A WebSocket or an unread connection, whose messages no rule sees. Its own marks count.
    TwoWay,
    /// A model's WebSocket. Each call on it is judged, under the marks and the spend of its own time.
    Calls,
}

impl Flow {
    pub fn of(call: &Call, billing: &Billing) -> Self {
        match billing {
            Billing::Socket(_) => Self::Calls,
            _ if call.upgrade.is_some() || call.protocol.is_unread() => Self::TwoWay,
            _ => Self::OneWay,
        }
    }
}

/// The state of the run that a ruling has taken into account.
pub(super) struct Seen {
    pub progress: Progress,
    /// Those in `progress`, and the call's own where they do not count against it.
    pub marks: Vec<String>,
}

impl Seen {
    /// None if no rule read the marks or the spend.
    pub fn by(ruling: &Ruling, flow: Flow) -> Option<Self> {
        let Progress { marks, spent } = ruling.progress.as_ref()?;
        let own = ruling.decision.marks.iter().filter(|_| flow != Flow::TwoWay);
        let progress = Progress { marks: marks.clone(), spent: *spent };
        Some(Self { progress, marks: marks.keys().chain(own).cloned().collect() })
    }
}

/// A tool call in a reply that the policy would put before a person. It passes only on an answer that the
/// pipeline got for the same call and reasons.
pub struct Preview {
    watch: Watch,
    reasons: Vec<String>,
}

impl Preview {
    pub async fn if_asking(state: &Arc<ProxyState>, run: &Arc<Run>, mut call: Call) -> Option<Self> {
        let (snapshot, ruling) = rule_on(state, run, &mut call).await.ok()?;
        let latest = Latest { call, settings: snapshot.settings, seen: Seen::by(&ruling, Flow::OneWay) };
        let mut reasons = ruling.decision.asking_digests();
        reasons.extend(marks_shown(&ruling).map(|mark| format!("marked {mark}")));
        (ruling.decision.verdict == Verdict::Ask).then(|| {
            let watch = Watch(Arc::new(Watched {
                state: state.clone(),
                run: run.clone(),
                decision: ruling.decision,
                addresses: None,
                flow: Flow::OneWay,
                cause: "a tool call that was approved earlier".into(),
                latest: latest.into(),
                delivery: None.into(),
            }));
            Self { watch, reasons }
        })
    }

    /// What an answer to it is tied to: each rule that asks, with the marks that such a rule would show.
    pub fn reasons(&self) -> Vec<String> {
        self.reasons.clone()
    }

    /// For a call that was admitted before, for `answered`. None if there is now another reason to ask.
    pub async fn admit_again(self, answered: &[String]) -> Result<Option<Watch>, Refusal> {
        if !self.reasons.iter().all(|reason| answered.contains(reason)) {
            return Ok(None);
        }
        self.watch.0.commit_marks(&self.watch.0.decision).await?;
        Ok(Some(self.watch))
    }

    /// The answer that this call got in an earlier pass over its reply, with a watch if that was a yes that still stands.
    pub async fn earlier_answer(
        self,
        reply: &Recording,
        key: CallKey,
    ) -> Result<Option<(CallOutcome, Option<Watch>)>, Refusal> {
        Ok(match reply.answer(key) {
            Some((CallOutcome::Allow, answered)) => {
                self.admit_again(&answered).await?.map(|watch| (CallOutcome::Allow, Some(watch)))
            }
            other => other.map(|(outcome, _)| (outcome, None)),
        })
    }
}

impl Watch {
    pub(super) fn new(
        exchange: &Exchange,
        call: Call,
        settings: Arc<Settings>,
        ruling: &Ruling,
        addresses: Option<Addresses>,
        flow: Flow,
    ) -> Self {
        Self(Arc::new(Watched {
            state: exchange.state.clone(),
            run: exchange.run.clone(),
            decision: ruling.decision.clone(),
            addresses,
            flow,
            cause: mark::cause(exchange),
            latest: Latest { call, settings, seen: Seen::by(ruling, flow) }.into(),
            delivery: None.into(),
        }))
    }

    /// Refuses if the call may no longer go on.
    pub async fn check(&self) -> Result<(), Refusal> {
        self.check_policy().await?;
        self.0.run.check_active()
    }

    async fn check_policy(&self) -> Result<(), Refusal> {
        let (Watched { state, run, flow, .. }, latest) = (&*self.0, &mut *self.0.latest.lock().await);
        let mut with_spend = *flow != Flow::Calls;
        while self.0.has_progressed(latest, with_spend).await? || !state.is_current(&latest.settings) {
            let (snapshot, ruling) = Box::pin(rule_on(state, run, &mut latest.call)).await?;
            self.0.upholds(&ruling, &snapshot, latest)?;
            Box::pin(self.0.commit_marks(&ruling.decision)).await?;
            (latest.settings, latest.seen) = (snapshot.settings, Seen::by(&ruling, *flow));
            // The spend was just read. Looking at it again could go on for ever.
            with_spend = false;
        }
        Ok(())
    }

    /// Whether [`Self::check`] would pass without a look at the store.
    fn is_surely_current(&self) -> bool {
        let is_current = |latest: &Latest| latest.seen.is_none() && self.0.state.is_current(&latest.settings);
        self.0.latest.try_lock().is_ok_and(|latest| is_current(&latest)) && !self.0.run.has_ended()
    }

    fn has_current_settings(&self) -> bool {
        self.0.latest.try_lock().is_ok_and(|latest| self.0.state.is_current(&latest.settings))
    }

    /// Returns once the policy no longer lets the call go on, so that an idle connection is closed too.
    pub async fn withdrawn(&self) {
        let Watched { state, run, .. } = &*self.0;
        let (mut reloads, mut marks) = (state.reloads(), state.store.subscribe(run.root()));
        // The first check finds what changed before the subscriptions began.
        while self.check_policy().await.is_ok() {
            tokio::select! {
                Ok(()) = reloads.changed() => {}
                () = marks.changed() => {}
            }
        }
    }

    /// Of calls that are handed to the agent together, the first that may no longer go. Their marks do not count
    /// against each other, since the agent has run none of them.
    pub async fn first_withdrawn(together: &[Self]) -> Option<(usize, Refusal)> {
        let marks: Vec<_> = together.iter().flat_map(|watch| &watch.0.decision.marks).collect();
        for (index, watch) in together.iter().enumerate() {
            if let Some(Seen { marks: known, .. }) = &mut watch.0.latest.lock().await.seen {
                let new: Vec<_> =
                    marks.iter().filter(|mark| !known.contains(mark)).map(|mark| (*mark).clone()).collect();
                known.extend(new);
            }
            if let Err(refusal) = watch.check().await {
                watch.0.delivery.lock().iter_mut().for_each(|delivery| delivery.refused(&refusal.message));
                return Some((index, refusal));
            }
        }
        None
    }

    /// Takes over from a tool call's exchange, which closes before the call's reply is sent.
    pub fn track_delivery(&self, exchange: &mut Exchange) {
        exchange
            .delivery
            .iter_mut()
            .for_each(|delivery| delivery.joins_reply(exchange.record.message.clone()));
        *self.0.delivery.lock() = exchange.delivery.take();
    }

    pub fn reply_abandoned(&self) {
        self.0.delivery.lock().iter_mut().for_each(|delivery| delivery.reply_abandoned());
    }

    /// Checks each frame of a request's body.
    pub(super) fn guard_upload(self, body: &mut RequestBody, exchange: &Exchange) {
        body.guard(self, Alarm::of(exchange));
    }

    /// Checks what is read from the agent's side of a connection.
    pub fn guard<S>(&self, stream: S) -> Guarded<S> {
        Guarded {
            stream,
            watch: self.clone(),
            is_from_server: false,
            unchecked: Bytes::new(),
            checking: None,
        }
    }

    /// Holds back what the server sends after a reload, until the marks of the new rules are committed.
    pub fn guard_server<S>(&self, stream: S) -> Guarded<S> {
        Guarded { is_from_server: true, ..self.guard(stream) }
    }
}

impl Watched {
    fn upholds(&self, ruling: &Ruling, snapshot: &Snapshot, before: &Latest) -> Result<(), Refusal> {
        let stopped =
            |by: &str| Reason::PolicyDenied.because(format!("It was under way, and was cut off by {by}."));
        let (now, target) = (&ruling.decision, &before.call.target);
        if !now.upholds(&self.decision) {
            return Err(stopped(&now.author()));
        }
        if self.flow != Flow::Calls {
            // An approval is for the marks that it showed.
            let is_new = |mark: &String| before.seen.as_ref().is_none_or(|seen| !seen.marks.contains(mark));
            if marks_shown(ruling).any(is_new) {
                return Err(stopped(&now.author()));
            }
            if now.price > self.decision.price && before.call.protocol != Protocol::ReplyTool {
                return Err(stopped("a higher price"));
            }
        }
        // It is metered as it was when it began, and only a new connection could be metered otherwise.
        let service = snapshot.settings.service(target);
        if service.is_some() && service != before.settings.service(target) {
            return Err(stopped("a new meter"));
        }
        // What has left of its body cannot be searched for that server's tool calls.
        if before.call.protocol == Protocol::Http
            && let Some(server) = inspect::declared(snapshot, &before.call)?.server
        {
            let then = Snapshot::of(before.settings.clone(), &self.run)?;
            if !inspect::declared(&then, &before.call)?.server.is_some_and(|old| old.reads_like(server)) {
                return Err(stopped("a new [[tool_server]]"));
            }
        }
        self.addresses.as_ref().map_or(Ok(()), |addresses| addresses.check_again(|ip| now.opens(ip)))
    }

    /// Whether the run has a new mark or, `with_spend`, has spent enough to change the ruling.
    async fn has_progressed(&self, latest: &mut Latest, with_spend: bool) -> Result<bool, Refusal> {
        let Latest { call, settings, seen: Some(seen) } = latest else { return Ok(false) };
        let now = judge::read_progress(&self.state, &self.run, &seen.marks).await?;
        if !now.marks.is_empty() || !with_spend || now.spent == seen.progress.spent {
            return Ok(!now.marks.is_empty());
        }
        let snapshot = Snapshot::of(settings.clone(), &self.run)?;
        let progress = Progress { marks: seen.progress.marks.clone(), spent: now.spent };
        let before = Box::pin(judge::evaluate(&self.run, &snapshot, call, Some(&seen.progress))).await;
        let after = Box::pin(judge::evaluate(&self.run, &snapshot, call, Some(&progress))).await;
        let stands = matches!((before, after), (Ok(before), Ok(after)) if before.is_same_as(&after));
        if stands {
            seen.progress = progress;
        }
        Ok(!stands)
    }

    async fn commit_marks(&self, decision: &Decision) -> Result<(), Refusal> {
        Ok(marks::add(&self.state.store, &self.run, &decision.marks, &self.cause).await?)
    }
}

/// The marks that a question about this ruling would show, but for the call's own.
fn marks_shown(ruling: &Ruling) -> impl Iterator<Item = &String> {
    let decision = &ruling.decision;
    let reads_marks =
        decision.verdict == Verdict::Ask && decision.asking.iter().flatten().any(|rule| rule.reads_marks());
    let all = ruling.progress.iter().filter(move |_| reads_marks).flat_map(|progress| progress.marks.keys());
    all.filter(|mark| !decision.marks.contains(mark))
}

async fn rule_on(state: &ProxyState, run: &Arc<Run>, call: &mut Call) -> Result<(Snapshot, Ruling), Refusal> {
    let (snapshot, waits) = (Snapshot::of(state.settings(), run)?, Waits::default());
    let ruling = judge::decide(state, run, &snapshot, &mut ReadOnly::new(call, &waits), &[], &waits).await?;
    Ok((snapshot, ruling))
}

/// Returns when a connection must be cut because its run has ended.
pub async fn cut_off(run: &Run) {
    let grace = if run.has_ended() { GRACE_IF_ALREADY_ENDED } else { GRACE_AFTER_END };
    run.ended().await;
    tokio::time::sleep(grace).await;
}

impl Check for Watch {
    async fn check_frame(&mut self, _: Option<&Bytes>) -> Result<(), Refusal> {
        if self.is_surely_current() { Ok(()) } else { Box::pin(self.check()).await }
    }
}

/// A connection whose reads fail once its call may no longer go on.
pub struct Guarded<S> {
    stream: S,
    watch: Watch,
    is_from_server: bool,
    unchecked: Bytes,
    checking: Option<BoxFuture<'static, Result<(), Refusal>>>,
}

impl<S: AsyncRead + Unpin> AsyncRead for Guarded<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Self { stream, watch, is_from_server, unchecked, checking } = &mut *self;
        if unchecked.is_empty() {
            let before = buf.filled().len();
            ready!(Pin::new(stream).poll_read(cx, buf))?;
            let is_current =
                if *is_from_server { watch.has_current_settings() } else { watch.is_surely_current() };
            if buf.filled().len() == before || is_current {
                return Poll::Ready(Ok(()));
            }
            *unchecked = Bytes::copy_from_slice(&buf.filled()[before..]);
            buf.set_filled(before);
            let (watch, is_from_server) = (watch.clone(), *is_from_server);
            // An ended run's connection is left to `cut_off`, so that the usage in a last reply is still read.
            *checking = Some(Box::pin(async move {
                if is_from_server { watch.check_policy().await } else { watch.check().await }
            }));
        }
        if let Some(check) = checking {
            let checked = ready!(check.as_mut().poll(cx));
            *checking = None;
            checked.inspect_err(|_| unchecked.clear()).map_err(io::Error::other)?;
        }
        let taken = unchecked.len().min(buf.remaining());
        buf.put_slice(&unchecked[..taken]);
        unchecked.advance(taken);
        Poll::Ready(Ok(()))
    }
}

write_through!(Guarded.stream);
