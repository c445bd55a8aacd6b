//! The one watcher for whatever stays open after admission: an upload that is still streaming, a WebSocket, an unread
//! connection, and a tool call that waits for the rest of its reply.
//!
//! After a reload or a new mark the call is judged again. It goes on unless it would now be denied, or held for a
//! reason that nobody has answered. The check comes after the agent's bytes are read and before they are passed on. A
//! mark is committed before the agent sees what caused it, so nothing that it has read can get ahead of the check.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, Bytes};
use futures_util::future::BoxFuture;
use tokio::io::{AsyncRead, ReadBuf};

use super::Call;
use super::candidate::{ReadOnly, Waits};
use super::judge::{self, Ruling};
use crate::base::refusal::{Reason, Refusal};
use crate::base::stream::write_through;
use crate::policy::Decision;
use crate::proxy::body::{Check, RequestBody};
use crate::proxy::exchange::{Alarm, Exchange};
use crate::proxy::state::ProxyState;
use crate::proxy::state::settings::{Settings, Snapshot};
use crate::run::Run;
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
    latest: tokio::sync::Mutex<Latest>,
}

/// What the call was last judged under.
struct Latest {
    call: Call,
    settings: Arc<Settings>,
    /// None if no rule read them.
    marks: Option<Vec<String>>,
}

/// The marks that a ruling has taken into account: those that it read, and those that it sets.
pub(super) fn known_marks(ruling: &Ruling) -> Option<Vec<String>> {
    Some(ruling.progress.as_ref()?.marks.keys().chain(&ruling.decision.marks).cloned().collect())
}

impl Watch {
    pub(super) fn new(
        exchange: &Exchange,
        call: Call,
        settings: Arc<Settings>,
        ruling: &Ruling,
        addresses: Option<Addresses>,
    ) -> Self {
        Self::of(
            &exchange.state,
            &exchange.run,
            Latest { call, settings, marks: known_marks(ruling) },
            ruling,
            addresses,
        )
    }

    /// Watches the policy's present decision on a call, without admitting the call.
    pub async fn preview(state: &Arc<ProxyState>, run: &Arc<Run>, mut call: Call) -> Result<Self, Refusal> {
        let (settings, ruling) = rule_on(state, run, &mut call).await?;
        Ok(Self::of(state, run, Latest { call, settings, marks: known_marks(&ruling) }, &ruling, None))
    }

    fn of(
        state: &Arc<ProxyState>,
        run: &Arc<Run>,
        latest: Latest,
        ruling: &Ruling,
        addresses: Option<Addresses>,
    ) -> Self {
        let (state, run, decision) = (state.clone(), run.clone(), ruling.decision.clone());
        Self(Arc::new(Watched { state, run, decision, addresses, latest: latest.into() }))
    }

    pub fn decision(&self) -> &Decision {
        &self.0.decision
    }

    /// Refuses if the call may no longer go on.
    pub async fn check(&self) -> Result<(), Refusal> {
        self.check_policy().await?;
        self.0.run.check_active()
    }

    async fn check_policy(&self) -> Result<(), Refusal> {
        let (Watched { state, run, .. }, latest) = (&*self.0, &mut *self.0.latest.lock().await);
        loop {
            let is_marked_anew = match &latest.marks {
                Some(known) => !judge::read_progress(state, run, known).await?.marks.is_empty(),
                None => false,
            };
            if !is_marked_anew && state.is_current(&latest.settings) {
                return Ok(());
            }
            let (settings, ruling) = Box::pin(rule_on(state, run, &mut latest.call)).await?;
            self.0.upholds(&ruling.decision, &settings, latest)?;
            let marks = ruling.progress.map(|progress| progress.marks.into_keys().collect());
            (latest.settings, latest.marks) = (settings, marks);
        }
    }

    /// Whether [`Self::check`] would pass without a look at the store.
    fn is_surely_current(&self) -> bool {
        let is_current =
            |latest: &Latest| latest.marks.is_none() && self.0.state.is_current(&latest.settings);
        self.0.latest.try_lock().is_ok_and(|latest| is_current(&latest)) && !self.0.run.has_ended()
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
            if let Some(known) = &mut watch.0.latest.lock().await.marks {
                let new: Vec<_> =
                    marks.iter().filter(|mark| !known.contains(mark)).map(|mark| (*mark).clone()).collect();
                known.extend(new);
            }
            if let Err(refusal) = watch.check().await {
                return Some((index, refusal));
            }
        }
        None
    }

    /// Checks each frame of a request's body.
    pub(super) fn guard_upload(self, body: &mut RequestBody, exchange: &Exchange) {
        body.guard(self, Alarm::of(exchange));
    }

    /// Checks what is read from the agent's side of a connection.
    pub fn guard<S>(&self, stream: S) -> Guarded<S> {
        Guarded { stream, watch: self.clone(), unchecked: Bytes::new(), checking: None }
    }
}

impl Watched {
    fn upholds(&self, now: &Decision, settings: &Settings, before: &Latest) -> Result<(), Refusal> {
        let stopped =
            |by: &str| Reason::PolicyDenied.because(format!("It was under way when {by} began to stop it."));
        if !now.upholds(&self.decision) {
            return Err(stopped(&now.author()));
        }
        let target = &before.call.target;
        // Its messages are not being metered, and only a new connection could be.
        if settings.service(target).is_some() && before.settings.service(target).is_none() {
            return Err(stopped("a new meter"));
        }
        self.addresses.as_ref().map_or(Ok(()), |addresses| addresses.check_again(|ip| now.opens(ip)))
    }
}

async fn rule_on(
    state: &ProxyState,
    run: &Arc<Run>,
    call: &mut Call,
) -> Result<(Arc<Settings>, Ruling), Refusal> {
    let (snapshot, waits) = (Snapshot::of(state.settings(), run)?, Waits::default());
    let ruling = judge::decide(state, run, &snapshot, &mut ReadOnly::new(call, &waits), &[], &waits).await?;
    Ok((snapshot.settings, ruling))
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
    unchecked: Bytes,
    checking: Option<BoxFuture<'static, Result<(), Refusal>>>,
}

impl<S: AsyncRead + Unpin> AsyncRead for Guarded<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Self { stream, watch, unchecked, checking } = &mut *self;
        if unchecked.is_empty() {
            let before = buf.filled().len();
            ready!(Pin::new(stream).poll_read(cx, buf))?;
            if buf.filled().len() == before || watch.is_surely_current() {
                return Poll::Ready(Ok(()));
            }
            *unchecked = Bytes::copy_from_slice(&buf.filled()[before..]);
            buf.set_filled(before);
            let watch = watch.clone();
            *checking = Some(Box::pin(async move { watch.check().await }));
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
