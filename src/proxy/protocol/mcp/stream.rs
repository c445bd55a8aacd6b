//! A reply from an MCP server over HTTP: one JSON body, or a stream of events.

use std::sync::Arc;

use bytes::Bytes;
use http::header::{CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE};
use http::{Response, Uri};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use tokio::sync::mpsc;

use super::ServerFilter;
use crate::base::body::{self, Body, BodyError};
use crate::base::refusal::{Reason, Refusal};
use crate::provider::sse::{Event, Splitter};
use crate::proxy::body::buffer::{self, MAX_BODY};
use crate::proxy::outbound::reply;
use crate::quota::memory::Allowance;

/// A legacy stream begins with its `endpoint` event. One that has not done so by here is something else.
const ENDPOINT_WITHIN: usize = 16 << 10;
/// A stream may hold this much without being charged, so that small events pass when the run's memory is used up.
const UNCHARGED: usize = 64 << 10;

pub async fn filtered(filter: ServerFilter, response: Response<Body>) -> Result<Response<Body>, Refusal> {
    let (mut head, body) = response.into_parts();
    let kind = head
        .headers
        .get(CONTENT_TYPE)
        .map(|kind| String::from_utf8_lossy(kind.as_bytes()).to_ascii_lowercase())
        .unwrap_or_default();
    let is_stream = kind.contains("text/event-stream");
    let may_be_legacy = is_stream
        && !head.headers.contains_key(CONTENT_LENGTH)
        && !head.headers.contains_key(CONTENT_ENCODING);
    if !(may_be_legacy || filter.is_mcp && (is_stream || kind.contains("json")))
        || http_body::Body::is_end_stream(&body)
    {
        return Ok(Response::from_parts(head, body));
    }
    let buffers = filter.tools.state.memory.buffers_of(filter.tools.run.root());
    let mut body = reply::decompressed(&mut head, body, &buffers)?;
    if is_stream {
        head.headers.remove(CONTENT_LENGTH);
        let mode = if filter.is_mcp { Mode::Filtering } else { Mode::Watching { passed: 0, parsed: 0 } };
        let events = Events {
            filter: Arc::new(filter),
            body,
            splitter: Splitter::new(MAX_BODY),
            mode,
            injected: None,
            allowance: None,
            room: UNCHARGED,
        };
        let next = |mut events: Events| async move {
            Ok(events.next().await?.map(|data| (Frame::data(data), events)))
        };
        return Ok(Response::from_parts(
            head,
            StreamBody::new(futures_util::stream::try_unfold(events, next)).boxed_unsync(),
        ));
    }
    let mut allowance = filter.tools.state.memory.for_body(filter.tools.run.root())?;
    let as_reply = |refusal: Refusal| Reason::UpstreamFailed.because(refusal.message);
    let (mut content, _) =
        buffer::read(&mut body, &mut allowance, "because an MCP server sent it").await.map_err(as_reply)?;
    if let Some(instead) = filter.filter(&content).await? {
        content = instead.into();
    }
    head.headers.insert(CONTENT_LENGTH, content.len().into());
    Ok(Response::from_parts(head, body::holding(body::whole(content), allowance)))
}

enum Mode {
    /// Bytes pass at once, while the first event shows whether this is MCP.
    Watching {
        passed: usize,
        parsed: usize,
    },
    Filtering,
    Passing,
    Ended,
}

struct Events {
    filter: Arc<ServerFilter>,
    body: Body,
    splitter: Splitter,
    mode: Mode,
    /// Tollgate's own answers, on a legacy stream.
    injected: Option<mpsc::Receiver<Bytes>>,
    allowance: Option<Allowance>,
    /// What the splitter may hold. Its buffer does not shrink, so this stays charged until the stream ends.
    room: usize,
}

impl Events {
    async fn next(&mut self) -> Result<Option<Bytes>, BodyError> {
        loop {
            match self.mode {
                Mode::Ended => return Ok(None),
                Mode::Filtering
                    if let Some(event) = self.splitter.next_event().map_err(BodyError::other)? =>
                {
                    return self.filter_event(event).await.map(Some);
                }
                _ => {}
            }
            let injected = async { self.injected.as_mut()?.recv().await };
            let frame = tokio::select! {
                Some(answer) = injected => return Ok(Some(answer)),
                frame = self.body.frame() => frame.transpose()?,
            };
            match (frame.map(|frame| frame.into_data().unwrap_or_default()), &self.mode) {
                (Some(chunk), Mode::Filtering) => self.keep(&chunk).map_err(BodyError::other)?,
                (Some(chunk), Mode::Watching { .. }) => return self.watch(chunk).await.map(Some),
                (Some(chunk), _) => return Ok(Some(chunk)),
                (None, Mode::Filtering) => {
                    // Some clients act on a last event that has no blank line after it.
                    self.mode = Mode::Ended;
                    let rest = self.splitter.take_rest();
                    return self.filter_event(rest).await.map(Some);
                }
                (None, _) => return Ok(None),
            }
        }
    }

