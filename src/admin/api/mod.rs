//! The admin API. `openapi.json` describes it, and tests check that the two agree.

mod account;
mod approvals;
mod explain;
mod grants;
mod history;
pub mod problem;
mod runs;
mod spend;
mod tokens;
mod tools;

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::handler::Handler;
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, any};
use axum::{Extension, Json, Router};
use http::header::CONTENT_TYPE;
use serde::Deserialize;
use serde_json::{Value, json};

use self::problem::{Body, Code, Problem, Query};
use super::auth::caller::Caller;
use super::auth::sign_in;
use super::listener::Admin;
use crate::audit::query::{Filter, Stored};
use crate::audit::verify::Verification;
use crate::config::access::Role;
use crate::control::Certificate;
use crate::report;

const OPENAPI: &str = include_str!("openapi.json");

/// For the operations that sign in, which take no credential.
const OPEN: &[Role] = &[];
/// What a launcher sees through these is limited to its own runs.
const ALL: &[Role] = &[Role::Admin, Role::Approver, Role::Launcher, Role::Viewer];
const READERS: &[Role] = &[Role::Admin, Role::Approver, Role::Viewer];
const APPROVERS: &[Role] = &[Role::Admin, Role::Approver];
/// The handlers hold a launcher to what is its own.
const APPROVERS_AND_OWNERS: &[Role] = &[Role::Admin, Role::Approver, Role::Launcher];
const LAUNCHERS: &[Role] = &[Role::Admin, Role::Launcher];
const ADMINS: &[Role] = &[Role::Admin];

type Shared = State<Arc<Admin>>;
type Reply<T> = Result<Json<T>, Problem>;
/// The method as OpenAPI spells it, the path, who may call it, and the handler.
type Operation = (&'static str, &'static str, &'static [Role], MethodRouter<Arc<Admin>>);

fn operations() -> Vec<Operation> {
    vec![
        get("/v1/runs", ALL, runs::list),
        post("/v1/runs", LAUNCHERS, runs::create),
        get("/v1/runs/{id}", ALL, runs::show),
        get("/v1/runs/{id}/spend", ALL, runs::spend),
        get("/v1/runs/{id}/held", ALL, runs::held),
        get("/v1/runs/{id}/account", ALL, account::page),
        get("/v1/runs/{id}/account/summary", ALL, account::summary),
        post("/v1/runs/{id}/files", LAUNCHERS, account::record_files),
        post("/v1/runs/{id}/stop", LAUNCHERS, runs::stop),
        post("/v1/runs/{id}/top-up", ADMINS, runs::top_up),
        post("/v1/runs/{id}/extend", ADMINS, runs::extend),
        get("/v1/runs/{id}/budget-warnings", ALL, spend::warnings),
        get("/v1/spend", ALL, spend::report),
        get("/v1/budgets", ALL, spend::budgets),
        get("/v1/approvals", ALL, approvals::list),
        get("/v1/approvals/{id}", ALL, approvals::show),
        post("/v1/approvals/{id}/decision", APPROVERS_AND_OWNERS, approvals::decide),
        get("/v1/grants", ALL, grants::list),
        post("/v1/grants/{id}/revoke", APPROVERS_AND_OWNERS, grants::revoke),
        get("/v1/tools", READERS, tools::list),
        post("/v1/tools/trust", ADMINS, tools::trust),
        get("/v1/audit", ALL, audit),
        get("/v1/audit/verification", READERS, verify),
        post("/v1/explain", ALL, explain::explain),
        post("/v1/audit/erase", ADMINS, account::erase),
        get("/v1/ca", ALL, ca),
        get("/v1/openapi.json", ALL, openapi),
        get("/v1/tokens", ADMINS, tokens::list),
        post("/v1/tokens", ADMINS, tokens::create),
        post("/v1/tokens/own", &[Role::Launcher], tokens::create_own),
        post("/v1/tokens/{id}/revoke", ADMINS, tokens::revoke),
        post("/v1/offboard", ADMINS, tokens::offboard),
        post("/v1/sign-in-links", ALL, sign_in_link),
        get("/v1/sign-in", OPEN, sign_in::ways_in),
        post("/v1/sign-in", OPEN, sign_in::sign_in),
        post("/v1/sign-in/oidc", OPEN, sign_in::begin_oidc),
        post("/v1/sign-out", ALL, sign_in::sign_out),
    ]
}

fn get<T: 'static>(
    path: &'static str,
    roles: &'static [Role],
    handler: impl Handler<T, Arc<Admin>>,
) -> Operation {
    ("get", path, roles, axum::routing::get(handler))
}

