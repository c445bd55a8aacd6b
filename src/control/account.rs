//! The account of a run, and what goes into it or is erased from it.

use anyhow::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Control;
use super::remote::{query, segment};
use crate::account::{self, Page, Summary, Wanted};
use crate::audit::arguments;
use crate::audit::files::ChangedFiles;
use crate::base::clock::Timestamp;
use crate::config::values::Span;
use crate::store::Lock;

/// Whose arguments to erase. With both a run and an age, those that fit both.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Erasure {
    /// With its descendants.
    pub run: Option<String>,
    pub older_than: Option<Span>,
    pub by: Option<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Erased {
    /// How many lost their arguments.
    pub records: u64,
}

impl Control {
    pub async fn account(&self, id: &str, wanted: &Wanted) -> Result<Page> {
        match self {
            Self::Local(store) => Ok(account::page(store, id, wanted).await?),
            Self::Remote(api) => api.get(&format!("/runs/{}/account?{}", segment(id), query(wanted)?)).await,
        }
    }

    pub async fn account_summary(&self, id: &str) -> Result<Summary> {
        match self {
            Self::Local(store) => Ok(account::summary(store, id).await?),
            Self::Remote(api) => api.get(&format!("/runs/{}/account/summary", segment(id))).await,
        }
    }

    pub async fn record_files(&self, id: &str, changes: ChangedFiles) -> Result<()> {
        match self {
            Self::Local(store) => {
                let run = id.to_owned();
                let recording = store.write(Lock::run(id), move |tx| {
                    let runs = crate::run::lineage(tx, &run)?;
                    tx.log(changes.into_record().entry(runs));
                    Ok(())
                });
                Ok(recording.await?)
            }
            Self::Remote(api) => {
                let path = format!("/runs/{}/files", segment(id));
                api.post::<Value>(&path, &changes.bounded()).await.map(drop)
            }
        }
    }

    pub async fn erase_arguments(&self, erasure: Erasure) -> Result<Erased> {
        match self {
            Self::Local(store) => {
                if let Some(id) = &erasure.run {
                    self.run(id).await?;
                }
                let ago = |Span(age): Span| Timestamp::now().before(age);
                let before = erasure.older_than.map_or(Timestamp::from_millis(i64::MAX), ago);
                store.flush().await?;
                store.chain_records().await?;
                Ok(Erased { records: arguments::erase(store, erasure.run, before, erasure.by).await? })
            }
            Self::Remote(api) => api.post("/audit/erase", &erasure).await,
        }
    }
}
