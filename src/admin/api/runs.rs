//! `/v1/runs`.

use axum::extract::State;
use axum::{Extension, Json};
use http::StatusCode;
use serde::Deserialize;

use super::problem::{Body, Code, Id, Problem, Query};
use super::{Reply, Shared, Signed};
use crate::admin::access::Caller;
use crate::admin::history::{self, Point};
use crate::admin::issue::{Issued, Issuer, Order};
use crate::approval::{Decider, desk};
use crate::base::money::Money;
use crate::run::status::RunStatus;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Listing {
    limit: Option<u32>,
}

pub async fn list(State(admin): Shared, Query(Listing { limit }): Query<Listing>) -> Reply<Vec<RunStatus>> {
    Ok(Json(admin.control.runs(limit.unwrap_or(1000)).await?))
}

pub async fn show(State(admin): Shared, Id(id): Id) -> Reply<RunStatus> {
    Ok(Json(admin.control.run(&id).await?))
}

pub async fn spend(State(admin): Shared, Id(id): Id) -> Reply<Vec<Point>> {
    let run = admin.control.run(&id).await?;
    Ok(Json(history::of_run(&admin.gate.store, &run).await?))
}

pub async fn create(
    State(admin): Shared,
    Extension(caller): Extension<Caller>,
    Body(order): Body<Order>,
) -> Result<(StatusCode, Json<Issued>), Problem> {
    if admin.attached {
        return Err(Code::Conflict.because("`tollgate run` serves only its own run; use `tollgate serve`"));
    }
    let (gate, settings) = (&admin.gate, admin.gate.settings());
    let issuer =
        Issuer { store: &gate.store, config: &settings.config, keyring: &gate.keyring, proxy: &gate.address };
    let order = Order { by: Some(caller.name(order.by)?), ..order };
    Ok((StatusCode::CREATED, Json(issuer.issue(order).await?)))
}

pub async fn stop(
    State(admin): Shared,
    Extension(caller): Extension<Caller>,
    Id(id): Id,
    Body(Signed { by }): Body<Signed>,
) -> Reply<RunStatus> {
    Ok(Json(admin.control.stop(&id, &caller.name(by)?).await?))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TopUp {
    amount_usd: Money,
    by: Option<String>,
}

pub async fn top_up(
    State(admin): Shared,
    Extension(caller): Extension<Caller>,
    Id(id): Id,
    Body(TopUp { amount_usd, by }): Body<TopUp>,
) -> Reply<RunStatus> {
    if amount_usd == Money::ZERO {
        return Err(Code::BadRequest.because("`amount_usd` must be more than zero"));
    }
    let (run, by) = (admin.control.run(&id).await?.id, caller.name(by)?);
    let decider = Decider { by, via: if matches!(caller, Caller::Token) { "api" } else { "console" }.into() };
    let raised = admin.gate.store.write(move |tx| {
        crate::run::is_active(tx, &run)?.then(|| desk::top_up(tx, &run, amount_usd, &decider)).transpose()
    });
    raised
        .await?
        .ok_or_else(|| Code::Conflict.because(format!("{id} has ended, so it cannot be topped up")))?;
    Ok(Json(admin.control.run(&id).await?))
}
