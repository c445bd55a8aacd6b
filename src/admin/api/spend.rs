//! `/v1/spend` and `/v1/budgets`.

use axum::extract::State;
use axum::{Extension, Json};
use schemars::JsonSchema;
use serde::Deserialize;

use super::extract::{Id, Query};
use super::problem::{Code, Problem};
use super::reply::JsonOrCsv;
use super::{Reply, Shared};
use crate::admin::auth::caller::Caller;
use crate::admin::listener::Admin;
use crate::base::clock::{Timestamp, typed_time};
use crate::base::money::Money;
use crate::notify;
use crate::report::spend::budgets::{self, BudgetUse};
use crate::report::spend::csv;
use crate::report::spend::query::{self, MAX_ROWS, Report};
use crate::report::spend::warning::{Spender, Warning};
use crate::run::status::RunStatus;

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ReportQuery {
    /// Repeated for each field: owner, model, provider, project, profile, label, label:KEY, run, root, day or month.
    by: Vec<String>,
    /// From this time on: RFC 3339, a day in UTC, or 2h for two hours ago.
    #[serde(deserialize_with = "typed_time")]
    #[schemars(with = "Option<String>")]
    since: Option<Timestamp>,
    /// Only before this time.
    #[serde(deserialize_with = "typed_time")]
    #[schemars(with = "Option<String>")]
    until: Option<Timestamp>,
    /// How many rows at most. The largest are given.
    #[schemars(range(max = MAX_ROWS))]
    limit: Option<u32>,
    format: Format,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Format {
    #[default]
    Json,
    Csv,
}

pub async fn report(
    State(admin): Shared,
    Extension(caller): Extension<Caller>,
    Query(ReportQuery { by, since, until, limit, format }): Query<ReportQuery>,
) -> Result<JsonOrCsv<Report>, Problem> {
    let fields: Result<_, String> = by.iter().map(|field| field.parse()).collect();
    let query = fields.and_then(|by| query::Query::new(by, since, until, limit.unwrap_or(MAX_ROWS)));
    let query = query.map_err(|why| Code::BadRequest.because(why))?;
    let by = query.by.clone();
    let report = query::report(&admin.gate.store, query, caller.owner_filter()).await?;
    Ok(match format {
        Format::Json => JsonOrCsv::Json(report),
        Format::Csv => JsonOrCsv::Csv(csv::of_report(&report, &by)),
    })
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
