//! Withdrawing a question whose client has left, once a reload changes the ruling on its call. So nobody is asked what
//! the policy no longer asks. A call that still waits is judged again by the pipeline, and ends its own question.

use std::sync::Arc;

use bytes::Bytes;
use http::header::CONTENT_ENCODING;

use crate::approval::hold::Filed;
use crate::base::body;
use crate::config::values::Verdict;
use crate::proxy::admit::candidate::{ReadOnly, Waits};
use crate::proxy::admit::{Call, judge};
use crate::proxy::body::{RequestBody, size_of_arguments};
use crate::proxy::exchange::{Exchange, headers};
use crate::proxy::state::ProxyState;
use crate::proxy::state::settings::{Settings, Snapshot};
use crate::run::Run;

/// A larger body or larger arguments are not kept, so a rule that reads them can only tighten the verdict.
const MAX_KEPT: usize = 64 << 10;

/// `settings` are those under which the question was filed.
pub(super) fn follow(exchange: &Exchange, call: &Call, mut settings: Arc<Settings>, question: Filed) {
    let (mut call, size) = copy_of(call);
    // A run that is short of memory keeps its question until that is answered or expires.
    let Ok(allowance) = exchange.buffers().take(size) else { return };
    let (state, run) = (exchange.state.clone(), exchange.run.clone());
    exchange.state.spawn_background(async move {
        let (_kept, mut reloads) = (allowance, state.reloads());
        question.left().await;
        let outdated = async {
            loop {
                let now = state.settings();
                if !Arc::ptr_eq(&now, &settings) {
                    let before =
                        ruling(&state, &run, std::mem::replace(&mut settings, now.clone()), &mut call).await;
                    if before != ruling(&state, &run, now, &mut call).await {
                        return;
                    }
                }
                // The state owns the sender.
                reloads.changed().await.ok();
            }
        };
        // The store logs its own errors.
        question.withdraw_when(&state.store, outdated).await.ok();
    });
}

/// The verdict and the rules that ask. None if the call would be refused before a verdict.
async fn ruling(
    state: &ProxyState,
    run: &Arc<Run>,
    settings: Arc<Settings>,
    call: &mut Call,
) -> Option<(Verdict, Vec<String>)> {
    let (snapshot, waits) = (Snapshot::of(settings, run).ok()?, Waits::default());
    let ruling =
        judge::decide(state, run, &snapshot, &mut ReadOnly::new(call, &waits), &[], &waits).await.ok()?;
    Some((ruling.decision.verdict, ruling.decision.asking_digests()))
}

/// With the memory that it takes.
fn copy_of(call: &Call) -> (Call, usize) {
    let (mut copy, mut size) = (call.without_body(), headers::excess_bytes(&call.head.headers));
    if size_of_arguments(&copy.tools) > MAX_KEPT {
        copy.tools.iter_mut().for_each(|tool| drop(tool.args.take()));
    }
    if let Some(content) = call.body.content().filter(|content| content.len() <= MAX_KEPT) {
        size += content.len();
        copy.head.headers.remove(CONTENT_ENCODING);
        copy.body =
            RequestBody::new(body::whole(Bytes::copy_from_slice(&content)), call.body.account().clone());
        (copy.json, copy.form) = (None, None);
    }
    size += size_of_arguments(&copy.tools);
    (copy, size)
}
