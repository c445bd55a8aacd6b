//! `/v1/runs`.

use axum::extract::State;
use axum::{Extension, Json};
use http::HeaderValue;
use schemars::JsonSchema;
use serde::Deserialize;

use super::extract::{Body, Header, Id, KnownHeader, Query};
use super::history::{self, Point};
use super::problem::{Code, Problem};
use super::reply::Created;
use super::{Reply, Shared};
use crate::admin::auth::caller::Caller;
use crate::admin::listener::Admin;
use crate::approval::{Approval, Decider, decide};
use crate::base::labels::MAX_LABELS;
use crate::base::money::Money;
use crate::config::Config;
use crate::config::access::Role;
use crate::config::values::Span;
use crate::control::NotFound;
use crate::control::create_run::{Issued, RunCreator, RunRequest};
use crate::run::EndReason;
use crate::run::status::{RunFilter, RunStatus};
use crate::spend::remaining::{self, RunDetails};
use crate::spend::top_up_key::{self, TopUpKey};
use crate::store::{self, Lock, Tx};

pub async fn list(
    State(admin): Shared,
    Extension(caller): Extension<Caller>,
    Query(mut filter): Query<RunFilter>,
) -> Reply<Vec<RunStatus>> {
    if filter.limit > RunFilter::MAX_LIMIT {
        let most = RunFilter::MAX_LIMIT;
        return Err(
            Code::BadRequest.because(format!("`limit` may be at most {most}. Use `offset` for more."))
        );
    }
    if filter.labels.len() > MAX_LABELS {
        return Err(Code::BadRequest.because(format!("`label`: a run has at most {MAX_LABELS}")));
    }
    if let Some(own) = caller.owner_filter()
        && *filter.owner.get_or_insert_with(|| own.clone()) != own
    {
        return Ok(Json(Vec::new()));
    }
    Ok(Json(admin.control.runs(filter).await?))
}

/// Answers "not found" when a launcher asks for somebody else's run.
pub(super) async fn visible(admin: &Admin, caller: &Caller, id: &str) -> Result<RunStatus, Problem> {
    let run = Some(admin.control.run(id).await?).filter(|run| caller.sees(&run.owner));
    run.ok_or_else(|| no_such_run(id))
}

/// A run that the caller may stop or add a child to.
pub(super) async fn controlled(admin: &Admin, caller: &Caller, id: &str) -> Result<RunStatus, Problem> {
    let run = Some(visible(admin, caller, id).await?)
        .filter(|run| caller.is(Role::Admin) || caller.owns(&run.owner));
    run.ok_or_else(|| Code::Forbidden.because(format!("{id} is somebody else's run")))
}

pub async fn show(
    State(admin): Shared,
    Extension(caller): Extension<Caller>,
    Id(id): Id,
) -> Reply<RunDetails> {
    Ok(Json(details(&admin, &caller, &id).await?))
}

async fn details(admin: &Admin, caller: &Caller, id: &str) -> Result<RunDetails, Problem> {
    let (settings, wanted) = (admin.gate.settings(), id.to_owned());
    let run =
        admin.gate.store.browse(move |tx| remaining::details(tx, &wanted, &settings.config.budgets)).await?;
    run.filter(|run| caller.sees(&run.status.owner)).ok_or_else(|| no_such_run(id))
}

fn no_such_run(id: &str) -> Problem {
    Code::NotFound.because(NotFound("run", id.to_owned()).to_string())
}

