//! Working from a run's records: learning a policy that covers it, and replaying it under another.

mod config_file;
mod coverage;
mod draft;
mod effects;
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

use self::config_file::ConfigFile;
use self::history::History;
use self::survey::Survey;
use crate::config::environment::Environment;
use crate::config::{Options, preset};

#[derive(Serialize)]
pub struct Learned {
    pub run: String,
    /// How many calls it has no rule for. Its comments say why.
    pub left_out: u64,
    /// The user's config, with what was learned.
    pub policy: String,
}

/// Adds to the config that `options` names. `is_attached` says that `tollgate run` made the run, with its own defaults.
pub async fn learn(mut history: History<'_>, options: &Options, is_attached: bool) -> Result<Learned> {
    let mut survey = Survey { profile: history.run().profile.clone(), ..Survey::default() };
    while let Some(seen) = history.next().await? {
        survey.add(seen);
    }
    let run = &history.run().id;
    ensure!(survey.calls > 0, "{run} has no call on record, so there is nothing to learn from");
    let mut file = ConfigFile::new(options.read()?, options, &survey.profile)?;
    file.anchor_paths(&std::env::current_dir().unwrap_or_default());
    add_to(file, run, &survey, &options.env, is_attached)
}

fn add_to(
    mut file: ConfigFile,
    run: &str,
    survey: &Survey,
    env: &Environment,
    is_attached: bool,
) -> Result<Learned> {
    file.deny_by_default()?;
    // Once presets are named, keys no longer choose any.
    if is_attached && !file.sets_presets()? {
        preset::for_keys_in(env).iter().try_for_each(|name| file.add_preset(name))?;
    }
    presets::met(survey, &file.profile).iter().try_for_each(|name| file.add_preset(name))?;
    presets::fitting(survey, &file, env).iter().try_for_each(|name| file.add_preset(name))?;
    let mut draft = draft::of(survey, &file);
    if !draft.missing_rules.is_empty() || !draft.missing_credentials.is_empty() {
        tracing::warn!(
            "the run had rules or credentials that this config lacks; name the run's own config with --config"
        );
    }
    let policy = render::policy(run, &mut draft, &file)?;
    Ok(Learned { run: run.to_owned(), left_out: draft.left_out.calls(), policy })
}
