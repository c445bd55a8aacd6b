//! `/v1/explain`.

use axum::extract::State;
use axum::{Extension, Json};

use super::extract::Body;
use super::problem::Code;
use super::{Reply, Shared};
use crate::admin::auth::caller::Caller;
use crate::base::tasks::run_blocking;
use crate::control::explain::{self, ExplainRequest, Explanation};

pub async fn explain(
    State(admin): Shared,
    Extension(caller): Extension<Caller>,
    Body(mut request): Body<ExplainRequest>,
) -> Reply<Explanation> {
    let name = request.profile.take().unwrap_or_else(|| caller.usual_profile().to_owned());
    // The answer names rules, so a launcher gets it only for what it could find out by starting a run.
    if caller.owner_filter().is_some() {
        caller.require_profile(&name)?;
    }
    let (owner, settings) = (caller.name(request.by.take())?, admin.gate.settings());
    let config = &settings.config;
    let explained =
        run_blocking(|| explain::explain(config, config.profile(&name)?, &request.into_case(), &owner));
    explained.map(Json).map_err(|error| Code::BadRequest.because(format!("{error:#}")))
}
