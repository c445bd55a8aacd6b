//! Working from a run's records: learning a policy that covers it, and replaying it under another.

mod draft;
pub mod history;
mod paths;
mod presets;
mod render;
pub mod replay;
mod seen;
mod survey;
#[cfg(test)]
mod tests;

use anyhow::{Result, ensure};
use serde::Serialize;

use self::history::History;
use self::survey::Survey;
use crate::config::environment::Environment;

#[derive(Serialize)]
pub struct Learned {
    pub run: String,
    /// How many calls it has no rule for. Its comments say why.
    pub left_out: u64,
    /// A config file.
    pub policy: String,
}

/// `env` fills in the hosts of presets that have one for each customer.
pub async fn learn(mut history: History<'_>, env: &Environment) -> Result<Learned> {
    let mut survey = Survey::default();
    while let Some(seen) = history.next().await? {
        survey.add(seen);
    }
    let run = history.run().id.clone();
    ensure!(survey.calls > 0, "{run} has no call on record, so there is nothing to learn from");
    let draft = draft::of(survey, env);
    Ok(Learned { policy: render::policy(&run, &draft, env)?, left_out: draft.left_out.calls(), run })
}
