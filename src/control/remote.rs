//! The admin API of the gateway that `TOLLGATE_URL` names.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use http::Method;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use secrecy::{ExposeSecret, SecretString};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::client::Client;
use crate::approval::Approval;
use crate::base::crypto::hash;
use crate::config::file::Url;
use crate::config::{Config, Options};
use crate::run::status::RunStatus;

pub const URL_VARIABLE: &str = "TOLLGATE_URL";
const TOKEN_VARIABLE: &str = "TOLLGATE_TOKEN";
/// Verifying a long audit log takes a while.
const TIMEOUT: Duration = Duration::from_secs(300);

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'_');

/// The gateway rejected the token. Unlike other failures, this is not worth retrying.
#[derive(Debug, thiserror::Error)]
#[error("{0} does not accept {TOKEN_VARIABLE}: {1}")]
pub struct TokenRejected(String, String);

pub struct Remote {
    client: Client,
    url: Url,
    authorization: SecretString,
}

impl Remote {
    /// None if the environment names no gateway.
    pub fn named(options: &Options, config: &Config) -> Result<Option<Self>> {
        let Some(url) = options.env.get(URL_VARIABLE) else { return Ok(None) };
        let url = url.parse().map_err(|error| anyhow!("cannot use {URL_VARIABLE}: {error}"))?;
        let token = options.env.get(TOKEN_VARIABLE).with_context(|| {
            format!(
                "{URL_VARIABLE} is set and {TOKEN_VARIABLE} is not; `tollgate tokens create` on the gateway makes one"
            )
        })?;
        options.env.check_destination(URL_VARIABLE, Some(token))?;
        let client = Client::new(&config.upstream, TIMEOUT)?;
        Ok(Some(Self { client, url, authorization: format!("Bearer {token}").into() }))
    }

    /// For a caller that asks again and again, and must not hang on a replica that has gone silent.
    pub fn with_timeout(self, config: &Config, timeout: Duration) -> Result<Self> {
        Ok(Self { client: Client::new(&config.upstream, timeout)?, ..self })
    }

    pub fn token(&self) -> &str {
        self.authorization.expose_secret().trim_start_matches("Bearer ")
    }

    pub fn approval_link(&self, id: &str) -> String {
        format!("{}/approvals/{}", self.url.target, segment(id))
    }

    /// The held calls of a run and its children that this token can approve now.
    pub async fn answerable(&self, run: &str) -> Result<Vec<Approval>> {
        self.get(&format!("/runs/{}/held?answerable=true", segment(run))).await
    }

    /// Ends a run whose command has exited.
    pub async fn finish(&self, id: &str) -> Result<RunStatus> {
        self.post(&format!("/runs/{}/stop", segment(id)), &serde_json::json!({ "exited": true })).await
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        self.call(Method::GET, path, None).await
    }

    pub async fn post<T: DeserializeOwned>(&self, path: &str, body: &impl Serialize) -> Result<T> {
        self.call(Method::POST, path, Some(serde_json::to_vec(body)?)).await
    }

    async fn call<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        body: Option<Vec<u8>>,
    ) -> Result<T> {
        let (target, path) = (&self.url.target, format!("{}/v1{path}", self.url.path.trim_end_matches('/')));
        let headers = [("authorization", self.authorization.expose_secret())];
        let reply = self.client.send(method, target, &path, &headers, body.map(Into::into)).await;
        let reply = reply.with_context(|| format!("cannot reach the gateway that {URL_VARIABLE} names"))?;
        let status = reply.status();
        let stranger =
            || format!("{target} ({URL_VARIABLE}) answered {status}, and not as an admin listener does");
        if status.is_success() {
            return serde_json::from_slice(reply.body()).with_context(stranger);
        }
        let problem: Value = serde_json::from_slice(reply.body()).unwrap_or_default();
        match (problem["code"].as_str(), problem["message"].as_str()) {
            (Some("unauthorized"), Some(why)) => bail!(TokenRejected(target.to_string(), why.into())),
            (Some(_), Some(message)) => bail!("{message}"),
            _ => bail!(stranger()),
        }
    }
}

/// Where a gateway's CA is kept for clients. Each gateway has its own, and none is this machine's.
pub fn trust_directory(certificate: &str) -> Result<PathBuf> {
    let name = hex::encode(&hash([certificate.as_bytes()])[..8]);
    Ok(Options::state_directory()?.join("gateways").join(name))
}

/// An id as one segment of a path, whatever was typed.
pub fn segment(id: &str) -> String {
    utf8_percent_encode(id, ESCAPED).to_string()
}

/// The fields of a struct that are set, as a query string.
pub fn query(fields: &impl Serialize) -> Result<String> {
    let mut query = form_urlencoded::Serializer::new(String::new());
    for (name, value) in serde_json::to_value(fields)?.as_object().into_iter().flatten() {
        match value {
            Value::Null => continue,
            Value::String(text) => query.append_pair(name, text),
            other => query.append_pair(name, &other.to_string()),
        };
    }
    Ok(query.finish())
}
