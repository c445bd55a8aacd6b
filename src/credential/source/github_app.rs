//! A GitHub App's installation token, narrowed for one run and revoked when that ends.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use bytes::Bytes;
use http::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE};
use http::{Method, Request};
use secrecy::ExposeSecret;
use serde_json::{Value, json};

use super::jwt::SigningKey;
use crate::base::clock::Timestamp;
use crate::base::text::{shorten, visible};
use crate::config::secret::{Endpoint, GithubApp};
use crate::credential::broker::Fetcher;
use crate::credential::cache::Lease;
use crate::credential::keyring::Secret;
use crate::run::Run;

const USUAL_API: &str = "https://api.github.com";
const REVOKE_ATTEMPTS: usize = 3;

pub async fn private_key(fetcher: &Fetcher, config: &GithubApp) -> Result<SigningKey> {
    SigningKey::read(fetcher.text(&config.private_key).await?.expose_secret(), &fetcher.broker.keyring)
}

pub async fn mint(fetcher: Fetcher, config: GithubApp, run: Arc<Run>) -> Result<Lease<Secret>> {
    let url = config.api_url.clone().map_or_else(|| USUAL_API.parse(), Ok).map_err(anyhow::Error::msg)?;
    let jwt = private_key(&fetcher, &config).await?.sign(json!({"iss": config.app_id}), None)?;
    let (api, repositories) = (Api { fetcher, url }, &config.repositories);

    let first = format!("{}/{}", repositories.owner, repositories.names.first().map_or("", String::as_str));
    let installation = api.call(Method::GET, &format!("repos/{first}/installation"), &jwt, None).await;
    let installation =
        installation.with_context(|| format!("cannot find the app's installation on {first}"))?;
    let id = installation["id"].as_u64().context("GitHub named no installation")?;

    let shutdown_guard = api.fetcher.broker.shutdown_guard();
    let narrowed = json!({"repositories": repositories.names, "permissions": config.permissions});
    let path = format!("app/installations/{id}/access_tokens");
    let minted = api.call(Method::POST, &path, &jwt, Some(narrowed)).await.context("cannot get a token")?;
    let token =
        api.fetcher.broker.keyring.remember(minted["token"].as_str().context("GitHub gave no token")?)?;
    let expiry: Timestamp =
        serde_json::from_value(minted["expires_at"].clone()).ok().context("GitHub gave no expiry")?;

    api.fetcher.broker.keyring.expires(&token, expiry);
    let lease = Lease::until(token.clone(), expiry);
    tokio::spawn(async move {
        let _shutdown_guard = shutdown_guard;
        tokio::select! {
            () = expiry.reached() => return,
            () = run.ended() => {}
            () = api.fetcher.broker.closing() => {}
        }
        if let Err(error) = api.revoke(&token).await {
            let why = api.fetcher.broker.describe(&error);
            tracing::warn!("cannot revoke the GitHub token of {}, which expires at {expiry}: {why}", run.id);
        }
    });
    Ok(lease)
}

struct Api {
    fetcher: Fetcher,
    url: Endpoint,
}

impl Api {
    async fn revoke(&self, token: &Secret) -> Result<Value> {
        let attempt = || self.call(Method::DELETE, "installation/token", token.expose_secret(), None);
        for _ in 1..REVOKE_ATTEMPTS {
            if let Ok(reply) = attempt().await {
                return Ok(reply);
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        attempt().await
    }

    async fn call(&self, method: Method, path: &str, bearer: &str, json: Option<Value>) -> Result<Value> {
        let request = Request::builder()
            .method(method)
            .uri(self.url.join(path))
            .header(AUTHORIZATION, format!("Bearer {bearer}"))
            .header(ACCEPT, "application/vnd.github+json")
            .header(CONTENT_TYPE, "application/json")
            .body(json.map_or_else(Bytes::new, |json| json.to_string().into()))?;
        let reply = self.fetcher.call(&self.url.target, request).await?;
        let content: Value = serde_json::from_slice(reply.body()).unwrap_or_default();
        if !reply.status().is_success() {
            // Scrubbed before it is shortened, which could cut a secret in two.
            let message = content["message"].as_str().unwrap_or("no message").replace(bearer, "***");
            let message = self.fetcher.broker.keyring.scrubber().scrub_text(&message).into_owned();
            bail!(
                "GitHub answered with status {} ({})",
                reply.status().as_u16(),
                visible(&shorten(&message, 200))
            );
        }
        Ok(content)
    }
}
