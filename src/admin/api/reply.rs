//! What a handler can return. Each kind of reply describes what it writes.

use axum::Json;
use axum::response::{IntoResponse, NoContent, Response};
use http::StatusCode;
use http::header::{CONTENT_TYPE, ETAG, SET_COOKIE};
use schemars::JsonSchema;
use serde::Serialize;

use super::openapi::{Describe, Description};
use super::problem::Problem;

pub type Reply<T> = Result<Json<T>, Problem>;

/// Every operation has [`Problem`] as its default reply.
impl<T: Describe> Describe for Result<T, Problem> {
    fn describe(description: &mut Description<'_>) {
        T::describe(description);
    }
}

impl<T: JsonSchema> Describe for Json<T> {
    fn describe(description: &mut Description<'_>) {
        description.json_reply::<T>(StatusCode::OK);
    }
}

impl Describe for NoContent {
    fn describe(description: &mut Description<'_>) {
        description.empty_reply(StatusCode::NO_CONTENT);
    }
}

pub struct Created<T>(pub T);

impl<T: Serialize> IntoResponse for Created<T> {
    fn into_response(self) -> Response {
        (StatusCode::CREATED, Json(self.0)).into_response()
    }
}

impl<T: JsonSchema> Describe for Created<T> {
    fn describe(description: &mut Description<'_>) {
        description.json_reply::<T>(StatusCode::CREATED);
    }
}

/// The reply to a conditional request.
pub struct Tagged<T> {
    pub tag: String,
    /// None if the caller has it already.
    pub content: Option<T>,
}

impl<T: Serialize> IntoResponse for Tagged<T> {
    fn into_response(self) -> Response {
        ([(ETAG, self.tag)], self.content.map(Json).ok_or(StatusCode::NOT_MODIFIED)).into_response()
    }
}

impl<T: JsonSchema> Describe for Tagged<T> {
    fn describe(description: &mut Description<'_>) {
        description.json_reply::<T>(StatusCode::OK);
        description.empty_reply(StatusCode::NOT_MODIFIED);
        description.reply_header("ETag");
    }
}

pub enum JsonOrCsv<T> {
    Json(T),
    Csv(String),
}

impl<T: Serialize> IntoResponse for JsonOrCsv<T> {
    fn into_response(self) -> Response {
        match self {
            Self::Json(content) => Json(content).into_response(),
            Self::Csv(text) => ([(CONTENT_TYPE, "text/csv; charset=utf-8")], text).into_response(),
        }
    }
}

impl<T: JsonSchema> Describe for JsonOrCsv<T> {
    fn describe(description: &mut Description<'_>) {
        description.json_reply::<T>(StatusCode::OK);
        description.reply_as::<String>(StatusCode::OK, "text/csv");
    }
}

pub struct WithCookie<R> {
    pub cookie: String,
    pub reply: R,
}

impl<R: IntoResponse> IntoResponse for WithCookie<R> {
    fn into_response(self) -> Response {
        ([(SET_COOKIE, self.cookie)], self.reply).into_response()
    }
}

impl<R: Describe> Describe for WithCookie<R> {
    fn describe(description: &mut Description<'_>) {
        R::describe(description);
        description.reply_header("Set-Cookie");
    }
}
