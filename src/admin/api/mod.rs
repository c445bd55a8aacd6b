//! The admin API: its routes, and who may call them.

mod account;
mod approvals;
mod explain;
pub mod extract;
mod grants;
mod history;
mod openapi;
mod operation;
pub mod problem;
pub mod reply;
mod runs;
mod spend;
mod tokens;
mod tools;

use std::sync::{Arc, LazyLock};

use axum::extract::{Request, State};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::Response;
use axum::routing::any;
use axum::{Extension, Json, Router};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use self::extract::{Body, Query, WithToken};
use self::operation::{Operation, get, post};
use self::problem::{Code, Problem};
use self::reply::Reply;
use super::auth::caller::Caller;
use super::auth::sign_in;
use super::listener::Admin;
use crate::audit::query::{Filter, Stored};
use crate::audit::verify::Verification;
use crate::base::json::items;
use crate::base::text::shorten;
use crate::config::access::Role;
use crate::control::{Certificate, Identity};
use crate::report;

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

static DOCUMENT: LazyLock<Map<String, Value>> = LazyLock::new(|| openapi::document(&operations()));

type Shared = State<Arc<Admin>>;

/// Both the router and the OpenAPI document are made from this.
fn operations() -> Vec<Operation> {
    vec![
        get("/v1/runs", ALL, runs::list).named("listRuns", "Find runs"),
        post("/v1/runs", LAUNCHERS, runs::create).named("createRun", "Create a run"),
        get("/v1/runs/{id}", ALL, runs::show).named("showRun", "Show a run"),
        get("/v1/runs/{id}/spend", ALL, runs::spend)
            .named("showSpend", "Show a run's spend and budget over time"),
        get("/v1/runs/{id}/held", ALL, runs::held).named(
            "listHeld",
            "List the held calls of a run, or of a root's family, whose outcome has not reached the agent",
        ),
        get("/v1/runs/{id}/account", ALL, account::page)
            .named("showAccount", "Tell what a run and its descendants did, a page of steps at a time"),
        get("/v1/runs/{id}/account/summary", ALL, account::summary)
            .named("showAccountSummary", "Show the totals of a run and its descendants"),
        post("/v1/runs/{id}/files", LAUNCHERS, account::record_files)
            .named("recordFiles", "Record, once, the files that a run changed"),
        post("/v1/runs/{id}/stop", LAUNCHERS, runs::stop).named("stopRun", "End a run and its children"),
        post("/v1/runs/{id}/top-up", ADMINS, runs::top_up).named("topUpRun", "Raise an active run's budget"),
        post("/v1/runs/{id}/extend", ADMINS, runs::extend).named(
            "extendRun",
            "Move the deadline of an active run, and of the children that would end with it",
        ),
        get("/v1/runs/{id}/budget-warnings", ALL, spend::warnings)
            .named("listBudgetWarnings", "List the budget warnings that are for this run's terminal"),
        get("/v1/spend", ALL, spend::report).named("reportSpend", "Sum what was spent"),
        get("/v1/budgets", ALL, spend::budgets)
            .named("listBudgets", "Show what is left of each daily and monthly budget"),
        get("/v1/approvals", ALL, approvals::list)
            .named("listApprovals", "List pending approvals, oldest first"),
        get("/v1/approvals/{id}", ALL, approvals::show)
            .named("showApproval", "Show an approval with its whole request"),
        post("/v1/approvals/{id}/decision", APPROVERS_AND_OWNERS, approvals::decide)
            .named("decideApproval", "Approve or deny a held call"),
        get("/v1/grants", ALL, grants::list).named("listGrants", "List approvals for always, oldest first"),
        post("/v1/grants/{id}/revoke", APPROVERS_AND_OWNERS, grants::revoke)
            .named("revokeGrant", "Remove an approval for always. A launcher can remove its own"),
        get("/v1/tools", READERS, tools::list)
            .named("listTools", "List the pinned servers and documents, with what has changed"),
        post("/v1/tools/trust", ADMINS, tools::trust)
            .named("trustTools", "Accept what a server or document has changed, and show it as it was"),
        get("/v1/audit", ALL, audit).named("listRecords", "Read a page of the audit log"),
        get("/v1/audit/verification", READERS, verify)
            .named("verifyAudit", "Check that no record was changed, removed or cut off"),
        post("/v1/explain", ALL, explain::explain)
            .named("explain", "Say what the policy would do with a request, without sending it"),
        post("/v1/audit/erase", ADMINS, account::erase)
            .named("eraseArguments", "Erase the recorded arguments of tool calls, by run, by age or by both"),
        get("/v1/ca", ALL, ca).named("showCa", "Get the CA's certificate"),
        get("/v1/caller", ALL, identity).named("showCaller", "Say whose credential this is"),
        get("/v1/openapi.json", ALL, document).named("showDocument", "Get this document"),
        get("/v1/tokens", ADMINS, tokens::list).named("listTokens", "List tokens, newest first"),
        post("/v1/tokens", ADMINS, tokens::create).named("createToken", "Create a token"),
        post("/v1/tokens/own", &[Role::Launcher], tokens::create_own)
            .named("createOwnToken", "Create a week's launcher token for the person who signed in with OIDC"),
        post("/v1/tokens/{id}/revoke", ADMINS, tokens::revoke)
            .named("revokeToken", "End a token and its browser sessions"),
        post("/v1/offboard", ADMINS, tokens::offboard)
            .named("offboard", "End a person's tokens, sessions, runs and grants"),
        post("/v1/sign-in-links", ALL, sign_in_link).named(
            "createSignInLink",
            "Make a link that signs one browser in as the caller, within ten minutes",
        ),
        get("/v1/sign-in", OPEN, sign_in::ways_in)
            .named("showSignIn", "Say whether people can sign in with OIDC"),
        post("/v1/sign-in", OPEN, sign_in::sign_in).named(
            "signIn",
            "Exchange a link's code, a token or the OIDC provider's reply for a browser session",
        ),
        post("/v1/sign-in/oidc", OPEN, sign_in::begin_oidc)
            .named("beginOidc", "Begin a sign-in with the OIDC provider"),
        post("/v1/sign-out", ALL, sign_in::sign_out).named("signOut", "End the browser session"),
    ]
}

