//! Tollgate's own calls to URLs that the operator chose, such as a gateway's admin API or a webhook.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use bytes::Bytes;
use http::header::{CONTENT_TYPE, USER_AGENT};
use http::{Method, Request, Response, Version};
use http_body_util::{BodyExt, Limited};

use crate::base::body;
use crate::base::target::Target;
use crate::config::file;
use crate::upstream::Upstream;

/// Room for the largest held request, spelled out as JSON.
const MAX_REPLY: usize = 512 << 20;

/// Internal addresses are open to it, and cloud metadata addresses are not. It follows no redirect.
pub struct Client {
    upstream: Upstream,
    patience: Duration,
}

impl Client {
    /// `patience` bounds a whole call, from resolving the name to the last byte of the reply.
    pub fn new(config: &file::Upstream, patience: Duration) -> Result<Self> {
        Ok(Self { upstream: Upstream::new(config, Vec::new())?, patience })
    }

    /// A body is sent as JSON. Errors name the host but not the path, which may be a secret.
    pub async fn send(
        &self,
        method: Method,
        target: &Target,
        path: &str,
        headers: &[(&str, &str)],
        json: Option<Bytes>,
    ) -> Result<Response<Bytes>> {
        send(&self.upstream, self.patience, method, target, path, headers, json).await
    }
}

/// As [`Client::send`], over connections that the caller already has.
pub async fn send(
    upstream: &Upstream,
    patience: Duration,
    method: Method,
    target: &Target,
    path: &str,
    headers: &[(&str, &str)],
    json: Option<Bytes>,
) -> Result<Response<Bytes>> {
    let agent = concat!("tollgate/", env!("CARGO_PKG_VERSION"));
    let mut request = Request::builder().method(method).uri(path).header(USER_AGENT, agent);
    if json.is_some() {
        request = request.header(CONTENT_TYPE, "application/json");
    }
    let request = headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
    let request = request.body(body::whole(json.unwrap_or_default()))?;
    let call = async {
        let vetted = upstream.router.vet(target, |_| true).await?;
        let line = upstream.line(&vetted, Version::HTTP_11).await?;
        let (head, content) = line.send(request, true).await.map_err(|failure| failure.refusal)?.into_parts();
        let content = Limited::new(content, MAX_REPLY).collect().await;
        let content = content.map_err(|error| anyhow!("cannot read the reply of {target}: {error}"))?;
        Ok(Response::from_parts(head, content.to_bytes()))
    };
    let in_time = tokio::time::timeout(patience, call).await.ok();
    in_time.with_context(|| format!("{target} did not answer within {} seconds", patience.as_secs()))?
}
