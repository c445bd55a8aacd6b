//! The API's one shape of error, and extractors that fail in it.

use axum::Json;
use axum::extract::{FromRequest, FromRequestParts, Request};
use axum::response::{IntoResponse, Response};
use http::header::{RETRY_AFTER, WWW_AUTHENTICATE};
use http::request::Parts;
use http::{HeaderValue, StatusCode};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::approval::decide::DecideError;
use crate::base::refusal::{Reason, Refusal};
use crate::control::NotFound;
use crate::pin::TrustError;
use crate::store::StoreError;

#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Code {
    BadRequest,
    Unauthorized,
    Forbidden,
    NotFound,
    MethodNotAllowed,
    Conflict,
    TooLarge,
    RateLimited,
    Unavailable,
}

#[derive(Debug, Serialize)]
pub struct Problem {
    code: Code,
    message: String,
}

impl Code {
    pub fn because(self, message: impl Into<String>) -> Problem {
        Problem { code: self, message: message.into() }
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let (status, advice) = match self.code {
            Code::BadRequest => (StatusCode::BAD_REQUEST, None),
            Code::Unauthorized => (StatusCode::UNAUTHORIZED, Some((WWW_AUTHENTICATE, "Bearer"))),
            Code::Forbidden => (StatusCode::FORBIDDEN, None),
            Code::NotFound => (StatusCode::NOT_FOUND, None),
            Code::MethodNotAllowed => (StatusCode::METHOD_NOT_ALLOWED, None),
            Code::Conflict => (StatusCode::CONFLICT, None),
            Code::TooLarge => (StatusCode::PAYLOAD_TOO_LARGE, None),
            Code::RateLimited => (StatusCode::TOO_MANY_REQUESTS, Some((RETRY_AFTER, "60"))),
            Code::Unavailable => (StatusCode::SERVICE_UNAVAILABLE, None),
        };
        let mut response = (status, Json(self)).into_response();
        response.headers_mut().extend(advice.map(|(name, value)| (name, HeaderValue::from_static(value))));
        response
    }
}

impl From<anyhow::Error> for Problem {
    fn from(error: anyhow::Error) -> Self {
        let code = match (error.downcast_ref(), error.downcast_ref::<Refusal>().map(|refusal| refusal.reason))
        {
            (Some(DecideError::Unknown(_)), _) => Code::NotFound,
            (Some(DecideError::Forbidden(_)), _) => Code::Forbidden,
            (Some(DecideError::Invalid(_)), _) | (_, Some(Reason::BadRequest)) => Code::BadRequest,
            (Some(DecideError::Closed(_)), _) | (_, Some(Reason::RunEnded | Reason::LimitReached)) => {
                Code::Conflict
            }
            _ if error.is::<NotFound>() => Code::NotFound,
            _ => match error.downcast_ref() {
                Some(TrustError::Unknown(_)) => Code::NotFound,
                Some(TrustError::ChangedAgain(_)) => Code::Conflict,
                None => Code::Unavailable,
            },
        };
        code.because(format!("{error:#}"))
    }
}

impl From<StoreError> for Problem {
    fn from(error: StoreError) -> Self {
        Code::Unavailable.because(error.to_string())
    }
}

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

pub struct Query<T>(pub T);

impl<S: Sync, T: DeserializeOwned> FromRequestParts<S> for Query<T> {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Problem> {
        let query = axum::extract::Query::try_from_uri(&parts.uri);
        query.map(|query| Self(query.0)).map_err(|error| Code::BadRequest.because(error.body_text()))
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