    fn keep(&mut self, chunk: &[u8]) -> Result<(), Refusal> {
        let needed = self.splitter.buffered() + chunk.len();
        if needed > self.room {
            let tools = &self.filter.tools;
            let allowance = match &mut self.allowance {
                Some(allowance) => allowance,
                none => none.insert(tools.state.memory.for_body(tools.run.root())?),
            };
            allowance.grow(needed - self.room)?;
            self.room = needed;
        }
        self.splitter.push(chunk);
        Ok(())
    }

    /// Returns the part of the chunk to pass on. What follows an `endpoint` event is kept to be filtered.
    async fn watch(&mut self, chunk: Bytes) -> Result<Bytes, BodyError> {
        let Mode::Watching { passed, mut parsed } = self.mode else { return Ok(chunk) };
        self.splitter.push(&chunk);
        while let Ok(Some(event)) = self.splitter.next_event() {
            parsed += event.raw.len();
            if self.register(&event).await? {
                self.mode = Mode::Filtering;
                return Ok(chunk.slice(..parsed.saturating_sub(passed).min(chunk.len())));
            }
            if !event.data().is_empty() {
                parsed = ENDPOINT_WITHIN;
                break;
            }
        }
        self.mode = Mode::Watching { passed: passed + chunk.len(), parsed };
        if parsed.max(passed + chunk.len()) >= ENDPOINT_WITHIN {
            (self.mode, self.splitter) = (Mode::Passing, Splitter::new(0));
        }
        Ok(chunk)
    }

    /// If this is the event that says where to POST, ties that place to this stream.
    async fn register(&mut self, event: &Event) -> Result<bool, BodyError> {
        if event.name() != Some(b"endpoint") {
            return Ok(false);
        }
        let (tools, given) = (&self.filter.tools, String::from_utf8_lossy(&event.data()).trim().to_owned());
        let post_to =
            match given.parse::<Uri>().ok().filter(|url| url.scheme().is_some() || given.starts_with('/')) {
                Some(url) => url.path_and_query().map(ToString::to_string).unwrap_or_default(),
                None if given.starts_with('?') => format!("{}{given}", tools.head.uri.path()),
                None => format!(
                    "{}/{}",
                    tools.head.uri.path().rsplit_once('/').unwrap_or_default().0,
                    given.trim_start_matches("./")
                ),
            };
        let (store, server) = (&tools.state.store, self.filter.server.clone());
        self.injected = Some(tools.state.mcp.open_stream(store, &tools.run, &tools.target, server, post_to));
        // The client learns where to POST only once that is stored, since it may POST through another replica.
        for lock in [crate::proxy::state::mcp_directory::endpoints_lock(), tools.run.lock()] {
            store.flush_under(lock).await.map_err(BodyError::other)?;
        }
        Ok(true)
    }

    async fn filter_event(&mut self, event: Event) -> Result<Bytes, BodyError> {
        let event = event.unambiguous().map_err(BodyError::other)?;
        if self.register(&event).await? {
            return Ok(event.raw);
        }
        let (filter, data) = (self.filter.clone(), event.data());
        let instead = match filter.filter(&data).await {
            Ok(None) => return Ok(event.raw.clone()),
            Ok(Some(instead)) => vec![instead],
            Err(refusal) => filter.in_place_of(&data, refusal).await.map_err(BodyError::other)?,
        };
        // The id stays, since a client resumes from it.
        let text = String::from_utf8_lossy(&event.raw);
        let kept = text
            .split(['\r', '\n'])
            .filter(|line| ["event:", "id:", "retry:"].iter().any(|field| line.starts_with(field)));
        let mut events: String = kept.flat_map(|line| [line, "\n"]).collect();
        for message in &instead {
            events.extend(message.lines().flat_map(|line| ["data: ", line, "\n"]).chain(["\n"]));
        }
        if instead.is_empty() {
            events.push('\n');
        }
        Ok(events.into())
    }
}
