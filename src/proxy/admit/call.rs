//! Normalising: a call in the one form that is both judged and sent. Each protocol has a constructor here.

use std::sync::Arc;

use bytes::Bytes;
use http::header::{CONTENT_ENCODING, HOST, HeaderValue, TRANSFER_ENCODING, UPGRADE};
use http::request::Parts;
use http::{Method, Request};
use hyper::upgrade::OnUpgrade;

use super::Protocol;
use crate::base::body::{self, Body};
use crate::base::refusal::{Reason, Refusal};
use crate::base::target::{Target, split_port};
use crate::matcher::scope::methods_of;
use crate::policy::form::Form;
use crate::provider::{Endpoint, ModelCall};
use crate::proxy::body::RequestBody;
use crate::proxy::exchange::headers;
use crate::proxy::state::mcp_directory::McpMessage;
use crate::quota::Account;
use crate::tool::call::{ToolCall, ToolSource};
use crate::upstream::route::Addresses;

pub struct Call {
    pub(super) protocol: Protocol,
    pub head: Parts,
    pub target: Target,
    pub body: RequestBody,
    /// Set if it asks for a WebSocket.
    pub upgrade: Option<OnUpgrade>,
    /// What it is to the model API at its host, if there is one.
    pub endpoint: Option<Endpoint>,
    /// `request.metered`, as rules see it.
    pub(super) is_metered: bool,
    /// `request.json`, once a rule has asked for it: the body as JSON, or why it is not JSON.
    pub(super) json: Option<Result<serde_json::Value, String>>,
    /// `request.form`, likewise.
    pub(super) form: Option<Box<Result<Form, String>>>,
    pub tools: Vec<ToolCall>,
    pub carrier: Carrier,
}

/// What carries a call's tool calls. It decides what an approver is shown.
pub enum Carrier {
    /// The request as a whole.
    Request,
    /// The commands of a git push. They name the commits, so the pack need not be read.
    Push,
    Mcp(Box<McpMessage>),
    /// A message on a model's WebSocket.
    Socket(Box<SocketMessage>),
    /// A reply. The call's head and body are those of the request that it answers.
    Reply,
}

pub struct SocketMessage {
    pub model_call: ModelCall,
    /// Those of its socket.
    pub addresses: Addresses,
}

impl Call {
    /// `tunnel` is the target of the CONNECT that the request came through, if it did.
    pub fn http(request: Request<Body>, tunnel: Option<&Target>, account: Account) -> Result<Self, Refusal> {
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
        let upgrade = head
            .extensions
            .remove::<hyper::upgrade::OnUpgrade>()
            .filter(|_| wants_websocket && head.method == Method::GET);
        if upgrade.is_some() {
            headers::set_websocket(&mut head.headers);
        }
        // A client that wrote out the default port may have signed it so.
        if let Some(given) =
            head.headers.get_mut(HOST).filter(|given| !target.has_authority(given.as_bytes()))
            && *given != format!("{}:{}", target.host, target.port)
        {
            *given = HeaderValue::try_from(target.authority()).map_err(|error| bad(error.to_string()))?;
        }
        Ok(Self { upgrade, ..Self::new(Protocol::Http, head, target, RequestBody::new(stream, account)) })
    }

    /// `handshake` is the request that opened the socket, with its stand-ins.
    pub fn on_socket(
        mut handshake: Parts,
        addresses: &Addresses,
        content: Bytes,
        model_call: ModelCall,
        account: Account,
    ) -> Result<Self, Refusal> {
        handshake.method = Method::POST;
        handshake.headers.remove(CONTENT_ENCODING);
        let request = Request::from_parts(handshake, body::whole(content));
        Ok(Self {
            protocol: Protocol::SocketCall,
            endpoint: Some(Endpoint::Model(model_call.route().clone())),
            is_metered: !model_call.route().is_at_undeclared_host,
            carrier: Carrier::Socket(Box::new(SocketMessage { model_call, addresses: addresses.clone() })),
            ..Self::http(request, Some(addresses.target()), account)?
        })
    }

    /// `request` is the one in which `tollgate mcp` handed over the line.
    pub fn on_stdio(request: Self, server: String, client: String) -> Self {
        let message = McpMessage { server, content: None, legacy: None, client };
        Self { protocol: Protocol::McpStdio, carrier: Carrier::Mcp(Box::new(message)), ..request }
    }

