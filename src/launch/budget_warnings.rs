//! Showing a gateway's warnings about daily and monthly budgets on the terminal of a run.

use std::collections::HashSet;
use std::time::Duration;

use crate::control::remote::{Remote, segment};
use crate::report::spend::warning::{self, Warning};

const LOOK_EVERY: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct BudgetWarnings {
    shown: HashSet<String>,
}

impl BudgetWarnings {
    /// Never returns.
    pub async fn follow<T>(&mut self, api: &Remote, run: &str) -> T {
        loop {
            tokio::time::sleep(LOOK_EVERY).await;
            self.show_new(api, run).await;
        }
    }

    /// A gateway that does not answer is reported by the calls that need it.
    pub async fn show_new(&mut self, api: &Remote, run: &str) {
        let path = format!("/runs/{}/budget-warnings", segment(run));
        for raised in api.get::<Vec<Warning>>(&path).await.unwrap_or_default() {
            if self.shown.insert(raised.id.clone()) {
                tracing::warn!("{}", warning::describe(&raised));
            }
        }
    }
}
