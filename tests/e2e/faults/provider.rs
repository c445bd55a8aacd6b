//! One server as both model providers and `api.test`. It misbehaves as a request's `x-script` header says.

use std::future::pending;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use bytes::Bytes;
use http::{Request, Response};
use hyper::body::Incoming;
use tokio::sync::watch;

use crate::support::*;

/// How every scripted stream begins.
pub const FIRST: &str = "data: {\"choices\":[{\"delta\":{\"content\":\"Hi\"}}]}\n\n";
const LAST: &str = "data: {\"choices\":[],\"usage\":{\"prompt_tokens\":10,\"completion_tokens\":100}}\n\n";

#[derive(Clone)]
pub struct Provider {
    pub origin: Origin,
    state: Arc<State>,
}

#[derive(Default)]
pub struct State {
    /// Requests whose head has arrived.
    pub begun: AtomicUsize,
    /// Model calls that have arrived whole, and that a provider would bill.
    pub billed: AtomicUsize,
    /// Uploads that broke off, and streams whose reader went away.
    pub abandoned: AtomicUsize,
    /// Ends the streams of the script `wait`.
    pub cue: watch::Sender<bool>,
}

impl std::ops::Deref for Provider {
    type Target = State;

    fn deref(&self) -> &State {
        &self.state
    }
}

/// A streamed model call, which costs [`CALL_USD`] if it ends well.
pub fn scripted_call(agent: &Agent, script: &str) -> Call {
    Api::Chat.call(agent, &Api::Chat.request(true)).header("x-script", script)
}

impl Provider {
    pub async fn start() -> Self {
        let state = Arc::<State>::default();
        let shared = state.clone();
        let origin = Origin::streaming(Transport::Tls, move |request| answer(shared.clone(), request)).await;
        Self { origin, state }
    }

    /// Under [`ASK_TO_DELETE`] and `config`.
    pub fn behind_tollgate(&self, config: &str) -> Tollgate {
        Tollgate::with_providers(&format!("{config}\n{ASK_TO_DELETE}"), &self.origin)
            .route("api.test:443", &self.origin)
    }
}

async fn answer(state: Arc<State>, request: Request<Incoming>) -> Response<Body> {
    state.begun.fetch_add(1, SeqCst);
    let (head, body) = request.into_parts();
    let script = head.headers.get("x-script").map_or("", |script| script.to_str().unwrap()).to_owned();
    if script == "read nothing" {
        return pending().await;
    }
    let Ok(content) = Content::collect(head.headers, body).await else {
        state.abandoned.fetch_add(1, SeqCst);
        return respond(400, &[], full(""));
    };
    let (method, target) = (head.method.to_string(), head.uri.path().to_owned());
    let seen = Seen { method, target, version: head.version, content };
    let is_billed = seen.target.starts_with("/v1/") && !seen.is_token_count();
    state.billed.fetch_add(is_billed.into(), SeqCst);
    match script.as_str() {
        "" if is_billed => bill_the_limit(seen).await,
        "" => ok(seen.body.clone()),
        "say nothing" => pending().await,
        "begin a short reply" => {
            let start = scripted(async |feed| {
                feed.send("{").await;
                feed.stall().await;
            });
            respond(200, &[("content-type", "application/json"), ("content-length", "500")], start)
        }
        _ => {
            let events = scripted(async move |feed| stream(&state, &script, feed).await);
            respond(200, &[("content-type", "text/event-stream")], events)
        }
    }
}

async fn stream(state: &State, script: &str, feed: Feed) {
    feed.send(FIRST).await;
    match script {
        "wait" => {
            state.cue.subscribe().wait_for(|is_given| *is_given).await.unwrap();
            feed.send(LAST).await;
            return;
        }
        "stall" => feed.stall().await,
        // Far more than all the buffers on the way can take.
        "flood" => {
            let (comment, mut left) = (Bytes::from(format!(": {}\n\n", "x".repeat(64 << 10))), 1024);
            while feed.send(comment.clone()).await {
                left -= 1;
                if left == 0 {
                    feed.send(LAST).await;
                    return;
                }
            }
        }
        other => panic!("{other:?} is no script"),
    }
    state.abandoned.fetch_add(1, SeqCst);
}
