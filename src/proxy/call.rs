//! A request in its one normal form. From here on, what is judged is what is sent.

use std::time::Duration;

use bytes::Bytes;
use http::header::{CONTENT_ENCODING, CONTENT_LENGTH, EXPECT, HOST, HeaderValue, TRANSFER_ENCODING, UPGRADE};
use http::request::Parts;
use http::{HeaderMap, Method, Request, Response};
use http_body::Body as _;
use http_body_util::BodyExt;

use super::buffer;
use super::carried::Carried;
use super::exchange::Exchange;
use super::refusal::Shape;
use super::websocket::Handshake;
use super::{codec, headers};
use crate::base::body::{self, Body};
use crate::base::json;
use crate::base::memory::{Allowance, Memory};
use crate::base::refusal::{Reason, Refusal};
use crate::base::target::{Target, split_port};
use crate::provider::{Endpoint, Service};
use crate::run::Run;

/// How long the rest of a refused upload is taken in, so that the client gets to read the refusal.
const DRAIN_FOR: Duration = Duration::from_secs(10);
const DRAIN_PACK_FOR: Duration = Duration::from_secs(600);

pub struct Call {
    pub head: Parts,
    pub target: Target,
    /// Set if it asks for a WebSocket.
    pub websocket: Option<Box<Handshake>>,
    /// Set once a rule has asked for it: the body as JSON, or why it is not JSON.
    pub json: Option<Result<serde_json::Value, String>>,
    pub carried: Carried,
    /// Whether its host is a model API.
    pub is_metered: bool,
    stream: Body,
    /// All that `stream` holds, once a peek has seen it end with no trailers.
    peeked: Option<Bytes>,
    buffered: Option<Buffered>,
    parsed: Option<Allowance>,
}

struct Buffered {
    /// As it is sent.
    raw: Bytes,
    /// With any compression undone.
    content: Bytes,
    trailers: Option<HeaderMap>,
    /// For the call until it is sent: a flat amount, and the content as it was read, which carries its own charge.
    charges: (Allowance, Bytes),
    /// The two together.
    charged: usize,
}

impl Call {
    /// `tunnel` is the target of the CONNECT that the request came through, if it did.
    pub fn normalise(request: Request<Body>, tunnel: Option<&Target>) -> Result<Self, Refusal> {
        let bad = |why: String| Reason::BadRequest.because(format!("This request was not sent: {why}."));
        let (mut head, stream) = request.into_parts();
        // Many servers do the same, and a rule for DELETE must not miss `delete`.
        if head.method.as_str().bytes().any(|byte| byte.is_ascii_lowercase()) {
            head.method = head.method.as_str().to_ascii_uppercase().parse().unwrap_or(head.method);
        }
        let target = destination(&head, tunnel).map_err(bad)?;
        if head.method == Method::CONNECT {
            return Err(bad("a CONNECT inside a tunnel is not carried".into()));
        }
        if headers::words(&head.headers, TRANSFER_ENCODING)
            .enumerate()
            .any(|(at, word)| at > 0 || !word.eq_ignore_ascii_case("chunked"))
        {
            return Err(bad("the only Transfer-Encoding that is carried is `chunked`".into()));
        }
        let wants_websocket = head.headers.contains_key(UPGRADE);
        if let Some(other) =
            headers::words(&head.headers, UPGRADE).find(|word| !word.eq_ignore_ascii_case("websocket"))
        {
            return Err(bad(format!(
                "after an upgrade to {other:?} no rule could see the requests; only WebSocket is carried"
            )));
        }
        headers::strip_hop_by_hop(&mut head.headers);
        let client = head
            .extensions
            .remove::<hyper::upgrade::OnUpgrade>()
            .filter(|_| wants_websocket && head.method == Method::GET);
        if client.is_some() {
            headers::set_websocket(&mut head.headers);
        }
        // A client that wrote out the default port may have signed it so.
        if let Some(given) = head.headers.get_mut(HOST).filter(|given| **given != target.authority())
            && *given != format!("{}:{}", target.host, target.port)
        {
            *given = HeaderValue::try_from(target.authority()).map_err(|error| bad(error.to_string()))?;
        }
        let websocket = client.map(|client| Box::new(Handshake { client, head: head.clone() }));
        Ok(Self { websocket, stream, ..Self::again(head, target, Bytes::new()) })
    }

    /// A call that has been normalised before, to be judged once more. `content` is not compressed.
    pub fn again(mut head: Parts, target: Target, content: Bytes) -> Self {
        if !content.is_empty() {
            head.headers.remove(CONTENT_ENCODING);
        }
        let (stream, carried) = (body::whole(content), Carried::default());
        let (peeked, buffered) = (None, None);
        Self {
            head,
            target,
            websocket: None,
            json: None,
            carried,
            is_metered: false,
            stream,
            peeked,
            buffered,
            parsed: None,
        }
    }

