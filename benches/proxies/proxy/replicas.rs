//! Replicas of Tollgate on one PostgreSQL.

use std::sync::Arc;

use anyhow::{Context, Result};
use rustls::ClientConfig;
use serde_json::Value;

use super::tollgate::{Install, RULES};
use crate::client::Route;
use crate::database::Database;
use crate::process::{Process, output_of};
use crate::stage::Stage;
use crate::tls;

/// Runs of the profile `limited` have a rate limit and period budgets, and those of the owner `shared` a monthly one.
const CONFIG: &str = "
[profile.limited]
limits = { budget_usd = 100000, requests_per_minute = 1000000 }
policy.presets = 'openai'
credential = [{ name = 'api', env = 'API_KEY', secret.env = 'API_KEY', host = 'api.bench.test' }]

[[budget]]
owner = 'shared'
monthly_usd = 100000

[[budget]]
profile = 'limited'
daily_usd = 100000
monthly_usd = 100000

[store]
key = { env = 'STORE_KEY' }
";

pub struct Replicas {
    all: Vec<(Install, Process)>,
    tls: Arc<ClientConfig>,
}

impl Replicas {
    pub async fn start(stage: &Stage, database: &Database, count: usize) -> Result<Self> {
        let mut all = Vec::new();
        for _ in 0..count {
            let install = Install::with(stage, RULES, 0, &format!("{CONFIG}url = '{}'\n", database.url))?;
            let process = install.serve().await?;
            all.push((install, process));
        }
        let (first, _) = all.first().context("no replica")?;
        let ca = String::from_utf8(output_of(&mut first.command(&["ca"]))?.stdout)?;
        Ok(Self { tls: tls::client(&ca)?, all })
    }

    /// They are numbered round and round.
    pub fn at(&self, index: usize) -> &Install {
        &self.all[index % self.all.len()].0
    }

    /// Returns its id, and its way through that replica.
    pub async fn create_run(&self, replica: usize, request: Value) -> Result<(String, Route)> {
        self.at(replica).create_run_as(request, self.tls.clone()).await
    }
}
