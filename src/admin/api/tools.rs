//! `/v1/tools`.

use axum::extract::State;
use axum::{Extension, Json};
use schemars::JsonSchema;
use serde::Deserialize;

use super::extract::Body;
use super::{Reply, Shared};
use crate::admin::auth::caller::Caller;
use crate::pin::Server;

pub async fn list(State(admin): Shared) -> Reply<Vec<Server>> {
    Ok(Json(admin.control.tools().await?))
}

// The server is named here and not in the path, since its name may be a URL.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Trust {
    server: String,
    /// From the list. If the server has changed again since, the answer is 409.
    change: Option<String>,
    by: Option<String>,
}

pub async fn trust(
    State(admin): Shared,
    Extension(caller): Extension<Caller>,
    Body(Trust { server, change, by }): Body<Trust>,
) -> Reply<Server> {
    Ok(Json(admin.control.trust(&server, change, &caller.name(by)?).await?))
}