    /// What this call is to the model API at its host.
    pub fn endpoint(&self, service: &Service) -> Endpoint {
        let (host, path) = (self.target.host.as_str(), self.head.uri.path());
        service.endpoint(host, &self.head.method, path, self.websocket.is_some())
    }

    pub fn has_body(&self) -> bool {
        self.buffered.as_ref().map_or(!self.stream.is_end_stream(), |buffered| !buffered.raw.is_empty())
    }

    /// Wraps the body, if some of it is still to come from the client.
    pub fn map_stream(&mut self, wrap: impl FnOnce(Body) -> Body) {
        if self.buffered.is_none() && !self.stream.is_end_stream() {
            (self.stream, self.peeked) = (wrap(std::mem::take(&mut self.stream)), None);
        }
    }

    pub fn least_size(&self) -> u64 {
        self.stream.size_hint().lower()
    }

    pub fn content_if_read(&self) -> Option<Bytes> {
        self.buffered.as_ref().map(|buffered| buffered.content.clone())
    }

    /// The body as it will be sent.
    pub fn raw_if_read(&self) -> Option<Bytes> {
        self.buffered.as_ref().map(|buffered| buffered.raw.clone())
    }

    /// The start of the body, and whether that is all of it. The body is still sent whole.
    pub async fn peek(
        &mut self,
        memory: &Memory,
        run: &Run,
        longest_pause: impl Fn(&[u8]) -> Duration,
        is_enough: impl FnMut(&[u8]) -> bool,
    ) -> Result<(Bytes, bool), Refusal> {
        if let Some(all) = &self.peeked {
            return Ok((all.clone(), true));
        }
        let peek =
            buffer::peek(&mut self.stream, memory.for_body(run.root())?, longest_pause, is_enough).await?;
        self.peeked = (peek.is_whole && !peek.has_trailers).then(|| peek.start.clone());
        Ok((peek.start, peek.is_whole))
    }

    /// Whether a peek has seen all that the client sent.
    pub fn is_all_seen(&self) -> bool {
        self.peeked.is_some()
    }

    pub fn path_and_query(&self) -> &str {
        self.head.uri.path_and_query().map_or("/", |path| path.as_str())
    }

    pub fn url(&self) -> String {
        [self.target.scheme(), "://", &self.target.authority(), self.path_and_query()].concat()
    }

    /// The whole body, decompressed. `why` completes "Tollgate must read this body…".
    pub async fn content(&mut self, memory: &Memory, run: &Run, why: &str) -> Result<Bytes, Refusal> {
        if let Some(buffered) = &self.buffered {
            return Ok(buffered.content.clone());
        }
        let encodings = codec::encodings(&self.head.headers).map_err(|cause| {
            Reason::BadRequest.because(format!("Tollgate must read this body {why}, but {cause}."))
        })?;
        let overhead = memory.for_body(run.root())?;
        let mut allowance = overhead.pool().empty();
        let (raw, trailers) = buffer::read(&mut self.stream, &mut allowance, why).await?;
        let mut content = raw.clone();
        self.peeked = None;
        if !encodings.is_empty() {
            let mut plain = codec::decoded(body::whole(content), encodings, &memory.buffers_of(run.root()));
            content = Box::pin(buffer::read(&mut plain, &mut allowance, why)).await?.0;
        }
        let charged = overhead.size() + allowance.size();
        // The rules on a reply's tool calls keep it long after it has been sent.
        let content = body::paid_for(content, allowance);
        self.buffered = Some(Buffered {
            raw,
            content: content.clone(),
            trailers,
            charges: (overhead, content.clone()),
            charged,
        });
        Ok(content)
    }

    /// As [`Self::content`], and charges the run for the parsed form, which is many times larger.
    pub async fn content_to_parse(
        &mut self,
        memory: &Memory,
        run: &Run,
        why: &str,
    ) -> Result<Bytes, Refusal> {
        let content = self.content(memory, run, why).await?;
        self.charge_parsed(memory, run, json::parsed_size(&content))?;
        Ok(content)
    }

    /// Charges the run, until the call is sent, for something that is built from its body.
    pub fn charge_parsed(&mut self, memory: &Memory, run: &Run, bytes: usize) -> Result<(), Refusal> {
        self.parsed.get_or_insert_with(|| memory.bodies_of(run.root()).empty()).grow(bytes)
    }

    /// What has been charged so, which is also a measure of the time that rules may take.
    pub fn parsed_size(&self) -> usize {
        self.parsed.as_ref().map_or(0, Allowance::size)
    }

