//! The account of a run, and erasing the arguments in it.

use axum::extract::State;
use axum::{Extension, Json};
use schemars::JsonSchema;
use serde::Serialize;

use super::extract::{Body, Id, Query};
use super::problem::Code;
use super::runs::{controlled, visible};
use super::{Reply, Shared};
use crate::account::{Page, Summary, Wanted};
use crate::admin::auth::caller::Caller;
use crate::audit::files::ChangedFiles;
use crate::control::account::{Erased, Erasure};

pub async fn page(
    State(admin): Shared,
    Extension(caller): Extension<Caller>,
    Id(id): Id,
    Query(wanted): Query<Wanted>,
) -> Reply<Page> {
    visible(&admin, &caller, &id).await?;
    Ok(Json(admin.control.account(&id, &wanted).await?))
}

pub async fn summary(
    State(admin): Shared,
    Extension(caller): Extension<Caller>,
    Id(id): Id,
) -> Reply<Summary> {
    visible(&admin, &caller, &id).await?;
    Ok(Json(admin.control.account_summary(&id).await?))
}

#[derive(Serialize, JsonSchema)]
pub struct Recorded {}

pub async fn record_files(
    State(admin): Shared,
    Extension(caller): Extension<Caller>,
    Id(id): Id,
    Body(changes): Body<ChangedFiles>,
) -> Reply<Recorded> {
    controlled(&admin, &caller, &id).await?;
    // Otherwise its owner could replace the list afterwards.
    if admin.control.account_summary(&id).await?.changes.is_some() {
        return Err(Code::Conflict.because(format!("the files that {id} changed are already recorded")));
    }
    admin.control.record_files(&id, changes).await?;
    Ok(Json(Recorded {}))
}

pub async fn erase(
    State(admin): Shared,
    Extension(caller): Extension<Caller>,
    Body(erasure): Body<Erasure>,
) -> Reply<Erased> {
    if erasure.run.is_none() && erasure.older_than.is_none() {
        return Err(Code::BadRequest.because("give `run`, `older_than` or both"));
    }
    let by = Some(caller.name(erasure.by)?);
    Ok(Json(admin.control.erase_arguments(Erasure { by, ..erasure }).await?))
}
