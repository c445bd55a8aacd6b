//! The API's one shape of error.

use axum::Json;
use axum::response::{IntoResponse, Response};
use http::header::{RETRY_AFTER, WWW_AUTHENTICATE};
use http::{HeaderValue, StatusCode};
use schemars::JsonSchema;
use serde::Serialize;

use crate::approval::decide::DecideError;
use crate::base::refusal::{Reason, Refusal};
use crate::control::NotFound;
use crate::pin::TrustError;
use crate::store::StoreError;

#[derive(Clone, Copy, Debug, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(rename = "ProblemCode")]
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

#[derive(Debug, Serialize, JsonSchema)]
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
