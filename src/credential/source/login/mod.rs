//! A coding agent's subscription login. Its file stays the one copy: a refresh token works once, so the user's
//! own program would be logged out if Tollgate kept the next one to itself.

mod claude;
mod codex;
mod file;

use std::time::Duration;

use anyhow::{Context, Result};
use http::Request;
use http::header::CONTENT_TYPE;
use serde_json::{Value, json};

use super::oauth::Tokens;
use crate::base::clock::Timestamp;
use crate::config::secret::{Cli, Endpoint, Login, SecretSource};
use crate::config::values::List;
use crate::credential::broker::Fetcher;
use crate::credential::cache::Lease;
use crate::credential::keyring::Secret;

/// Shorter than the programs' own margin, so that a program running outside Tollgate refreshes first.
const REFRESH_BEFORE: Duration = Duration::from_secs(60);
/// How soon a refresh by the user's own program is noticed.
const REREAD_AFTER: Duration = Duration::from_secs(1);
const RETRY_AFTER: Duration = Duration::from_secs(10);

/// What differs between the programs. `login` is the file's content.
struct Format {
    token_url: &'static str,
    client_id: &'static str,
    /// A JSON pointer.
    refresh_token: &'static str,
    /// The directory, beside the file, that is made for the time of a refresh.
    lock: &'static str,
    sign_in: &'static str,
    expiry: fn(login: &Value) -> Option<Timestamp>,
    update: fn(login: &mut Value, &Tokens),
    /// Is built from a list of harmless fields, so that a new kind of secret in the file is not passed on.
    stand_in: fn(login: &Value, stand_in: &str, until: Timestamp) -> Value,
}

fn format_of(config: &Login) -> &'static Format {
    match config.cli {
        Cli::ClaudeCode => &claude::FORMAT,
        Cli::Codex => &codex::FORMAT,
    }
}

/// The file as the agent sees it. It does not expire before `until`, so the agent never tries to refresh it.
pub fn with_stand_in(config: &Login, stand_in: &str, until: Timestamp) -> Option<String> {
    let login = file::read(&config.file).ok()?;
    Some((format_of(config).stand_in)(&login, stand_in, until).to_string())
}

/// Claude Code chooses its model by the plan, which a token in a variable does not tell it.
pub fn plan_variable(config: &Login) -> Option<(String, String)> {
    let login = file::read(&config.file).ok()?;
    let plan = text_at(&login, "/claudeAiOauth/subscriptionType").filter(|plan| !plan.contains('\0'))?;
    Some(("CLAUDE_CODE_SUBSCRIPTION_TYPE".into(), plan.into()))
}

/// The token as it is stored, which may have expired.
pub fn learn(fetcher: &Fetcher, config: &Login) -> Result<Secret> {
    lasting_token(fetcher, config).map_or_else(|| remember(fetcher, config, &file::read(&config.file)?), Ok)
}

pub async fn access_token(fetcher: &Fetcher, config: &Login) -> Result<Lease<Secret>> {
    if let Some(token) = lasting_token(fetcher, config) {
        return Ok(Lease::lasting(token, fetcher.refresh));
    }
    let (format, login) = (format_of(config), file::read_with_retries(&config.file).await?);
    let token = remember(fetcher, config, &login)?;
    let Some(left) = time_left_if_due(format, &login) else { return Ok(Lease::lasting(token, REREAD_AFTER)) };
    match refresh(fetcher, config).await {
        Ok(login) => Ok(Lease::lasting(remember(fetcher, config, &login)?, REREAD_AFTER)),
        Err(_) if left > RETRY_AFTER => Ok(Lease::lasting(token, RETRY_AFTER)),
        Err(error) => {
            Err(error.context(format!("cannot refresh the login (to renew it, run `{}`)", format.sign_in)))
        }
    }
}

fn lasting_token(fetcher: &Fetcher, config: &Login) -> Option<Secret> {
    fetcher.broker.keyring.read(&SecretSource::Env(List(vec![config.variable.clone()?]))).ok()
}

fn time_left_if_due(format: &Format, login: &Value) -> Option<Duration> {
    (format.expiry)(login).map(Timestamp::remaining).filter(|left| *left < REFRESH_BEFORE)
}

/// Has both tokens scrubbed, and returns the access token.
fn remember(fetcher: &Fetcher, config: &Login, login: &Value) -> Result<Secret> {
    let (keyring, format) = (&fetcher.broker.keyring, format_of(config));
    text_at(login, format.refresh_token).map(|token| keyring.remember(token)).transpose()?;
    let token = text_at(login, config.cli.access_token());
    keyring.remember(token.with_context(|| format!("there is no login; run `{}`", format.sign_in))?)
}

async fn refresh(fetcher: &Fetcher, config: &Login) -> Result<Value> {
    let format = format_of(config);
    let _lock = file::Lock::take(config.file.with_file_name(format.lock)).await?;
    let _shutdown_guard = fetcher.broker.shutdown_guard();
    let before = file::read_with_retries(&config.file).await?;
    if time_left_if_due(format, &before).is_none() {
        return Ok(before);
    }
    // Check that the file is writable before the single-use refresh token is spent.
    file::open_for_writing(&config.file)?;
    let used = text_at(&before, format.refresh_token).context("it has no refresh token")?;
    let url: Endpoint = format.token_url.parse().map_err(anyhow::Error::msg)?;
    let head = Request::post(&url.path).header(CONTENT_TYPE, "application/json");
    let body = json!({"grant_type": "refresh_token", "refresh_token": used, "client_id": format.client_id});
    let tokens = Tokens::get(fetcher, &url, head, body.to_string()).await?;
    tokens.access()?;

    // The user may have signed in or out meanwhile, and the file's other parts may have changed.
    let mut login = file::read_with_retries(&config.file).await?;
    if text_at(&login, format.refresh_token) == Some(used) {
        for (pointer, name) in
            [(config.cli.access_token(), "access_token"), (format.refresh_token, "refresh_token")]
        {
            set(&mut login, pointer, tokens.text(name));
        }
        (format.update)(&mut login, &tokens);
        file::overwrite(&config.file, &login)?;
    }
    Ok(login)
}

fn text_at<'a>(login: &'a Value, pointer: &str) -> Option<&'a str> {
    login.pointer(pointer)?.as_str().filter(|text| !text.is_empty())
}

/// Sets a member of an object that exists. With no value, the old one stays.
fn set(login: &mut Value, pointer: &str, value: Option<impl Into<Value>>) {
    if let Some(((parent, name), value)) = pointer.rsplit_once('/').zip(value)
        && let Some(Value::Object(members)) = login.pointer_mut(parent)
    {
        members.insert(name.to_owned(), value.into());
    }
}
