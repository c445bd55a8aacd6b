//! The provider's endpoints and signing keys.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use jsonwebtoken::jwk::Jwk;
use serde::Deserialize;
use serde_json::Value;
use tokio::sync::Mutex;

use super::http::get_json;
use crate::upstream::Upstream;

/// How long a result is cached, even a failure, since unauthenticated callers can trigger a fetch.
const KEEP: Duration = Duration::from_secs(10);

#[derive(Deserialize)]
pub struct Metadata {
    pub issuer: String,
    pub authorization_endpoint: String,
    pub token_endpoint: String,
    pub userinfo_endpoint: Option<String>,
    pub token_endpoint_auth_methods_supported: Option<Vec<String>>,
    pub id_token_signing_alg_values_supported: Vec<String>,
    jwks_uri: String,
    #[serde(skip)]
    pub keys: Vec<Jwk>,
}

#[derive(Deserialize)]
struct KeySet {
    keys: Vec<Value>,
}

#[derive(Default)]
pub struct Cache(Mutex<Option<Entry>>);

struct Entry {
    issuer: String,
    at: Instant,
    metadata: Result<Arc<Metadata>, String>,
}

impl Cache {
    pub async fn get(&self, upstream: &Upstream, issuer: &str) -> Result<Arc<Metadata>> {
        let mut last = self.0.lock().await;
        let fresh = match last.take().filter(|last| last.issuer == issuer && last.at.elapsed() < KEEP) {
            Some(fresh) => fresh,
            None => {
                let metadata = fetch(upstream, issuer).await.map_err(|error| format!("{error:#}"));
                Entry { issuer: issuer.to_owned(), at: Instant::now(), metadata }
            }
        };
        last.insert(fresh).metadata.clone().map_err(|why| anyhow!("cannot use `access.oidc.issuer`: {why}"))
    }
}

async fn fetch(upstream: &Upstream, issuer: &str) -> Result<Arc<Metadata>> {
    let url = format!("{}/.well-known/openid-configuration", issuer.trim_end_matches('/'));
    let mut metadata: Metadata = get_json(upstream, &url).await.context("cannot read its configuration")?;
    ensure!(metadata.issuer == issuer, "the provider calls itself {:?}", metadata.issuer);
    let set: KeySet = get_json(upstream, &metadata.jwks_uri).await.context("cannot read its keys")?;
    // A key of an unknown kind must not make the others unusable (RFC 7517, section 5).
    metadata.keys = set.keys.into_iter().filter_map(|key| serde_json::from_value(key).ok()).collect();
    Ok(Arc::new(metadata))
}
