//! `/v1/grants`.

use axum::extract::State;
use axum::{Extension, Json};

use super::extract::{Body, Id};
use super::problem::Code;
use super::{APPROVERS, Reply, Shared, Signed};
use crate::admin::auth::caller::Caller;
use crate::approval::grant::{self, Grant};
use crate::control::NotFound;
use crate::control::grants::{ListedGrant, listed};

pub async fn list(State(admin): Shared, Extension(caller): Extension<Caller>) -> Reply<Vec<ListedGrant>> {
    let owner = caller.owner_filter();
    let grants = admin.gate.store.browse(move |tx| grant::list(tx, owner.as_deref())).await?;
    Ok(Json(listed(grants, [&admin.gate.settings().config])))
}

pub async fn revoke(
    State(admin): Shared,
    Extension(caller): Extension<Caller>,
    Id(id): Id,
    Body(Signed { by }): Body<Signed>,
) -> Reply<Grant> {
    let wanted = id.clone();
    let found = admin.gate.store.browse(move |tx| grant::show(tx, &wanted)).await?;
    let Some(grant) = found.filter(|grant| caller.sees(&grant.owner)) else {
        return Err(Code::NotFound.because(NotFound("grant", id).to_string()));
    };
    if !caller.owns(&grant.owner) {
        caller.require(APPROVERS)?;
    }
    Ok(Json(admin.control.revoke_grant(&id, &caller.name(by)?).await?))
}