    /// All that its run is charged for its body.
    pub fn charged(&self) -> usize {
        self.buffered.as_ref().map_or(0, |buffered| buffered.charged) + self.parsed_size()
    }

    /// For whoever keeps what was built after the call is sent.
    pub fn take_parsed_charge(&mut self) -> Option<Allowance> {
        self.parsed.take()
    }

    /// One run of bytes can be both JSON and a form that says something else. JSON with no `=` has no
    /// form field, and is what `curl -d` sends under this type.
    pub fn may_be_form(&self, content: &[u8]) -> bool {
        self.head.headers.get_all(http::header::CONTENT_TYPE).iter().any(|kind| {
            let kind = String::from_utf8_lossy(kind.as_bytes()).to_ascii_lowercase();
            kind.contains("multipart/") || (kind.contains("x-www-form-urlencoded") && content.contains(&b'='))
        })
    }

    /// The trailers of a body that has been read.
    pub fn trailers(&self) -> Option<&HeaderMap> {
        self.buffered.as_ref()?.trailers.as_ref()
    }

    /// Replaces a body that has been read. If it is the same, the original bytes go out.
    pub fn rewrite(&mut self, content: Bytes) {
        if let Some(buffered) = self.buffered.as_mut().filter(|buffered| buffered.content != content) {
            self.head.headers.remove(CONTENT_ENCODING);
            self.head.headers.insert(CONTENT_LENGTH, content.len().into());
            (buffered.raw, buffered.content, buffered.trailers) = (content.clone(), content, None);
        }
    }

    pub fn into_request(self) -> Request<Body> {
        let body = match self.buffered {
            None => self.stream,
            Some(Buffered { raw, trailers: None, charges, .. }) => body::holding(body::whole(raw), charges),
            Some(Buffered { raw, trailers: Some(trailers), charges, .. }) => {
                let frames = [http_body::Frame::data(raw), http_body::Frame::trailers(trailers)];
                let frames = futures_util::stream::iter(frames.map(Ok::<_, body::BodyError>));
                body::holding(http_body_util::StreamBody::new(frames), charges)
            }
        };
        Request::from_parts(self.head, body)
    }

    /// Answers with a refusal, and takes in what the client is still sending.
    pub async fn refuse(self, exchange: Exchange, refusal: Refusal) -> Response<Body> {
        let is_push = matches!(exchange.shape, Shape::Push(_));
        let (response, Self { head, stream, .. }) = (exchange.refuse(refusal), self);
        if is_push {
            // git hangs if the report on a push comes before it has sent the whole pack.
            take_in(stream, DRAIN_PACK_FOR).await;
        } else if !head.headers.contains_key(EXPECT) {
            drain(stream);
        }
        response
    }
}

/// Closing on unread bytes resets the connection, and the client would see that instead of the refusal.
pub fn drain(body: Body) {
    if !body.is_end_stream() {
        tokio::spawn(take_in(body, DRAIN_FOR));
    }
}

async fn take_in(mut body: Body, patience: Duration) {
    tokio::time::timeout(patience, async { while let Some(Ok(_)) = body.frame().await {} }).await.ok();
}

/// The tunnel, the URL and the Host header must all name the same place.
fn destination(head: &Parts, tunnel: Option<&Target>) -> Result<Target, String> {
    let in_url = head.uri.scheme().map(|_| Target::from_url(&head.uri)).transpose()?;
    let target = match (tunnel, in_url) {
        (Some(tunnel), Some(url)) if url != *tunnel => {
            return Err(format!("it names {url} inside a tunnel to {tunnel}"));
        }
        (Some(tunnel), _) => tunnel.clone(),
        (None, Some(url)) => url,
        (None, None) => {
            return Err(
                "Tollgate is a proxy, so a request must have a whole URL; set it as HTTPS_PROXY".into()
            );
        }
    };
    let is_about_server = head.uri.path() == "*" && head.method == Method::OPTIONS;
    if !head.uri.path().starts_with('/') && !is_about_server {
        return Err("its path does not start with `/`".into());
    }
    let mut hosts = head.headers.get_all(HOST).iter();
    let (given, second) = (hosts.next(), hosts.next());
    if second.is_some() {
        return Err("it has more than one Host header".into());
    }
    if let Some(given) = given.filter(|given| **given != target.authority()) {
        let given = String::from_utf8_lossy(given.as_bytes());
        let named = Target::parse(&given, target.tls)?;
        if named.host != target.host || (named.port != target.port && split_port(&given).1.is_some()) {
            return Err(format!(
                "its Host header says {} while it is addressed to {}",
                named.authority(),
                target.authority()
            ));
        }
    }
    Ok(target)
}
