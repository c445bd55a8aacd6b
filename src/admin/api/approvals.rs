//! `/v1/approvals`.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::time::Duration;

use axum::extract::{ConnectInfo, State};
use axum::{Extension, Json};
use http::HeaderMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::extract::{Body, Header, Id, KnownHeader, Query};
use super::problem::{Code, Problem};
use super::reply::Tagged;
use super::{APPROVERS, Reply, Shared};
use crate::admin::auth::caller::Caller;
use crate::admin::auth::sign_in;
use crate::admin::listener::Admin;
use crate::approval::present::Presentation;
use crate::approval::{Answer, Approval, Decider, Scope, card, decide, quorum};
use crate::base::crypto::hash;
use crate::config::access::Role;
use crate::control::NotFound;

const LONGEST_WAIT: u64 = 60;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Listing {
    /// How many seconds, up to 60, to wait for a list other than the one that `If-None-Match` names.
    #[serde(default)]
    wait: u64,
}

pub struct IfNoneMatch;

impl KnownHeader for IfNoneMatch {
    const NAME: &str = "If-None-Match";
    const ABOUT: &str = "The ETag of an earlier reply.";
}

pub async fn list(
    State(admin): Shared,
    Extension(caller): Extension<Caller>,
    ConnectInfo(peer): ConnectInfo<SocketAddr>,
    Query(Listing { wait }): Query<Listing>,
    known: Header<IfNoneMatch>,
    headers: HeaderMap,
) -> Result<Tagged<Vec<Shown>>, Problem> {
    // A reverse proxy that compresses the reply marks its tag as weak.
    let known = known.0.as_ref().and_then(|tag| Some(tag.to_str().ok()?.trim_start_matches("W/")));
    let until = tokio::time::Instant::now() + Duration::from_secs(wait.min(LONGEST_WAIT));
    let mut all = admin.control.pending().await?;
    let mut pending = visible(&admin, &caller, &all).await?;
    while known == Some(&tag(&pending)) {
        match tokio::time::timeout_at(until, admin.control.queue_changed(&all)).await {
            Ok(changed) => all = changed?,
            Err(_) => return Ok(Tagged { tag: tag(&pending), content: None }),
        }
        // The caller may have signed out, been revoked or lost a role during the wait.
        let caller = sign_in::identify(&admin, peer.ip(), &headers).await?;
        pending = visible(&admin, &caller, &all).await?;
    }
    Ok(Tagged { tag: tag(&pending), content: Some(with_turns(&admin, &caller, pending).await?) })
}

/// An approval, with what depends on who asks for it and how.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "ShownApproval")]
pub struct Shown {
    #[serde(flatten)]
    approval: Approval,
    #[serde(skip_serializing_if = "Option::is_none")]
    turn: Option<Turn>,
    #[serde(skip_serializing_if = "Option::is_none")]
    presentation: Option<Presentation>,
}

/// For a pending approval whose rules restrict who approves.
#[derive(Serialize, JsonSchema)]
struct Turn {
    /// Whether the caller's yes would count.
    is_yours: bool,
    needs: String,
}

async fn with_turns(admin: &Admin, caller: &Caller, approvals: Vec<Approval>) -> Result<Vec<Shown>, Problem> {
    let restricted = approvals.iter().filter(|approval| card::still_needed(approval).is_some());
    let runs: BTreeSet<_> = restricted.map(|approval| approval.run.clone()).collect();
    let (mut shown, mut owners) = (Vec::new(), BTreeMap::new());
    if !runs.is_empty() {
        let read = admin
            .gate
            .store
            .browse(move |tx| tx.owners_of_runs(&Vec::from_iter(runs.iter().map(String::as_str))));
        owners = read.await?;
    }
    let may_decide = caller.is(Role::Admin) || caller.is(Role::Approver);
    for approval in approvals {
        let mut turn = None;
        if let Some(mut needs) = card::still_needed(&approval) {
            let owner = owners.get(&approval.run).map_or("", String::as_str);
            let counts = quorum::counts_toward(
                &approval.question.concerns,
                &approval.votes,
                caller.person.as_ref(),
                owner,
            );
            if caller.person.is_none() {
                needs += " Your name is not proved: sign in with a token of your own, or with OIDC.";
            }
            turn = Some(Turn { is_yours: may_decide && counts.is_ok(), needs });
        }
        shown.push(Shown { approval, turn, presentation: None });
    }
    Ok(shown)
}

async fn visible(admin: &Admin, caller: &Caller, pending: &[Approval]) -> Result<Vec<Approval>, Problem> {
    let Some(owner) = caller.owner_filter() else { return Ok(pending.to_vec()) };
    let own = admin.gate.store.browse(move |tx| tx.active_runs_of(&owner)).await?;
    Ok(pending.iter().filter(|approval| own.contains(&approval.run)).cloned().collect())
}