pub fn routes(admin: &Arc<Admin>) -> Router<Arc<Admin>> {
    let (mut open, mut closed) = (Router::new(), Router::new());
    for Operation { method, path, roles, handler, .. } in operations() {
        let handler = handler.route_layer(from_fn_with_state((path, method), refuse_unknown_parameters));
        if roles == OPEN {
            open = open.route(path, handler);
        } else {
            closed = closed.route(path, handler.route_layer(from_fn_with_state(roles, authorize)));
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

/// A mistyped filter that was ignored would find everything.
async fn refuse_unknown_parameters(
    State((path, method)): State<(&'static str, &'static str)>,
    request: Request,
    next: Next,
) -> Result<Response, Problem> {
    if let Some(query) = request.uri().query() {
        let described =
            DOCUMENT.get("paths").into_iter().flat_map(|paths| items(&paths[path][method]["parameters"]));
        let known =
            Vec::from_iter(described.filter(|it| it["in"] == "query").filter_map(|it| it["name"].as_str()));
        if let Some((name, _)) =
            form_urlencoded::parse(query.as_bytes()).find(|(name, _)| !known.contains(&&**name))
        {
            let known = if known.is_empty() { "none".into() } else { known.join(", ") };
            let name = shorten(&name, 80);
            return Err(Code::BadRequest
                .because(format!("there is no query parameter {name:?}; this route takes {known}")));
        }
    }
    Ok(next.run(request).await)
}

/// The body of an operation that needs only a name for the record.
#[derive(Deserialize, JsonSchema)]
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

async fn identity(Extension(caller): Extension<Caller>) -> Json<Identity> {
    Json(Identity { name: caller.person.map(|person| person.name), roles: caller.rights.roles })
}

async fn document() -> Json<&'static Map<String, Value>> {
    Json(&DOCUMENT)
}

#[derive(Serialize, JsonSchema)]
struct SignInLink {
    url: String,
}

async fn sign_in_link(
    State(admin): Shared,
    WithToken(caller): WithToken,
    Body(Signed { by }): Body<Signed>,
) -> Reply<SignInLink> {
    Ok(Json(SignInLink { url: admin.links.sign_in_as(&caller.delegate(by)?, None).await? }))
}
