//! What a handler can take from a request. Each extractor fails as a [`Problem`], and describes what it reads.

use std::marker::PhantomData;

use axum::Extension;
use axum::extract::{ConnectInfo, FromRequest, FromRequestParts, Request, State};
use http::request::Parts;
use http::{HeaderMap, HeaderValue};
use schemars::JsonSchema;
use serde::de::DeserializeOwned;

use super::openapi::{Describe, Description};
use super::problem::{Code, Problem};
use crate::admin::auth::caller::Caller;

/// A JSON body. An empty one counts as `{}`.
pub struct Body<T>(pub T);

impl<S: Send + Sync, T: DeserializeOwned> FromRequest<S> for Body<T> {
    type Rejection = Problem;

    async fn from_request(request: Request, state: &S) -> Result<Self, Problem> {
        let bytes = bytes::Bytes::from_request(request, state).await;
        let bytes = bytes.map_err(|error| Code::BadRequest.because(error.body_text()))?;
        let parsed = serde_json::from_slice(if bytes.is_empty() { b"{}" } else { &bytes });
        parsed.map(Self).map_err(|error| Code::BadRequest.because(format!("cannot use the body: {error}")))
    }
}

impl<T: DeserializeOwned + JsonSchema> Describe for Body<T> {
    fn describe(description: &mut Description<'_>) {
        description.body::<T>(serde_json::from_slice::<T>(b"{}").is_err());
    }
}

/// A field that is a list takes a parameter that is repeated.
pub struct Query<T>(pub T);

impl<S: Sync, T: DeserializeOwned> FromRequestParts<S> for Query<T> {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Problem> {
        let query = parts.uri.query().unwrap_or_default().as_bytes();
        let parsed = serde_path_to_error::deserialize(serde_html_form::Deserializer::from_bytes(query));
        parsed.map(Self).map_err(|error| Code::BadRequest.because(format!("cannot use the query: {error}")))
    }
}

impl<T: JsonSchema> Describe for Query<T> {
    fn describe(description: &mut Description<'_>) {
        description.query::<T>();
    }
}

/// The `{id}` in the path.
pub struct Id(pub String);

impl<S: Send + Sync> FromRequestParts<S> for Id {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, Problem> {
        let path = axum::extract::Path::from_request_parts(parts, state).await;
        path.map(|path| Self(path.0)).map_err(|error| Code::BadRequest.because(error.body_text()))
    }
}

impl Describe for Id {
    fn describe(description: &mut Description<'_>) {
        description.path_parameter("id");
    }
}

pub trait KnownHeader {
    const NAME: &str;
    const ABOUT: &str;
}

/// A header that may be left out.
pub struct Header<H>(pub Option<HeaderValue>, PhantomData<H>);

impl<S: Sync, H: KnownHeader> FromRequestParts<S> for Header<H> {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Problem> {
        Ok(Self(parts.headers.get(H::NAME).cloned(), PhantomData))
    }
}

impl<H: KnownHeader> Describe for Header<H> {
    fn describe(description: &mut Description<'_>) {
        description.request_header(H::NAME, H::ABOUT);
    }
}

/// A caller who sent a token, and not a browser's session.
pub struct WithToken(pub Caller);

impl<S: Sync> FromRequestParts<S> for WithToken {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Problem> {
        let caller = parts.extensions.get::<Caller>().filter(|caller| !caller.is_browser).cloned();
        caller
            .map(Self)
            .ok_or_else(|| Code::Forbidden.because("a session cannot extend itself; this needs a token"))
    }
}

impl Describe for WithToken {
    fn describe(description: &mut Description<'_>) {
        description.secured_by(&["token"]);
    }
}

/// Only for credentials, which the security schemes describe. Any other header is taken as a [`Header`].
impl Describe for HeaderMap {
    fn describe(_: &mut Description<'_>) {}
}

impl Describe for Extension<Caller> {
    fn describe(_: &mut Description<'_>) {}
}

impl<T> Describe for State<T> {
    fn describe(_: &mut Description<'_>) {}
}

impl<T> Describe for ConnectInfo<T> {
    fn describe(_: &mut Description<'_>) {}
}