fn post<T: 'static>(
    path: &'static str,
    roles: &'static [Role],
    handler: impl Handler<T, Arc<Admin>>,
) -> Operation {
    ("post", path, roles, axum::routing::post(handler))
}

pub fn routes(admin: &Arc<Admin>) -> Router<Arc<Admin>> {
    let (mut open, mut closed) = (Router::new(), Router::new());
    for (_, path, roles, to) in operations() {
        if roles == OPEN {
            open = open.route(path, to);
        } else {
            closed = closed.route(path, to.route_layer(from_fn_with_state(roles, authorize)));
        }
    }
    let other_method = async || Code::MethodNotAllowed.because("this route takes another method");
    let unknown = any(async || Code::NotFound.because("there is no such route; /v1/openapi.json lists them"));
    closed
        .method_not_allowed_fallback(other_method)
        .route("/v1/{*unknown}", unknown)
        .route_layer(from_fn_with_state(admin.clone(), sign_in::authenticate))
        .merge(open.method_not_allowed_fallback(other_method))
}

async fn authorize(
    State(roles): State<&'static [Role]>,
    Extension(caller): Extension<Caller>,
    request: Request,
    next: Next,
) -> Result<Response, Problem> {
    caller.require(roles)?;
    Ok(next.run(request).await)
}

/// The body of an operation that needs only a name for the record.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Signed {
    by: Option<String>,
}

async fn audit(
    State(admin): Shared,
    Extension(caller): Extension<Caller>,
    Query(filter): Query<Filter>,
) -> Reply<Vec<Stored>> {
    Ok(Json(report::records(&admin.gate.store, filter, caller.owner_filter()).await?))
}

async fn verify(State(admin): Shared) -> Reply<Verification> {
    Ok(Json(admin.control.verify().await?))
}

async fn ca(State(admin): Shared) -> Json<Certificate> {
    Json(Certificate { certificate: admin.gate.authority.certificate() })
}

async fn openapi() -> impl IntoResponse {
    ([(CONTENT_TYPE, "application/json")], OPENAPI)
}

async fn sign_in_link(
    State(admin): Shared,
    Extension(caller): Extension<Caller>,
    Body(Signed { by }): Body<Signed>,
) -> Reply<Value> {
    if caller.is_browser {
        return Err(Code::Forbidden.because("a session cannot extend itself; this needs a token"));
    }
    Ok(Json(json!({"url": admin.links.sign_in_as(&caller.delegate(by)?, None).await?})))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    #[test]
    fn the_document_lists_exactly_the_routes_and_their_roles() {
        let document: serde_json::Value = serde_json::from_str(super::OPENAPI).unwrap();
        let paths = document["paths"].as_object().unwrap();
        let documented: BTreeSet<_> = paths
            .iter()
            .flat_map(|(path, methods)| {
                let methods = methods.as_object().unwrap().iter();
                methods.map(move |(method, operation)| (&**method, &**path, operation["x-roles"].to_string()))
            })
            .collect();
        let served = super::operations()
            .into_iter()
            .map(|(method, path, roles, _)| (method, path, serde_json::json!(roles).to_string()))
            .collect();
        assert_eq!(documented, served);
    }
}
