//! `/v1/approvals`.

use std::time::Duration;

use axum::extract::State;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use http::header::{ETAG, IF_NONE_MATCH};
use http::{HeaderMap, StatusCode};
use serde::Deserialize;

use super::problem::{Body, Code, Id, Problem, Query};
use super::{Reply, Shared};
use crate::admin::access::Caller;
use crate::approval::{Answer, Approval, Decider, Scope, card};
use crate::base::crypto::hash;

const LONGEST_WAIT: u64 = 60;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Listing {
    /// How many seconds to wait for a list other than the one that `If-None-Match` names.
    #[serde(default)]
    wait: u64,
}

pub async fn list(
    State(admin): Shared,
    Query(Listing { wait }): Query<Listing>,
    headers: HeaderMap,
) -> Result<Response, Problem> {
    // A reverse proxy that compresses the reply marks its tag as weak.
    let known = headers.get(IF_NONE_MATCH).and_then(|tag| Some(tag.to_str().ok()?.trim_start_matches("W/")));
    let mut pending = admin.control.pending().await?;
    if known == Some(&tag(&pending)) {
        let patience = Duration::from_secs(wait.min(LONGEST_WAIT));
        match tokio::time::timeout(patience, admin.control.queue_changed(&pending)).await {
            Ok(changed) => pending = changed?,
            Err(_) => return Ok((StatusCode::NOT_MODIFIED, [(ETAG, tag(&pending))]).into_response()),
        }
    }
    Ok(([(ETAG, tag(&pending))], Json(pending)).into_response())
}

fn tag(pending: &[Approval]) -> String {
    let parts: Vec<_> = pending.iter().map(|one| format!("{} {}", one.id, one.copies)).collect();
    format!("\"{}\"", hex::encode(hash(parts.iter().map(String::as_bytes))))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Showing {
    /// Whether to indent a JSON body for a person.
    #[serde(default)]
    formatted: bool,
}

pub async fn show(State(admin): Shared, Id(id): Id, Query(showing): Query<Showing>) -> Reply<Approval> {
    let mut approval = admin.control.approval(&id).await?;
    if let Some(request) = approval.request.as_mut().filter(|_| showing.formatted) {
        request.body = card::formatted(&request.body);
    }
    Ok(Json(approval))
}

#[derive(Deserialize)]
#[serde(tag = "answer", rename_all = "lowercase", deny_unknown_fields)]
pub enum Ruling {
    Approve { scope: Option<Scope>, by: Option<String>, via: Option<String> },
    Deny { reason: Option<String>, by: Option<String>, via: Option<String> },
}

pub async fn decide(
    State(admin): Shared,
    Extension(caller): Extension<Caller>,
    Id(id): Id,
    Body(ruling): Body<Ruling>,
) -> Reply<Approval> {
    let (answer, by, via) = match ruling {
        Ruling::Approve { scope, by, via } => (Answer::Approve { scope: scope.unwrap_or_default() }, by, via),
        Ruling::Deny { reason, by, via } => (Answer::Deny { reason }, by, via),
    };
    let via = match (&caller, via.as_deref()) {
        (Caller::Browser { .. }, _) => "console",
        (Caller::Token, None) => "api",
        (Caller::Token, Some(via @ ("api" | "cli" | "terminal"))) => via,
        _ => return Err(Code::BadRequest.because("`via` must be api, cli or terminal")),
    };
    let decider = Decider { by: caller.name(by)?, via: via.into() };
    Ok(Json(admin.control.decide(&id, answer, decider).await?))
}
