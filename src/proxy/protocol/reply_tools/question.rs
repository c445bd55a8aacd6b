//! Getting a person's answer to a tool call in a reply that is kept for a resend.

use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio_util::sync::CancellationToken;

use super::context::ReplyContext;
use super::verdict;
use crate::base::refusal::Refusal;
use crate::proxy::admit::Watch;
use crate::proxy::state::ProxyState;
use crate::proxy::state::held_replies::Recording;
use crate::tool::call::ToolCall;
use crate::tool::reply::{CallKey, CallOutcome};

type Answer = Result<(CallOutcome, Option<Watch>), Refusal>;

/// The store gives an answer out once. So if the client leaves while this is taking one, it is still stored with the reply.
pub async fn ask(
    tools: &ReplyContext,
    recording: &Arc<Recording>,
    (key, call): (CallKey, ToolCall),
    reasons: Vec<String>,
) -> Answer {
    let (mut tools, kept, client_left) = (tools.clone(), recording.clone(), CancellationToken::new());
    let (state, left) = (tools.state.clone(), client_left.clone());
    tools.client_left = Some(left.clone());
    let answering = async move {
        let (outcome, watch) =
            verdict(&tools, call, || left.is_cancelled() || kept.was_answered(key)).await?;
        kept.remember(key, outcome.clone(), reasons);
        Ok((outcome, watch))
    };
    let mut open = OpenQuestion { state, recording, client_left, answering: None };
    let answer = open.answering.insert(answering.boxed()).await;
    open.answering = None;
    answer
}

/// Dropped, it goes on without its client, but only until it would have to wait for a person.
struct OpenQuestion<'a> {
    state: Arc<ProxyState>,
    recording: &'a Recording,
    client_left: CancellationToken,
    answering: Option<BoxFuture<'static, Answer>>,
}

impl Drop for OpenQuestion<'_> {
    fn drop(&mut self) {
        let Some(answering) = self.answering.take() else { return };
        self.client_left.cancel();
        self.state.spawn(self.recording.abandoned.track_future(async {
            if let Ok((_, Some(watch))) = answering.await {
                watch.reply_abandoned();
            }
        }));
    }
}
