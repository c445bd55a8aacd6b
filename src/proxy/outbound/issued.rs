//! Noting the tokens in the reply to a login. The reply streams, and only its end waits until they are stored, since
//! the agent may use one at once and through another replica.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::response::Parts;
use http_body::{Body as _, Frame, SizeHint};
use http_body_util::{BodyExt, Limited};

use crate::base::body::{self, Body, BodyError};
use crate::base::target::Target;
use crate::credential::issued::{self, Login};
use crate::proxy::body::codec::{self, Encoding};
use crate::proxy::exchange::Exchange;
use crate::proxy::state::ProxyState;
use crate::quota::memory::Allowance;
use crate::run::Run;

/// A larger reply is something else, unless its path is named: Git LFS answers for a hundred objects at once.
const MAX_REPLY: usize = 32 << 10;
const MAX_NAMED_REPLY: usize = 256 << 10;

type Next = Option<Result<Frame<Bytes>, BodyError>>;

pub async fn watched(
    login: Arc<Login>,
    exchange: &Exchange,
    target: &Target,
    head: &Parts,
    body: Body,
) -> Body {
    if !head.status.is_success() || !login.may_be_answered_by(&head.headers) {
        return body;
    }
    let (state, run) = (exchange.state.clone(), exchange.run.clone());
    let in_headers = issued::in_headers(&head.headers);
    if !in_headers.is_empty() {
        warn_if_failed(Box::pin(login.remember(&state.store, &run, target, in_headers)).await);
    }
    let most = if login.is_named() { MAX_NAMED_REPLY } else { MAX_REPLY };
    let may_have_tokens = login.reads_body_of(&head.headers) && body.size_hint().lower() <= most as u64;
    let Some(encodings) = codec::encodings(&head.headers).ok().filter(|_| may_have_tokens) else {
        return body;
    };
    let (target, allowance) = (target.clone(), exchange.buffers().empty());
    let copy = ReplyCopy { login, state, run, target, encodings, most, bytes: Vec::new(), allowance };
    Watched { body, copy: Some(copy), storing: None, has_ended: false }.boxed_unsync()
}

/// The reply still goes to the agent, since the server has acted on the request.
fn warn_if_failed(stored: crate::store::Result<()>) {
    if let Err(error) = stored {
        tracing::warn!("a token that a host issued will be refused, because {error}");
    }
}

struct ReplyCopy {
    login: Arc<Login>,
    state: Arc<ProxyState>,
    run: Arc<Run>,
    target: Target,
    encodings: Vec<Encoding>,
    most: usize,
    bytes: Vec<u8>,
    allowance: Allowance,
}

impl ReplyCopy {
    /// False if there is no room for it.
    fn push(&mut self, data: &[u8]) -> bool {
        let fits = self.bytes.len() + data.len() <= self.most && self.allowance.grow(data.len()).is_ok();
        self.bytes.extend_from_slice(if fits { data } else { &[] });
        fits
    }

    async fn store_tokens(self) {
        let plain = codec::decoded(body::whole(self.bytes), self.encodings, self.allowance.pool());
        let Ok(content) = Limited::new(plain, self.most).collect().await.map(|all| all.to_bytes()) else {
            return;
        };
        let found = issued::in_body(&content);
        if !found.is_empty() {
            warn_if_failed(self.login.remember(&self.state.store, &self.run, &self.target, found).await);
        }
    }
}

struct Watched {
    body: Body,
    copy: Option<ReplyCopy>,
    /// With what is held back meanwhile.
    storing: Option<(BoxFuture<'static, ()>, Next)>,
    has_ended: bool,
}

impl http_body::Body for Watched {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Next> {
        let Self { body, copy, storing, has_ended } = &mut *self;
        loop {
            if let Some((work, _)) = storing {
                ready!(work.as_mut().poll(cx));
                return Poll::Ready(storing.take().and_then(|(_, next)| next));
            }
            if *has_ended {
                return Poll::Ready(None);
            }
            let next = ready!(Pin::new(&mut *body).poll_frame(cx));
            *has_ended = next.is_none();
            let data = next.as_ref().and_then(|next| next.as_ref().ok()?.data_ref());
            let is_last = data.is_none() || body.is_end_stream() || body.size_hint().exact() == Some(0);
            // Most replies come in one piece and have no token, and need no copy.
            let is_all = |copy: &ReplyCopy| is_last && copy.bytes.is_empty() && copy.encodings.is_empty();
            copy.take_if(|copy| {
                data.is_some_and(|data| (is_all(copy) && !issued::may_be_in(data)) || !copy.push(data))
            });
            match copy
                .take_if(|_| is_last)
                .filter(|it| !it.encodings.is_empty() || issued::may_be_in(&it.bytes))
            {
                Some(whole) => *storing = Some((Box::pin(whole.store_tokens()), next)),
                None => return Poll::Ready(next),
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        self.storing.is_none() && self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        let held = self.storing.as_ref().and_then(|(_, next)| next.as_ref()?.as_ref().ok()?.data_ref());
        self.body.size_hint() + SizeHint::with_exact(held.map_or(0, Bytes::len) as u64)
    }
}
