//! The admin API. `openapi.json` describes it, and tests hold the two together.

mod approvals;
pub mod problem;
mod runs;
mod tools;

use std::sync::Arc;

use axum::extract::State;
use axum::handler::Handler;
use axum::middleware::from_fn_with_state;
use axum::response::IntoResponse;
use axum::routing::{MethodRouter, any};
use axum::{Extension, Json, Router};
use http::header::CONTENT_TYPE;
use serde::Deserialize;
use serde_json::{Value, json};

use self::problem::{Body, Code, Problem, Query};
use super::access::{self, Caller};
use super::control::Certificate;
use super::listener::Admin;
use crate::audit::query::{Filter, Stored};
use crate::audit::verify::Verification;

const OPENAPI: &str = include_str!("openapi.json");
/// The one operation whose credential is in its body.
const SIGN_IN: &str = "/v1/sign-in";

type Shared = State<Arc<Admin>>;
type Reply<T> = Result<Json<T>, Problem>;
/// The method as OpenAPI spells it, the path, and the handler.
type Operation = (&'static str, &'static str, MethodRouter<Arc<Admin>>);

fn operations() -> Vec<Operation> {
    vec![
        get("/v1/runs", runs::list),
        post("/v1/runs", runs::create),
        get("/v1/runs/{id}", runs::show),
        get("/v1/runs/{id}/spend", runs::spend),
        post("/v1/runs/{id}/stop", runs::stop),
        post("/v1/runs/{id}/top-up", runs::top_up),
        get("/v1/approvals", approvals::list),
        get("/v1/approvals/{id}", approvals::show),
        post("/v1/approvals/{id}/decision", approvals::decide),
        get("/v1/tools", tools::list),
        post("/v1/tools/trust", tools::trust),
        get("/v1/audit", audit),
        get("/v1/audit/verification", verify),
        get("/v1/ca", ca),
        get("/v1/openapi.json", openapi),
        post("/v1/sign-in-links", sign_in_link),
        post(SIGN_IN, access::sign_in),
        post("/v1/sign-out", access::sign_out),
    ]
}

fn get<T: 'static>(path: &'static str, handler: impl Handler<T, Arc<Admin>>) -> Operation {
    ("get", path, axum::routing::get(handler))
}

fn post<T: 'static>(path: &'static str, handler: impl Handler<T, Arc<Admin>>) -> Operation {
    ("post", path, axum::routing::post(handler))
}

pub fn routes(admin: &Arc<Admin>) -> Router<Arc<Admin>> {
    let router = |operations: Vec<Operation>| {
        let router =
            operations.into_iter().fold(Router::new(), |router, (_, path, to)| router.route(path, to));
        router.method_not_allowed_fallback(async || {
            Code::MethodNotAllowed.because("this route takes another method")
        })
    };
    let (open, closed) = operations().into_iter().partition(|(_, path, _)| *path == SIGN_IN);
    let unknown = any(async || Code::NotFound.because("there is no such route; /v1/openapi.json lists them"));
    router(closed)
        .route("/v1/{*unknown}", unknown)
        .route_layer(from_fn_with_state(admin.clone(), access::authenticate))
        .merge(router(open))
}

/// The body of an operation that needs only a name for the record.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Signed {
    by: Option<String>,
}

async fn audit(State(admin): Shared, Query(filter): Query<Filter>) -> Reply<Vec<Stored>> {
    Ok(Json(admin.control.audit(filter).await?))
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
    if !matches!(caller, Caller::Token) {
        return Err(Code::Forbidden.because("a session cannot extend itself; this needs the admin token"));
    }
    Ok(Json(json!({"url": admin.links.sign_in(&caller.name(by)?, None).await?})))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    #[test]
    fn the_document_lists_exactly_the_routes() {
        let document: serde_json::Value = serde_json::from_str(super::OPENAPI).unwrap();
        let paths = document["paths"].as_object().unwrap();
        let documented: BTreeSet<_> = paths
            .iter()
            .flat_map(|(path, methods)| {
                methods.as_object().unwrap().keys().map(move |method| (&**method, &**path))
            })
            .collect();
        let served = super::operations().into_iter().map(|(method, path, _)| (method, path)).collect();
        assert_eq!(documented, served);
    }
}
