//! Calls to the provider. They follow no redirect, and every URL must be HTTPS or on loopback.

use std::time::Duration;

use anyhow::{Result, bail};
use bytes::Bytes;
use http::header::ACCEPT;
use http::{Request, Response, StatusCode, request};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::config::secret::Endpoint;
use crate::upstream::Upstream;

const TIMEOUT: Duration = Duration::from_secs(15);
const MAX_REPLY: usize = 1 << 20;
const MAX_ERROR_CHARS: usize = 200;

pub async fn get_json<T: DeserializeOwned>(upstream: &Upstream, url: &str) -> Result<T> {
    let reply = send(upstream, url, Request::builder(), Bytes::new()).await?;
    Ok(serde_json::from_slice(reply.body())?)
}

/// Any status but 200 is an error.
pub async fn send(
    upstream: &Upstream,
    url: &str,
    head: request::Builder,
    body: Bytes,
) -> Result<Response<Bytes>> {
    let Endpoint { target, path } = url.parse().map_err(anyhow::Error::msg)?;
    let request = head.uri(path).header(ACCEPT, "application/json").body(body)?;
    let reply = upstream.call(&target, request, TIMEOUT, MAX_REPLY).await?;
    if reply.status() != StatusCode::OK {
        bail!("{target} answered {}{}", reply.status(), oauth_error(reply.body()));
    }
    Ok(reply)
}

fn oauth_error(body: &[u8]) -> String {
    let body: Value = serde_json::from_slice(body).unwrap_or_default();
    let parts = ["error", "error_description"].into_iter().filter_map(|field| body[field].as_str());
    parts.flat_map(|part| ": ".chars().chain(part.chars())).take(MAX_ERROR_CHARS).collect()
}
