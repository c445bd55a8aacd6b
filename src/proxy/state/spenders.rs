//! The runs that have spent something since the daily and monthly budgets were last looked at.

use std::collections::HashMap;
use std::time::Instant;

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::report::spend::warning::Spender;
use crate::run::Run;

#[derive(Default)]
pub struct Spenders {
    by_root: Mutex<HashMap<String, (Instant, Spender)>>,
    noted: Notify,
}

impl Spenders {
    pub fn note(&self, run: &Run) {
        let mut by_root = self.by_root.lock();
        if let Some((at, _)) = by_root.get_mut(run.root()) {
            *at = Instant::now();
            return;
        }
        let profile = run.profiles.last().cloned().unwrap_or_default();
        let spender = Spender { run: run.root().to_owned(), owner: run.owner.clone(), profile };
        by_root.insert(spender.run.clone(), (Instant::now(), spender));
        self.noted.notify_one();
    }

    pub async fn noted(&self) {
        self.noted.notified().await;
    }

    /// The latest first.
    pub fn take(&self) -> Vec<Spender> {
        let mut all: Vec<_> = std::mem::take(&mut *self.by_root.lock()).into_values().collect();
        all.sort_by_key(|(at, _)| std::cmp::Reverse(*at));
        all.into_iter().map(|(_, spender)| spender).collect()
    }
}