    /// `head` and `content` are those of the request that the reply answers. `content` is not compressed.
    pub fn in_reply(
        tool: ToolCall,
        mut head: Parts,
        target: Target,
        content: Bytes,
        account: Account,
    ) -> Self {
        if !content.is_empty() {
            head.headers.remove(CONTENT_ENCODING);
        }
        Self {
            is_metered: tool.source == ToolSource::Model,
            tools: vec![tool],
            carrier: Carrier::Reply,
            ..Self::new(Protocol::ReplyTool, head, target, RequestBody::new(body::whole(content), account))
        }
    }

    /// The tunnel has checked that its TLS handshake names no other host.
    pub fn tls(target: Target, account: Account) -> Self {
        Self { protocol: Protocol::Tls, ..Self::tcp(target, account) }
    }

    pub fn tcp(target: Target, account: Account) -> Self {
        let (mut head, empty) = Request::new(body::whole("")).into_parts();
        head.method = Method::CONNECT;
        Self::new(Protocol::Tcp, head, target, RequestBody::new(empty, account))
    }

    fn new(protocol: Protocol, head: Parts, target: Target, body: RequestBody) -> Self {
        let (tools, carrier) = (Vec::new(), Carrier::Request);
        Self {
            protocol,
            head,
            target,
            body,
            upgrade: None,
            endpoint: None,
            is_metered: false,
            json: None,
            form: None,
            tools,
            carrier,
        }
    }

    /// A copy for judging it again once it is under way. A rule on a body that is gone can only tighten the verdict.
    pub(super) fn without_body(&self) -> Self {
        let empty = if self.body.is_empty() { Ok(()) } else { Err("it is already being sent".to_owned()) };
        let body = RequestBody::new(body::whole(""), self.body.account().clone());
        Self {
            is_metered: self.is_metered,
            json: Some(empty.clone().map(|()| serde_json::Value::Null)),
            form: Some(Box::new(empty.map(|()| Form::default()))),
            tools: self.tools.clone(),
            ..Self::new(self.protocol, self.head.clone(), self.target.clone(), body)
        }
    }

    pub fn protocol(&self) -> Protocol {
        self.protocol
    }

    /// Whether a server may take it for this method, which a method override can name.
    pub(super) fn may_be(&self, method: &Method) -> bool {
        self.head.method == method || methods_of(&self.head).is_ok_and(|all| all.contains(method))
    }

    pub fn mcp(&self) -> Option<&McpMessage> {
        if let Carrier::Mcp(message) = &self.carrier { Some(message) } else { None }
    }

    pub fn mcp_messages(&self) -> Option<&Arc<crate::tool::mcp::Messages>> {
        self.mcp()?.content.as_ref()
    }

    pub fn path_and_query(&self) -> &str {
        self.head.uri.path_and_query().map_or("/", |path| path.as_str())
    }

    pub fn url(&self) -> String {
        if self.protocol == Protocol::Tcp {
            return self.target.tcp_url();
        }
        self.target.url(self.path_and_query())
    }

    /// The whole body, decompressed. `why` completes "Tollgate must read this body…".
    pub async fn read_body(&mut self, why: &str) -> Result<Bytes, Refusal> {
        self.body.read(&self.head.headers, why).await
    }

    /// As [`Self::read_body`], for a body that is then parsed as JSON.
    pub(super) async fn read_body_to_parse(&mut self, why: &str) -> Result<Bytes, Refusal> {
        self.body.read_to_parse(&self.head.headers, why).await
    }

    /// The same bytes can be both JSON and a form that says something else. JSON with no `=` has no
    /// form field, and is what `curl -d` sends under this type.
    pub(super) fn may_be_form(&self, content: &[u8]) -> bool {
        self.head.headers.get_all(http::header::CONTENT_TYPE).iter().any(|kind| {
            let kind = String::from_utf8_lossy(kind.as_bytes()).to_ascii_lowercase();
            kind.contains("multipart/") || (kind.contains("x-www-form-urlencoded") && content.contains(&b'='))
        })
    }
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
    if let Some(given) = given.filter(|given| !target.has_authority(given.as_bytes())) {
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
