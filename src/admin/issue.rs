//! Creating a run for `tollgate serve`.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::control::Control;
use crate::base::money::Money;
use crate::base::refusal::Reason;
use crate::base::target::Target;
use crate::config::values::Span;
use crate::config::{Config, DEFAULT_PROFILE};
use crate::credential::keyring::Keyring;
use crate::credential::stand_in;
use crate::run::create::{NewRun, create};
use crate::run::variables::{self, Variables};
use crate::store::Store;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Order {
    pub profile: Option<String>,
    pub budget_usd: Option<Money>,
    pub ttl: Option<Span>,
    pub parent: Option<String>,
    /// The run's owner.
    pub by: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Issued {
    pub id: String,
    /// Without the variables that name the CA's files, which only the agent's machine can place.
    pub env: Variables,
}

/// What a run is issued for: a store, a policy, and the proxy that will serve it.
pub struct Issuer<'a> {
    pub store: &'a Store,
    pub config: &'a Config,
    pub keyring: &'a Keyring,
    pub proxy: &'a Target,
}

impl Issuer<'_> {
    pub async fn issue(&self, order: Order) -> Result<Issued> {
        let parent = match &order.parent {
            Some(id) => Some(Control::Local(self.store.clone()).run(id).await?),
            None => None,
        };
        let name = order.profile.or(parent.map(|parent| parent.profile));
        let profile = self.config.profile(name.as_deref().unwrap_or(DEFAULT_PROFILE));
        let profile = profile.map_err(|error| Reason::BadRequest.because(error.to_string()))?;
        let usual = NewRun::under(profile, order.by.unwrap_or_default(), order.parent);
        let (budget, ttl) = (order.budget_usd.or(usual.budget), order.ttl.map(|ttl| ttl.0).or(usual.ttl));
        let new = NewRun { budget, ttl, stand_ins: stand_in::for_profile(profile, self.keyring), ..usual };
        let run = self.store.write(move |tx| create(tx, new)).await??;
        Ok(Issued { env: variables::of_run(&run, profile, self.proxy), id: run.id })
    }
}