fn tag(pending: &[Approval]) -> String {
    let parts: Vec<_> =
        pending.iter().map(|one| format!("{} {} {}", one.id, one.copies, one.votes.len())).collect();
    format!("\"{}\"", hex::encode(hash(parts.iter().map(String::as_bytes))))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ShowQuery {
    /// Whether to indent a JSON body for a person.
    #[serde(default)]
    formatted: bool,
    #[serde(default)]
    view: View,
}

/// What comes with an approval.
#[derive(Default, Deserialize, PartialEq, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum View {
    #[default]
    Request,
    Presentation,
    Status,
}

pub async fn show(
    State(admin): Shared,
    Extension(caller): Extension<Caller>,
    Id(id): Id,
    Query(ShowQuery { formatted, view }): Query<ShowQuery>,
) -> Reply<Shown> {
    let (wanted, missing) =
        (id.clone(), || Code::NotFound.because(NotFound("approval", id.clone()).to_string()));
    let read = if view == View::Status { decide::find } else { decide::show };
    let mut approval = admin.gate.store.browse(move |tx| read(tx, &wanted)).await?.ok_or_else(missing)?;
    if !caller.sees(&admin.control.run(&approval.run).await?.owner) {
        return Err(missing());
    }
    // Laying out a large request takes too long for a thread that serves agents.
    let laying_out = tokio::task::spawn_blocking(move || {
        let presentation = (view == View::Presentation).then(|| Presentation::of(&approval));
        approval.request.take_if(|_| presentation.is_some());
        if let Some(request) = approval.request.as_mut().filter(|_| formatted) {
            request.body = card::formatted(&request.body);
        }
        (approval, presentation)
    });
    let (approval, presentation) = laying_out.await.map_err(anyhow::Error::from)?;
    let shown = with_turns(&admin, &caller, vec![approval]).await?.pop().ok_or_else(missing)?;
    Ok(Json(Shown { presentation, ..shown }))
}

/// The approval stays pending while its rules need more people. Once it is decided, another answer gets 409. A launcher
/// decides only in its own runs, and only if every rule that asks has `owner_may_approve`.
#[derive(Deserialize, JsonSchema)]
#[serde(tag = "answer", rename_all = "lowercase", deny_unknown_fields)]
pub enum DecisionBody {
    /// With no `scope`, it is approved once.
    Approve {
        scope: Option<Scope>,
        by: Option<String>,
        #[schemars(extend("enum" = VIA))]
        via: Option<String>,
    },
    /// The agent gets to read the reason.
    Deny {
        reason: Option<String>,
        by: Option<String>,
        #[schemars(extend("enum" = VIA))]
        via: Option<String>,
    },
}

/// What a caller may say that it decides through.
const VIA: [Option<&str>; 4] = [Some("api"), Some("cli"), Some("terminal"), None];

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
        via if VIA.contains(&via) => via.unwrap_or("api"),
        _ => return Err(Code::BadRequest.because("`via` must be api, cli or terminal")),
    };
    let decider = Decider { by: caller.name(by)?, via: via.into() };
    if caller.require(APPROVERS).is_err() {
        let wanted = id.clone();
        let found = admin.gate.store.read(move |tx| decide::find(tx, &wanted)).await?;
        let unknown = || Code::NotFound.because(NotFound("approval", id.clone()).to_string());
        let approval = found.ok_or_else(unknown)?;
        let owner = Some(admin.control.run(&approval.run).await?.owner).filter(|owner| caller.sees(owner));
        require_right_to_decide(&caller, &approval, &owner.ok_or_else(unknown)?)?;
    }
    if matches!(answer, Answer::Approve { .. }) && !caller.is(Role::Admin) {
        refuse_own_top_up(&admin, &caller, id.clone()).await?;
    }
    let decided = decide::decide(&admin.gate.store, &id, answer, decider, caller.person);
    Ok(Json(decided.await?.map_err(anyhow::Error::from)?))
}

/// A launcher decides only the calls of their own runs, and only where each rule that asks says so.
fn require_right_to_decide(caller: &Caller, approval: &Approval, owner: &str) -> Result<(), Problem> {
    let is_own = caller.is(Role::Launcher) && caller.owns(owner) && approval.question.is_for_owner();
    if is_own { Ok(()) } else { caller.require(APPROVERS) }
}

/// Whether it is pending, and this caller's yes would count.
pub fn awaits(caller: &Caller, approval: &Approval, owner: &str) -> bool {
    let Approval { state, question, votes, .. } = approval;
    let is_own_top_up = question.top_up.is_some() && caller.owns(owner) && !caller.is(Role::Admin);
    *state == crate::approval::State::Pending
        && require_right_to_decide(caller, approval, owner).is_ok()
        && !is_own_top_up
        && (!quorum::is_needed(&question.concerns)
            || quorum::counts_toward(&question.concerns, votes, caller.person.as_ref(), owner).is_ok())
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
