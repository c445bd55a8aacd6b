//! `http://tollgate.internal`: where an agent reads its own budget and starts child runs.

use http::header::{CONTENT_TYPE, HeaderValue};
use http::{Method, Response, StatusCode};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::base::body::{self, Body};
use crate::base::money::Money;
use crate::base::refusal::{Reason, Refusal};
use crate::base::target::{OWN_HOST, Target};
use crate::config::values::Span;
use crate::credential::stand_in;
use crate::proxy::admit::Call;
use crate::proxy::exchange::Exchange;
use crate::run::create::{NewRun, create};
use crate::run::{status, variables};
use crate::spend::period;
use crate::store::StoreError;
use crate::store::ledger::Tightest;

pub fn is_for_us(target: &Target) -> bool {
    target.host.as_str() == OWN_HOST
}

pub async fn answer(mut exchange: Exchange, mut call: Call) -> Response<Body> {
    if call.head.uri.path().starts_with(super::mcp::stdio::PATH) {
        return super::mcp::stdio::answer(exchange, call).await;
    }
    let answered = match (exchange.run.check_active(), &call.head.method, call.head.uri.path()) {
        (Err(refusal), ..) => Err(refusal),
        (_, &Method::GET, "/" | "/run") => own_run(&exchange).await.map(|run| (StatusCode::OK, run)),
        (_, &Method::POST, "/runs") => {
            start_child(&exchange, &mut call).await.map(|run| (StatusCode::CREATED, run))
        }
        _ => Err(Reason::BadRequest.because(
            "tollgate.internal answers `GET /run` with this run's budget and `POST /runs` with a child run.",
        )),
    };
    match answered {
        Ok((status, json)) => {
            (exchange.record.verdict, exchange.record.status) = (Some("allow".into()), Some(status.as_u16()));
            let mut response = Response::new(body::whole(json.to_string()));
            *response.status_mut() = status;
            response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
            response
        }
        Err(refusal) => exchange.refuse(refusal),
    }
}

async fn own_run(exchange: &Exchange) -> Result<Value, Refusal> {
    let run = exchange.run.clone();
    let caps = period::caps(&exchange.state.settings().config.budgets, &run);
    let read = exchange.state.store.read(move |tx| {
        let status = status::show(tx, &run.id)?.ok_or_else(|| StoreError::new("a run has vanished"))?;
        Ok(json!({
            "id": status.id,
            "deadline": status.deadline,
            "budget_usd": status.budget_usd,
            "spent_usd": status.spent_usd,
            "reserved_usd": status.reserved_usd,
            "remaining_usd": Tightest::of(&tx.budgets(&run.lineage, &caps)?)?.room.free,
        }))
    });
    Ok(read.await?)
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Child {
    profile: Option<String>,
    budget_usd: Option<Money>,
    ttl: Option<Span>,
}

/// The agent may name any profile: a child is bound by its ancestors' as well, so it can only narrow.
async fn start_child(exchange: &Exchange, call: &mut Call) -> Result<Value, Refusal> {
    let Exchange { state, run, .. } = exchange;
    let bad = |why: String| Reason::BadRequest.because(format!("No child run was started: {why}"));
    let content = call.read_body("to start a run").await?;
    let child: Child = if content.is_empty() {
        Child::default()
    } else {
        serde_json::from_slice(&content).map_err(|error| bad(error.to_string()))?
    };
    let settings = state.settings();
    let profile = settings
        .config
        .profile(child.profile.as_deref().unwrap_or(run.profile()))
        .map_err(|error| bad(error.to_string()))?;
    let new = NewRun {
        budget: child.budget_usd,
        ttl: child.ttl.map(|ttl| ttl.0),
        stand_ins: stand_in::for_profile(profile, &state.keyring),
        contained: run.is_contained,
        ..NewRun::under(profile, run.owner.clone(), Some(run.id.clone()))
    };
    let child = state.store.write(run.lock(), move |tx| create(tx, new)).await??;
    Ok(json!({"id": child.id, "env": variables::of_run(&child, profile, &state.address)}))
}
