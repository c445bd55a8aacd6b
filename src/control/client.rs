//! Tollgate's own calls to URLs that the operator chose, such as a gateway's admin API or a webhook.

use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{Method, Request, Response};

use crate::base::target::Target;
use crate::config::file;
use crate::upstream::Upstream;

/// Room for the largest held request, spelled out as JSON.
const MAX_REPLY: usize = 512 << 20;

/// Internal addresses are open to it, and cloud metadata addresses are not. It follows no redirect.
pub struct Client {
    upstream: Upstream,
    timeout: Duration,
}

impl Client {
    /// `timeout` bounds a whole call, from resolving the name to the last byte of the reply.
    pub fn new(config: &file::Upstream, timeout: Duration) -> Result<Self> {
        Ok(Self { upstream: Upstream::new(config, Vec::new())?, timeout })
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
        send(&self.upstream, self.timeout, method, target, path, headers, json).await
    }
}

/// As [`Client::send`], over connections that the caller already has.
pub async fn send(
    upstream: &Upstream,
    timeout: Duration,
    method: Method,
    target: &Target,
    path: &str,
    headers: &[(&str, &str)],
    json: Option<Bytes>,
) -> Result<Response<Bytes>> {
    let mut request = Request::builder().method(method).uri(path);
    if json.is_some() {
        request = request.header(CONTENT_TYPE, "application/json");
    }
    let request = headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
    upstream.call(target, request.body(json.unwrap_or_default())?, timeout, MAX_REPLY).await
}