pub async fn spend(
    State(admin): Shared,
    Extension(caller): Extension<Caller>,
    Id(id): Id,
) -> Reply<Vec<Point>> {
    let run = visible(&admin, &caller, &id).await?;
    Ok(Json(history::of_run(&admin.gate.store, &run).await?))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct HeldQuery {
    /// Only those that the caller can approve now.
    #[serde(default)]
    answerable: bool,
}

pub async fn held(
    State(admin): Shared,
    Extension(caller): Extension<Caller>,
    Id(id): Id,
    Query(HeldQuery { answerable }): Query<HeldQuery>,
) -> Reply<Vec<Approval>> {
    let run = visible(&admin, &caller, &id).await?;
    let mut held = admin.control.held(&run.id).await?;
    held.retain(|approval| !answerable || super::approvals::awaits(&caller, approval, &run.owner));
    Ok(Json(held))
}

pub async fn create(
    State(admin): Shared,
    Extension(caller): Extension<Caller>,
    Body(order): Body<RunRequest>,
) -> Result<Created<Issued>, Problem> {
    if admin.attached {
        return Err(Code::Conflict.because("`tollgate run` serves only its own run; use `tollgate serve`"));
    }
    let (gate, settings) = (&admin.gate, admin.gate.settings());
    let issuer = RunCreator {
        store: &gate.store,
        config: &settings.config,
        keyring: &gate.keyring,
        proxy: &gate.address,
    };
    let mut order = RunRequest { by: Some(caller.name(order.by)?), ..order };
    if !caller.is(Role::Admin) {
        apply_launcher_limits(&admin, &settings.config, &caller, &mut order).await?;
    }
    Ok(Created(issuer.issue(order).await?))
}

/// A launcher may ask for less than a profile gives, and never for more.
async fn apply_launcher_limits(
    admin: &Admin,
    config: &Config,
    caller: &Caller,
    order: &mut RunRequest,
) -> Result<(), Problem> {
    let parent = match &order.parent {
        Some(id) => Some(controlled(admin, caller, id).await?),
        None => None,
    };
    let usual = parent.as_ref().map_or(caller.usual_profile(), |parent| &parent.profile);
    let name = order.profile.get_or_insert_with(|| usual.to_owned()).as_str();
    caller.require_profile(name)?;
    let refuse = |what: String| Err(Code::Forbidden.because(format!("as a launcher you may {what}")));
    let limits = &config.profile(name).map_err(|error| Code::BadRequest.because(error.to_string()))?.limits;
    let most = limits
        .budget_usd
        .unwrap_or(crate::run::create::USUAL_BUDGET)
        .min(caller.rights.max_budget_usd.unwrap_or(Money::MAX));
    if order.budget_usd.is_some_and(|budget| budget > most) {
        return refuse(format!("give a run of {name:?} a budget of at most {most}"));
    }
    if order.ttl.is_some_and(|Span(ttl)| ttl > limits.ttl.0) {
        return refuse(format!(
            "give a run of {name:?} a ttl of at most {}",
            humantime::format_duration(limits.ttl.0)
        ));
    }
    // A child that asks for nothing has its parent's limits, and an admin may have set those higher.
    if parent.as_ref().is_none_or(|parent| parent.budget_usd > most) {
        order.budget_usd.get_or_insert(most);
    }
    order.ttl.get_or_insert(limits.ttl);
    Ok(())
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Stop {
    by: Option<String>,
    /// The run's command has exited by itself.
    exited: bool,
}

pub async fn stop(
    State(admin): Shared,
    Extension(caller): Extension<Caller>,
    Id(id): Id,
    Body(Stop { by, exited }): Body<Stop>,
) -> Reply<RunStatus> {
    let status = controlled(&admin, &caller, &id).await?;
    if exited {
        super::spend::warn_at_exit(&admin, status).await;
        let run = id.clone();
        admin
            .gate
            .store
            .write(Lock::run(&run), move |tx| crate::lifecycle::end(tx, &run, EndReason::Exited, None))
            .await?;
    }
    Ok(Json(admin.control.stop(&id, &caller.name(by)?).await?))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TopUp {
    amount_usd: Money,
    by: Option<String>,
}

pub struct IdempotencyKey;

impl KnownHeader for IdempotencyKey {
    const NAME: &str = "Idempotency-Key";
    const ABOUT: &str =
        "A repeat with the same key and amount adds nothing. With another amount it gets 409.";
}

pub async fn top_up(
    State(admin): Shared,
    Extension(caller): Extension<Caller>,
    Id(id): Id,
    key: Header<IdempotencyKey>,
    Body(TopUp { amount_usd, by }): Body<TopUp>,
) -> Reply<RunDetails> {
    if amount_usd == Money::ZERO {
        return Err(Code::BadRequest.because("`amount_usd` must be more than zero"));
    }
    let key = key.0.as_ref().map(parse_key).transpose()?;
    let (run, by) = (admin.control.run(&id).await?.id, caller.name(by)?);
    let decider = Decider { by, via: if caller.is_browser { "console" } else { "api" }.into() };
    admin
        .gate
        .store
        .write(Lock::run(&run), move |tx| top_up_once(tx, &run, amount_usd, key.as_ref(), &decider))
        .await??;
    Ok(Json(details(&admin, &caller, &id).await?))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Extend {
    /// Such as 30m or 8h.
    duration: Span,
    by: Option<String>,
}

pub async fn extend(
    State(admin): Shared,
    Extension(caller): Extension<Caller>,
    Id(id): Id,
    Body(Extend { duration, by }): Body<Extend>,
) -> Reply<RunStatus> {
    let decider =
        Decider { by: caller.name(by)?, via: if caller.is_browser { "console" } else { "api" }.into() };
    Ok(Json(admin.control.extend(&id, duration, decider).await?))
}

fn parse_key(header: &HeaderValue) -> Result<TopUpKey, Problem> {
    header.to_str().ok().and_then(TopUpKey::parse).ok_or_else(|| {
        let most = top_up_key::MAX_LENGTH;
        Code::BadRequest.because(format!("`Idempotency-Key` must be 1 to {most} visible ASCII characters"))
    })
}

fn top_up_once(
    tx: &mut Tx<'_>,
    run: &str,
    amount: Money,
    key: Option<&TopUpKey>,
    decider: &Decider,
) -> store::Result<Result<(), Problem>> {
    let conflict = |why: String| Ok(Err(Code::Conflict.because(why)));
    match key.map(|key| key.added(tx, run)).transpose()?.flatten() {
        Some(added) if added == amount => Ok(Ok(())),
        Some(added) => {
            conflict(format!("this top-up was already made, for {added}; start a new one to add more"))
        }
        None if !crate::run::is_active(tx, run)? => {
            conflict(format!("{run} has ended, so it cannot be topped up"))
        }
        None => {
            decide::top_up(tx, run, amount, decider)?;
            key.map(|key| key.record(tx, run, amount)).transpose()?;
            Ok(Ok(()))
        }
    }
}
