//! Reports of spend.

use anyhow::Result;

use super::Control;
use crate::config::Config;
use crate::report::spend::budgets::{self, BudgetUse};
use crate::report::spend::query::{self, Query, Report};

impl Control {
    pub async fn spend(&self, query: Query) -> Result<Report> {
        match self {
            Self::Local(store) => Ok(query::report(store, query, None).await?),
            Self::Remote(api) => api.get(&format!("/spend?{}", parameters(&query))).await,
        }
    }

    /// A gateway goes by its own config.
    pub async fn budgets(&self, config: Config) -> Result<Vec<BudgetUse>> {
        match self {
            Self::Local(store) => Ok(store.browse(move |tx| budgets::list(tx, &config, None)).await?),
            Self::Remote(api) => api.get("/budgets").await,
        }
    }
}

fn parameters(Query { by, since, until, limit }: &Query) -> String {
    form_urlencoded::Serializer::new(String::new())
        .extend_pairs(by.iter().map(|field| ("by", field.to_string())))
        .extend_pairs(since.map(|time| ("since", time.to_string())))
        .extend_pairs(until.map(|time| ("until", time.to_string())))
        .append_pair("limit", &limit.to_string())
        .finish()
}
