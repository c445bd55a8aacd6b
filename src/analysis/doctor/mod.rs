//! Trying what a run needs. Nothing leaves loopback, except for the store and the sources of keys.

mod clients;
mod isolation;
mod keys;
mod listener;
mod stores;

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use serde::Serialize;

use crate::base::crypto::random_text;
use crate::base::files::make_private_directory;
use crate::base::text::count;
use crate::config::{Config, Options};
use crate::control::Control;
use crate::control::remote::URL_VARIABLE;
use crate::provider::bundled;
use crate::proxy::state::settings::Settings;

/// The timeout for each program that is tried.
const TIMEOUT: Duration = Duration::from_secs(30);
const STALE_AFTER_DAYS: u64 = 90;

#[derive(Serialize)]
pub struct Check {
    pub name: String,
    pub status: Status,
    pub detail: String,
    pub fix: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Ok,
    Skipped,
    Warning,
    Failed,
}

impl Check {
    fn new(name: &str, status: Status, detail: impl Into<String>) -> Self {
        Self { name: name.into(), status, detail: detail.into(), fix: None }
    }

    fn failed(name: &str, error: &anyhow::Error, fix: &str) -> Self {
        Self::new(name, Status::Failed, format!("{error:#}")).fix(fix)
    }

    fn fix(self, fix: impl Into<String>) -> Self {
        Self { fix: Some(fix.into()), ..self }
    }
}

/// A check that fails does not stop those that can do without it.
pub async fn examine(mut options: Options, env_files: &[PathBuf]) -> Result<Vec<Check>> {
    let scratch = Scratch::make()?;
    let mut checks = Vec::new();
    match load(&mut options, env_files) {
        Ok(settings) => {
            let name =
                options.path.as_ref().map_or("the built-in one".into(), |path| path.display().to_string());
            checks.push(Check::new("config", Status::Ok, name));
            checks.extend(store_and_keys(&options, &settings).await?);
            checks.push(prices(&settings.config));
        }
        Err(error) => checks.push(Check::failed(
            "config",
            &error,
            "Correct that file. The store, the keys and the prices are tried once it can be read",
        )),
    }
    let isolation = isolation::check(&scratch.0).await;
    let is_isolated = isolation.status == Status::Ok;
    checks.push(isolation);
    checks.extend(clients::check(&scratch.0, is_isolated).await?);
    Ok(checks)
}

fn load(options: &mut Options, env_files: &[PathBuf]) -> Result<Settings> {
    let source = options.read()?;
    crate::launch::add_env_files(options, &source, env_files)?;
    Settings::new(Config::parse(&source, options)?, &[])
}

async fn store_and_keys(options: &Options, settings: &Settings) -> Result<Vec<Check>> {
    let (name, place, fix) = match options.env.get(URL_VARIABLE) {
        Some(_) => (
            "gateway",
            format!("the one that {URL_VARIABLE} names, which also has the keys"),
            "Check TOLLGATE_URL, TOLLGATE_TOKEN and, for a private CA, `upstream.ca_files`. To work without a gateway, \
             unset the variables",
        ),
        None if settings.config.store.url.is_some() => (
            "store",
            "PostgreSQL".into(),
            "Check that the server in `store.url` is up, and that `store.key` is the one that the store was made with",
        ),
        None => (
            "store",
            format!("SQLite in {}", Options::state_directory().unwrap_or_default().display()),
            "Set TOLLGATE_STATE_DIR to a directory that you can write, on a local disk. A store opens only with the \
             key that it was made with",
        ),
    };
    // Getting the CA takes a write and the store's key.
    let open = async {
        let control = Control::open(options, &settings.config).await?;
        control.ca().await.map(|_| control)
    };
    let control = match open.await {
        Ok(control) => control,
        Err(error) => {
            let keys = Check::new("keys", Status::Skipped, format!("they need the {name}"));
            return Ok(vec![Check::failed(name, &error, fix), keys]);
        }
    };
    let mut checks = vec![Check::new(name, Status::Ok, place)];
    if let Control::Local(store) = control {
        checks.extend(keys::check(options, settings, &store).await);
        store.close().await?;
    }
    Ok(checks)
}

fn prices(config: &Config) -> Check {
    let fix = match config.spend.price_file {
        Some(_) => "Download the genai-prices data again, or remove `spend.price_file`",
        None => "Run `tollgate prices update`",
    };
    let (what, made) = match config.price_file(bundled::made_on()) {
        Some(path) => (path.display().to_string(), path.metadata().and_then(|file| file.modified()).ok()),
        None => ("the bundled data".into(), bundled::made_on()),
    };
    let days = made.map(|made| SystemTime::now().duration_since(made).unwrap_or_default().as_secs() / 86_400);
    let age = days.map_or("of unknown age".into(), |days| format!("{} old", count(days, "day")));
    if days.is_some_and(|days| days <= STALE_AFTER_DAYS) {
        Check::new("prices", Status::Ok, format!("{what} is {age}"))
    } else {
        Check::new(
            "prices",
            Status::Warning,
            format!("{what} is {age}, so newer models may have no listed price"),
        )
        .fix(fix)
    }
}

/// A temporary state directory, so that trial runs do not show in the user's list of runs.
struct Scratch(PathBuf);

impl Scratch {
    fn make() -> Result<Self> {
        let path =
            std::path::absolute(std::env::temp_dir())?.join(format!("tollgate-doctor-{}", random_text(16)));
        make_private_directory(&path).with_context(|| {
            format!("cannot make {}; set TMPDIR to a directory that you can write", path.display())
        })?;
        Ok(Self(path))
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        std::fs::remove_dir_all(&self.0).ok();
    }
}

/// A command that gets none of the user's keys, and no proxy but the one that is then given to it.
fn bare_command(program: &Path) -> tokio::process::Command {
    // Version managers choose a program by the last four.
    const KEPT: [&str; 7] = [
        "HOME",
        "LD_LIBRARY_PATH",
        "XDG_RUNTIME_DIR",
        "PYENV_ROOT",
        "PYENV_VERSION",
        "VOLTA_HOME",
        "ASDF_DATA_DIR",
    ];
    let mut command = tokio::process::Command::new(program);
    let kept = KEPT.into_iter().filter_map(|name| Some((name, std::env::var_os(name)?)));
    let path = std::env::join_paths(crate::config::secret::trusted_search_path()).unwrap_or_default();
    command.env_clear().envs(kept).env("PATH", path).stdin(std::process::Stdio::null()).kill_on_drop(true);
    command
}

async fn finish(command: &mut tokio::process::Command) -> Result<std::process::Output> {
    let in_time = tokio::time::timeout(TIMEOUT, command.output()).await.ok();
    Ok(in_time.with_context(|| format!("it did not finish within {} seconds", TIMEOUT.as_secs()))??)
}
