//! `/v1/approvals`.

use std::net::SocketAddr;
use std::time::Duration;

use axum::extract::{ConnectInfo, State};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use http::header::{ETAG, IF_NONE_MATCH};
use http::{HeaderMap, StatusCode};
use serde::Deserialize;

use super::problem::{Body, Code, Id, Problem, Query};
use super::{Reply, Shared};
use crate::admin::auth::caller::Caller;
use crate::admin::auth::sign_in;
use crate::admin::listener::Admin;
use crate::approval::{Answer, Approval, Decider, Scope, card, decide};
use crate::base::crypto::hash;
use crate::config::access::Role;
use crate::control::NotFound;
use crate::run::status;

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
    Extension(caller): Extension<Caller>,
    ConnectInfo(peer): ConnectInfo<SocketAddr>,
    Query(Listing { wait }): Query<Listing>,
    headers: HeaderMap,
) -> Result<Response, Problem> {
    // A reverse proxy that compresses the reply marks its tag as weak.
    let known = headers.get(IF_NONE_MATCH).and_then(|tag| Some(tag.to_str().ok()?.trim_start_matches("W/")));
    let until = tokio::time::Instant::now() + Duration::from_secs(wait.min(LONGEST_WAIT));
    let mut all = admin.control.pending().await?;
    let mut pending = visible(&admin, &caller, &all).await?;
    while known == Some(&tag(&pending)) {
        match tokio::time::timeout_at(until, admin.control.queue_changed(&all)).await {
            Ok(changed) => all = changed?,
            Err(_) => return Ok((StatusCode::NOT_MODIFIED, [(ETAG, tag(&pending))]).into_response()),
        }
        // The caller may have signed out, been revoked or lost a role during the wait.
        let caller = sign_in::identify(&admin, peer.ip(), &headers).await?;
        pending = visible(&admin, &caller, &all).await?;
    }
    Ok(([(ETAG, tag(&pending))], Json(pending)).into_response())
}

async fn visible(admin: &Admin, caller: &Caller, pending: &[Approval]) -> Result<Vec<Approval>, Problem> {
    let Some(owner) = caller.owner_filter() else { return Ok(pending.to_vec()) };
    let own = admin.gate.store.read(move |tx| status::active_of(tx, &owner)).await?;
    Ok(pending.iter().filter(|approval| own.contains(&approval.run)).cloned().collect())
}

fn tag(pending: &[Approval]) -> String {
    let parts: Vec<_> =
        pending.iter().map(|one| format!("{} {} {}", one.id, one.copies, one.votes.len())).collect();
    format!("\"{}\"", hex::encode(hash(parts.iter().map(String::as_bytes))))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ShowQuery {
    /// Whether to indent a JSON body for a person.
    #[serde(default)]
    formatted: bool,
}

pub async fn show(
    State(admin): Shared,
    Extension(caller): Extension<Caller>,
    Id(id): Id,
    Query(showing): Query<ShowQuery>,
) -> Reply<Approval> {
    let mut approval = admin.control.approval(&id).await?;
    if !caller.sees(&admin.control.run(&approval.run).await?.owner) {
        return Err(Code::NotFound.because(NotFound("approval", id).to_string()));
    }
    if let Some(request) = approval.request.as_mut().filter(|_| showing.formatted) {
        request.body = card::formatted(&request.body);
    }
    Ok(Json(approval))
}

#[derive(Deserialize)]
#[serde(tag = "answer", rename_all = "lowercase", deny_unknown_fields)]
pub enum DecisionBody {
    Approve { scope: Option<Scope>, by: Option<String>, via: Option<String> },
    Deny { reason: Option<String>, by: Option<String>, via: Option<String> },
}

pub async fn decide(
    State(admin): Shared,
    Extension(caller): Extension<Caller>,
    Id(id): Id,
    Body(ruling): Body<DecisionBody>,
) -> Reply<Approval> {
    let (answer, by, via) = match ruling {
        DecisionBody::Approve { scope, by, via } => {
            (Answer::Approve { scope: scope.unwrap_or_default() }, by, via)
        }
        DecisionBody::Deny { reason, by, via } => (Answer::Deny { reason }, by, via),
    };
    let via = match via.as_deref() {
        _ if caller.is_browser => "console",
        None => "api",
        Some(via @ ("api" | "cli" | "terminal")) => via,
        _ => return Err(Code::BadRequest.because("`via` must be api, cli or terminal")),
    };
    let decider = Decider { by: caller.name(by)?, via: via.into() };
    if matches!(answer, Answer::Approve { .. }) && !caller.is(Role::Admin) {
        refuse_own_top_up(&admin, &caller, id.clone()).await?;
    }
    let decided =
        admin.gate.store.write(move |tx| decide::decide(tx, &id, answer, decider, caller.person.as_ref()));
    Ok(Json(decided.await?.map_err(anyhow::Error::from)?))
}

/// Without this check, a launcher who is also an approver could exceed its maximum budget by topping up its own run.
async fn refuse_own_top_up(admin: &Admin, caller: &Caller, id: String) -> Result<(), Problem> {
    let approval = admin.gate.store.read(move |tx| decide::find(tx, &id)).await?;
    if let Some(top_up) = approval.and_then(|approval| approval.question.top_up)
        && caller.owns(&admin.control.run(&top_up.run).await?.owner)
    {
        return Err(Code::Forbidden.because("somebody else must approve a top-up of your own run"));
    }
    Ok(())
}
