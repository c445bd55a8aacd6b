//! `/v1/spend` and `/v1/budgets`.

use axum::extract::State;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use http::header::CONTENT_TYPE;

use super::problem::{Code, Id, Problem, Query};
use super::{Reply, Shared};
use crate::admin::auth::caller::Caller;
use crate::admin::listener::Admin;
use crate::base::clock::parse_time;
use crate::base::money::Money;
use crate::notify;
use crate::report::spend::budgets::{self, BudgetUse};
use crate::report::spend::csv;
use crate::report::spend::query::{self, MAX_ROWS};
use crate::report::spend::warning::{Spender, Warning};
use crate::run::status::RunStatus;

pub async fn report(
    State(admin): Shared,
    Extension(caller): Extension<Caller>,
    Query(parameters): Query<Vec<(String, String)>>,
) -> Result<Response, Problem> {
    let (query, is_csv) = parse(parameters).map_err(|why| Code::BadRequest.because(why))?;
    let by = query.by.clone();
    let report = query::report(&admin.gate.store, query, caller.owner_filter()).await?;
    Ok(match is_csv {
        true => ([(CONTENT_TYPE, "text/csv; charset=utf-8")], csv::of_report(&report, &by)).into_response(),
        false => Json(report).into_response(),
    })
}

/// Not derived, since `by` may be repeated. Also returns whether CSV is wanted.
fn parse(parameters: Vec<(String, String)>) -> Result<(query::Query, bool), String> {
    let (mut by, mut since, mut until, mut limit, mut is_csv) = (Vec::new(), None, None, MAX_ROWS, false);
    for (name, value) in parameters {
        match (name.as_str(), value.as_str()) {
            ("by", field) => by.push(field.parse()?),
            ("since", time) => since = Some(parse_time(time).map_err(|why| format!("`{name}`: {why}"))?),
            ("until", time) => until = Some(parse_time(time).map_err(|why| format!("`{name}`: {why}"))?),
            ("limit", number) => limit = number.parse().map_err(|_| "`limit` must be a whole number")?,
            ("format", "json" | "csv") => is_csv = value == "csv",
            ("format", _) => return Err("`format` must be json or csv".into()),
            _ => return Err(format!("unknown parameter {name:?}; use by, since, until, limit or format")),
        }
    }
    Ok((query::Query::new(by, since, until, limit)?, is_csv))
}

pub async fn budgets(State(admin): Shared, Extension(caller): Extension<Caller>) -> Reply<Vec<BudgetUse>> {
    let (settings, owner) = (admin.gate.settings(), caller.owner_filter());
    Ok(Json(admin.gate.store.browse(move |tx| budgets::list(tx, &settings.config, owner.as_deref())).await?))
}

pub async fn warnings(
    State(admin): Shared,
    Extension(caller): Extension<Caller>,
    Id(id): Id,
) -> Reply<Vec<Warning>> {
    let run = super::runs::visible(&admin, &caller, &id).await?;
    Ok(Json(admin.gate.store.read(move |tx| tx.budget_warnings_of(&run.id)).await?))
}

/// A launcher is about to ask for its run's warnings a last time, and the replica that settled the last call may not
/// have looked at the budgets yet.
pub async fn warn_at_exit(admin: &Admin, run: RunStatus) {
    if run.parent.is_none() && run.spent_usd > Money::ZERO {
        let spender = Spender { run: run.id, owner: run.owner, profile: run.profile };
        // The store logs its own errors.
        notify::budget::look(&admin.gate, &[spender]).await.ok();
    }
}
