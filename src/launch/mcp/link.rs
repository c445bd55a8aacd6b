//! Asking the gate about one line at a time, through the run's proxy.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::header::{HOST, PROXY_AUTHORIZATION};
use http::{Request, Response, StatusCode};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use serde_json::Value;

use super::enclosing::Enclosing;
use crate::base::basic;
use crate::base::crypto::new_id;
use crate::base::target::OWN_HOST;
use crate::control::remote::segment;
use crate::launch::run_proxy::RunProxy;
use crate::proxy::body::buffer::MAX_BODY;
use crate::proxy::protocol::mcp::stdio::{PASS, PATH, ServerEnvironment};

const ANSWER_WITHIN: Duration = Duration::from_secs(30);
/// A line is never sent twice, so a connection is given up long before the other end might close it.
const REUSE_WITHIN: Duration = Duration::from_secs(2);

pub enum LineOutcome {
    Pass,
    /// The client gets this, and the line goes nowhere.
    Instead(Bytes),
    /// The line goes nowhere, and this says why.
    Refused(String),
}

pub enum Submitted {
    Decided(LineOutcome),
    /// A person is being asked. Dropping this gives the line up.
    Held(BoxFuture<'static, LineOutcome>),
}

struct Route {
    proxy: RunProxy,
    /// All but the last segment.
    url: String,
}

pub struct Link {
    route: Arc<Route>,
    idle: Option<(SendRequest<Full<Bytes>>, Instant)>,
}

impl Link {
    pub fn new(run: &Enclosing, server: &str) -> Result<Self> {
        let route = Route {
            proxy: RunProxy::new(run.proxy.clone(), run.login.clone(), &[])?,
            url: format!("http://{OWN_HOST}{PATH}{}/{}", segment(server), new_id("mcp")),
        };
        Ok(Self { route: route.into(), idle: None })
    }

    /// For the same client, on a connection of its own.
    pub fn another(&self) -> Self {
        Self { route: self.route.clone(), idle: None }
    }

    pub async fn environment(&mut self) -> Result<ServerEnvironment> {
        let content = whole(self.send("environment", Bytes::new()).await?).await?;
        match (serde_json::from_slice(&content), verdict(content.clone())) {
            (Ok(environment), _) => Ok(environment),
            (_, LineOutcome::Refused(why)) => bail!("{why}"),
            (Err(error), _) => Err(error.into()),
        }
    }

    pub async fn submit(&mut self, step: &str, line: Bytes) -> Submitted {
        let failed = |error: anyhow::Error| {
            LineOutcome::Refused(format!("Tollgate: this was not passed on: {error:#}."))
        };
        let read = move |response| async move { whole(response).await.map_or_else(failed, verdict) };
        match self.send(step, line).await {
            Ok(response) if response.status() == StatusCode::NO_CONTENT => {
                Submitted::Decided(LineOutcome::Pass)
            }
            Ok(response) if response.status() == StatusCode::ACCEPTED => {
                self.idle = None;
                Submitted::Held(Box::pin(read(response)))
            }
            Ok(response) => Submitted::Decided(read(response).await),
            Err(error) => Submitted::Decided(failed(error)),
        }
    }

    async fn send(&mut self, step: &str, line: Bytes) -> Result<Response<Incoming>> {
        let route = self.route.clone();
        let request = Request::post(format!("{}/{step}", route.url))
            .header(HOST, OWN_HOST)
            .header(PROXY_AUTHORIZATION, basic::header(&route.proxy.login))
            .body(Full::new(line))?;
        let exchange = async {
            let mut sender = self.connection().await?;
            let response = sender.send_request(request).await?;
            self.idle = Some((sender, Instant::now()));
            anyhow::Ok(response)
        };
        let answered = tokio::time::timeout(ANSWER_WITHIN, exchange).await;
        answered
            .unwrap_or_else(|late| Err(late.into()))
            .with_context(|| format!("the gate at {} did not answer", route.proxy.target))
    }

    async fn connection(&mut self) -> Result<SendRequest<Full<Bytes>>> {
        if let Some((mut sender, _)) = self.idle.take().filter(|(_, since)| since.elapsed() < REUSE_WITHIN)
            && sender.ready().await.is_ok()
        {
            return Ok(sender);
        }
        let (sender, driver) = http1::handshake(TokioIo::new(self.route.proxy.dial().await?)).await?;
        tokio::spawn(driver);
        Ok(sender)
    }
}

async fn whole(response: Response<Incoming>) -> Result<Bytes> {
    let content = Limited::new(response.into_body(), 2 * MAX_BODY).collect().await;
    Ok(content.map_err(anyhow::Error::from_boxed).context("the gate did not finish its answer")?.to_bytes())
}

fn verdict(content: Bytes) -> LineOutcome {
    if content == PASS {
        return LineOutcome::Pass;
    }
    match serde_json::from_slice::<Value>(&content) {
        Ok(json) if json.is_array() || json.get("id").is_some() || json.get("jsonrpc").is_some() => {
            LineOutcome::Instead(content)
        }
        json => {
            let why = json.as_ref().ok().and_then(|json| json["error"]["message"].as_str());
            LineOutcome::Refused(
                why.unwrap_or("Tollgate: the proxy did not answer as a gate does.").to_owned(),
            )
        }
    }
}
