//! Turning a refusal into the reply that its caller understands.

use std::sync::Arc;

use http::header::{
    AUTHORIZATION, CONTENT_TYPE, HeaderMap, HeaderValue, PROXY_AUTHENTICATE, RETRY_AFTER, USER_AGENT,
};
use http::{Response, StatusCode};
use serde_json::json;

use super::headers::REASON;
use crate::base::body::{self, Body};
use crate::base::refusal::{Reason, Refusal};
use crate::base::text::visible;
use crate::credential::sigv4;
use crate::provider::{Api, error_frame};
use crate::proxy::state::mcp_directory::Session;
use crate::tool::git::Push;
use crate::tool::mcp::{Messages, is_header_mismatch};

#[derive(Clone, Default)]
pub enum ErrorFormat {
    #[default]
    Json,
    /// The error that this provider's SDKs display.
    Provider(Api),
    /// S3's clients read only XML.
    S3,
    /// git shows the body of an error only if it is plain text.
    Git,
    /// A report that rejects each ref of a push.
    Push(Arc<Push>),
    /// An answer to each of these messages; under the legacy transport, on the session's stream.
    Mcp(Arc<Messages>, Option<Session>),
}

impl ErrorFormat {
    pub fn for_caller(api: Option<Api>, headers: &HeaderMap) -> Self {
        let is_git = headers.get(USER_AGENT).is_some_and(|agent| agent.as_bytes().starts_with(b"git/"));
        let signature = headers.get(AUTHORIZATION).filter(|value| value.as_bytes().starts_with(b"AWS"));
        let signing = signature.and_then(|value| sigv4::in_header(value.to_str().ok()?)?.1);
        match api {
            Some(api) => Self::Provider(api),
            None if is_git => Self::Git,
            None if signing.is_some_and(|signing| signing.is_for_s3()) => Self::S3,
            None => Self::Json,
        }
    }
}

pub fn message(refusal: &Refusal) -> String {
    format!("Tollgate: {refusal}")
}

pub fn as_json(refusal: &Refusal) -> String {
    json!({"error": {"code": refusal.reason.code(), "message": message(refusal)}}).to_string()
}

/// As an error event on a model's WebSocket.
pub fn as_frame(refusal: &Refusal, lane: Option<&str>) -> String {
    error_frame(refusal.reason.status().as_u16(), refusal.reason.code(), &message(refusal), lane)
}

/// git and MCP clients show a refusal only if it comes as a successful reply.
fn content(refusal: &Refusal, format: &ErrorFormat) -> (StatusCode, &'static str, Vec<u8>) {
    const JSON: &str = "application/json";
    let (status, message) = (refusal.reason.status(), message(refusal));
    let is_malformed = refusal.reason == Reason::BadRequest && is_header_mismatch(&message);
    match format {
        ErrorFormat::Provider(api) => (
            status,
            JSON,
            api.error_body(status.as_u16(), refusal.reason.code(), &message).to_string().into(),
        ),
        ErrorFormat::S3 => {
            let error =
                maud::html! { Error { Code { (refusal.reason.code()) } Message { (visible(&message)) } } };
            (status, "application/xml", error.into_string().into())
        }
        ErrorFormat::Push(push) if let Some(report) = push.rejection(&visible(&message)) => {
            (StatusCode::OK, "application/x-git-receive-pack-result", report)
        }
        ErrorFormat::Git | ErrorFormat::Push(_) => {
            (status, "text/plain; charset=utf-8", format!("{}\n", visible(&message)).into())
        }
        ErrorFormat::Mcp(messages, legacy)
            if let Some(answers) = messages.refusal(&message, is_malformed) =>
        {
            match legacy {
                Some(session) => {
                    session.inject(&answers);
                    (StatusCode::ACCEPTED, "text/plain", b"Accepted".to_vec())
                }
                None if messages.has_call_to_answer() && !is_malformed => {
                    (StatusCode::OK, JSON, answers.to_string().into())
                }
                None => (status, JSON, answers.to_string().into()),
            }
        }
        ErrorFormat::Json | ErrorFormat::Mcp(..) => (status, JSON, as_json(refusal).into()),
    }
}

pub fn reply(refusal: &Refusal, format: ErrorFormat) -> Response<Body> {
    let (status, content_type, content) = content(refusal, &format);
    let mut response = Response::new(body::whole(content));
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
    if let ErrorFormat::Provider(api) = format {
        if status.is_client_error() && status != StatusCode::TOO_MANY_REQUESTS {
            headers.insert("x-should-retry", HeaderValue::from_static("false"));
        }
        if api == Api::Bedrock {
            headers.insert("x-amzn-errortype", HeaderValue::from_static(refusal.reason.code()));
        }
    }
    response
}
