//! Requests to send, and requests and replies as they were received.

use std::fmt;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use http::{HeaderMap, HeaderName, Request, Response, Version};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use serde_json::Value;

use super::{Body, full, patiently};

/// A request to an absolute URL.
pub struct Call(pub Request<Body>);

pub fn call(method: &str, url: &str) -> Call {
    Call(Request::builder().method(method).uri(url).body(full("")).unwrap())
}

pub fn get(url: &str) -> Call {
    call("GET", url)
}

pub fn post(url: &str, body: impl Into<Bytes>) -> Call {
    call("POST", url).body(full(body))
}

pub fn post_json(url: &str, json: impl ToString) -> Call {
    post(url, json.to_string()).header("content-type", "application/json")
}

/// The value of a Basic `Authorization` or `Proxy-Authorization` header.
pub fn basic(user_and_password: &str) -> String {
    format!("Basic {}", BASE64_STANDARD.encode(user_and_password))
}

impl Call {
    pub fn header(mut self, name: &'static str, value: &str) -> Self {
        self.0.headers_mut().append(HeaderName::from_static(name), value.parse().unwrap());
        self
    }

    pub fn bearer(self, key: &str) -> Self {
        self.header("authorization", &format!("Bearer {key}"))
    }

    pub fn body(self, body: Body) -> Self {
        Self(self.0.map(|_| body))
    }
}

/// What requests and replies have in common.
#[derive(Clone, Default)]
pub struct Content {
    pub headers: HeaderMap,
    pub body: Bytes,
    pub trailers: HeaderMap,
}

impl Content {
    pub async fn collect(headers: HeaderMap, body: Incoming) -> hyper::Result<Self> {
        let collected = body.collect().await?;
        let trailers = collected.trailers().cloned().unwrap_or_default();
        Ok(Self { headers, body: collected.to_bytes(), trailers })
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(|value| value.to_str().unwrap())
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_else(|error| panic!("{error} in {self:?}"))
    }
}

impl fmt::Debug for Content {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} {:.2000}", self.headers, self.text())
    }
}

/// A request as a server received it.
#[derive(Clone, Debug)]
pub struct Seen {
    pub method: String,
    /// The path and query, exactly as sent.
    pub target: String,
    pub version: Version,
    pub content: Content,
}

/// A reply as a client received it.
#[derive(Clone, Debug)]
pub struct Reply {
    pub status: u16,
    pub content: Content,
}

impl std::ops::Deref for Seen {
    type Target = Content;

    fn deref(&self) -> &Content {
        &self.content
    }
}

impl std::ops::Deref for Reply {
    type Target = Content;

    fn deref(&self) -> &Content {
        &self.content
    }
}

impl Reply {
    pub async fn collect(response: Response<Incoming>) -> Self {
        let (head, body) = response.into_parts();
        let content = patiently("the end of the reply", Content::collect(head.headers, body)).await;
        Self { status: head.status.as_u16(), content: content.unwrap() }
    }

    /// Why Tollgate refused, if it did.
    pub fn reason(&self) -> Option<&str> {
        self.header("tollgate-reason")
    }

    /// The explanation in a refusal. Tollgate's own shape and the providers' agree on where it is.
    #[track_caller]
    pub fn message(&self) -> String {
        self.json()["error"]["message"].as_str().unwrap_or_else(|| panic!("no message in {self:?}")).into()
    }

    #[track_caller]
    pub fn assert_ok(&self) -> &Self {
        assert_eq!((self.status, self.reason()), (200, None), "{self:?}");
        self
    }

    #[track_caller]
    pub fn assert_refused(&self, status: u16, reason: &str) -> &Self {
        assert_eq!((self.status, self.reason()), (status, Some(reason)), "{self:?}");
        self
    }
}
