//! Turning a refusal into the reply that its caller understands.

use http::header::{CONTENT_TYPE, HeaderMap, HeaderValue, PROXY_AUTHENTICATE, RETRY_AFTER, USER_AGENT};
use http::{Response, StatusCode};
use serde_json::json;

use super::headers::REASON;
use crate::base::body::{self, Body};
use crate::base::refusal::{Reason, Refusal};
use crate::base::text::visible;
use crate::provider::Api;

#[derive(Clone, Copy, Default)]
pub enum Shape {
    #[default]
    Json,
    /// The error that this provider's SDKs display.
    Provider(Api),
    /// git shows the body of an error only if it is plain text.
    Git,
}

impl Shape {
    pub fn for_caller(api: Option<Api>, headers: &HeaderMap) -> Self {
        let is_git = headers.get(USER_AGENT).is_some_and(|agent| agent.as_bytes().starts_with(b"git/"));
        api.map_or(if is_git { Self::Git } else { Self::Json }, Self::Provider)
    }
}

pub fn message(refusal: &Refusal) -> String {
    format!("Tollgate: {refusal}")
}

pub fn content(refusal: &Refusal, shape: Shape) -> (&'static str, String) {
    let (code, message) = (refusal.reason.code(), message(refusal));
    match shape {
        Shape::Json => ("application/json", json!({"error": {"code": code, "message": message}}).to_string()),
        Shape::Provider(api) => {
            ("application/json", api.error_body(refusal.reason.status().as_u16(), code, &message).to_string())
        }
        Shape::Git => ("text/plain; charset=utf-8", format!("{}\n", visible(&message))),
    }
}

pub fn reply(refusal: &Refusal, shape: Shape) -> Response<Body> {
    let (content_type, text) = content(refusal, shape);
    let (mut response, status) = (Response::new(body::whole(text)), refusal.reason.status());
    *response.status_mut() = status;
    let headers = response.headers_mut();
    headers.insert(REASON, HeaderValue::from_static(refusal.reason.code()));
    headers.insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    if refusal.reason == Reason::UnknownRun {
        headers.insert(PROXY_AUTHENTICATE, HeaderValue::from_static("Basic realm=\"tollgate\""));
    }
    if let Some(wait) = refusal.retry_after {
        headers.insert(RETRY_AFTER, (wait.as_secs() + 1).into());
    }
    if let Shape::Provider(api) = shape {
        if status.is_client_error() && status != StatusCode::TOO_MANY_REQUESTS {
            headers.insert("x-should-retry", HeaderValue::from_static("false"));
        }
        if api == Api::Bedrock {
            headers.insert("x-amzn-errortype", HeaderValue::from_static(refusal.reason.code()));
        }
    }
    response
}
