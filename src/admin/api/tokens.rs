//! `/v1/tokens`.

use axum::extract::State;
use axum::{Extension, Json};
use schemars::JsonSchema;
use serde::Deserialize;

use super::extract::{Body, Id};
use super::problem::{Code, Problem};
use super::reply::Created;
use super::{Reply, Shared, Signed};
use crate::admin::auth::caller::{Caller, Holder};
use crate::config::access::{Name, Role};
use crate::config::values::Span;
use crate::control::offboard::{self, Offboarded};
use crate::control::tokens::{self, NewToken, TokenStatus};

/// The lifetime of a self-issued token. It bounds how long somebody who has left can still start runs.
const OWN_LIFE: Span = Span::minutes(7 * 24 * 60);

pub async fn list(State(admin): Shared) -> Reply<Vec<TokenStatus>> {
    Ok(Json(admin.control.tokens().await?))
}

pub async fn create(
    State(admin): Shared,
    Extension(caller): Extension<Caller>,
    Body(new): Body<NewToken>,
) -> Result<Created<TokenStatus>, Problem> {
    let new = NewToken { by: Some(caller.name(new.by)?), ..new };
    let token = tokens::create(&admin.gate.store, &admin.gate.settings().config, new).await?;
    Ok(Created(token))
}

/// The token has only the launcher role, whatever roles the person has, because it is stored on the agent's machine.
pub async fn create_own(
    State(admin): Shared,
    Extension(caller): Extension<Caller>,
) -> Result<Created<TokenStatus>, Problem> {
    let Holder::SignedIn { person, .. } = caller.holder else {
        return Err(Code::Forbidden.because("a token cannot renew itself; this needs a sign-in with OIDC"));
    };
    let new = NewToken {
        by: Some(person.name.as_str().to_owned()),
        name: person.name,
        role: Role::Launcher,
        profiles: caller.rights.profiles,
        max_budget_usd: caller.rights.max_budget_usd,
        ttl: Some(OWN_LIFE),
    };
    let token = tokens::create(&admin.gate.store, &admin.gate.settings().config, new).await?;
    Ok(Created(token))
}

pub async fn revoke(
    State(admin): Shared,
    Extension(caller): Extension<Caller>,
    Id(id): Id,
    Body(Signed { by }): Body<Signed>,
) -> Reply<TokenStatus> {
    Ok(Json(admin.control.revoke_token(&id, &caller.name(by)?).await?))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Leaver {
    name: Name,
    by: Option<String>,
}

pub async fn offboard(
    State(admin): Shared,
    Extension(caller): Extension<Caller>,
    Body(Leaver { name, by }): Body<Leaver>,
) -> Reply<Offboarded> {
    Ok(Json(offboard::offboard(&admin.gate.store, &name, &caller.name(by)?).await?))
}
