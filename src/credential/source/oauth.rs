//! OAuth 2 access tokens: for a client, a refresh token or a Google service account.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use http::Request;
use http::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE};
use secrecy::ExposeSecret;
use serde::Deserialize;
use serde_json::{Value, json};

use super::jwt::SigningKey;
use super::rotation;
use crate::base::basic;
use crate::base::clock::Timestamp;
use crate::config::secret::{Client, ClientAuth, Endpoint, Grant, Oauth, SecretSource};
use crate::credential::broker::Fetcher;
use crate::credential::cache::Lease;
use crate::credential::keyring::Secret;

const JWT_BEARER: &str = "urn:ietf:params:oauth:grant-type:jwt-bearer";
const GOOGLE_CLOUD: &str = "https://www.googleapis.com/auth/cloud-platform";

/// Reads and registers the secrets that are needed to get a token, without getting one.
pub async fn learn(fetcher: &Fetcher, config: &Oauth) -> Result<()> {
    match &config.grant {
        Grant::ServiceAccount(file) => service_account(fetcher, file).await.map(drop),
        Grant::ClientCredentials(client) => TokenRequest::by(fetcher, client, config).await.map(drop),
        Grant::RefreshToken(client, token) => {
            fetcher.key(token).await?;
            TokenRequest::by(fetcher, client, config).await.map(drop)
        }
    }
}

pub async fn mint(fetcher: &Fetcher, config: &Oauth) -> Result<Lease<Secret>> {
    let request = match &config.grant {
        Grant::ClientCredentials(client) => {
            TokenRequest::by(fetcher, client, config).await?.with("grant_type", "client_credentials")
        }
        Grant::RefreshToken(client, first) => {
            let (request, first) =
                (TokenRequest::by(fetcher, client, config).await?, fetcher.key(first).await?);
            return rotation::access_token(fetcher, client, request, &first).await;
        }
        Grant::ServiceAccount(file) => {
            let (account, key) = service_account(fetcher, file).await?;
            let scope =
                if config.scopes.is_empty() { GOOGLE_CLOUD.to_owned() } else { config.scopes.join(" ") };
            let claims = json!({"iss": account.client_email, "scope": scope, "aud": account.token_uri});
            let url = account.token_uri.parse().map_err(|why| anyhow::anyhow!("`token_uri`: {why}"))?;
            let request = TokenRequest::to(url, config).with("grant_type", JWT_BEARER);
            request.with("assertion", &key.sign(claims, account.private_key_id)?)
        }
    };
    let tokens = request.send(fetcher).await?;
    Ok(Lease::lasting(tokens.remember_access(fetcher)?, tokens.life(fetcher)))
}

#[derive(Deserialize)]
struct ServiceAccount {
    client_email: String,
    private_key: String,
    private_key_id: Option<String>,
    token_uri: String,
}

async fn service_account(fetcher: &Fetcher, file: &SecretSource) -> Result<(ServiceAccount, SigningKey)> {
    // serde's own error could quote the file.
    let account: Option<ServiceAccount> =
        serde_json::from_str(fetcher.text(file).await?.expose_secret()).ok();
    let account = account.context("`service_account` is not the JSON key file of a service account")?;
    let key = SigningKey::read(&account.private_key, &fetcher.broker.keyring)?;
    Ok((account, key))
}

pub struct TokenRequest {
    url: Endpoint,
    fields: Vec<(&'static str, String)>,
    basic: Option<String>,
}

impl TokenRequest {
    fn to(url: Endpoint, config: &Oauth) -> Self {
        Self {
            url,
            fields: config.resource.iter().map(|url| ("resource", url.clone())).collect(),
            basic: None,
        }
    }

    async fn by(fetcher: &Fetcher, client: &Client, config: &Oauth) -> Result<Self> {
        let mut request = Self::to(client.token_url.clone(), config);
        if !config.scopes.is_empty() {
            request = request.with("scope", &config.scopes.join(" "));
        }
        let Some(secret) = &client.secret else { return Ok(request.with("client_id", &client.id)) };
        let secret = fetcher.key(secret).await?;
        Ok(match client.auth {
            ClientAuth::Post => {
                request.with("client_id", &client.id).with("client_secret", secret.expose_secret())
            }
            ClientAuth::Basic => {
                // RFC 6749, section 2.3.1.
                let escaped =
                    |text: &str| form_urlencoded::byte_serialize(text.as_bytes()).collect::<String>();
                let login = format!("{}:{}", escaped(&client.id), escaped(secret.expose_secret()));
                Self { basic: Some(basic::header(&login)), ..request }
            }
        })
    }

    pub fn with(mut self, name: &'static str, value: &str) -> Self {
        self.fields.push((name, value.to_owned()));
        self
    }

    /// Identifies what the token is valid for.
    pub fn purpose(&self) -> String {
        format!(
            "{:?}",
            Vec::from_iter(self.fields.iter().filter(|(name, _)| ["scope", "resource"].contains(name)))
        )
    }

    pub async fn send(self, fetcher: &Fetcher) -> Result<Tokens> {
        let mut request =
            Request::post(&self.url.path).header(CONTENT_TYPE, "application/x-www-form-urlencoded");
        if let Some(header) = self.basic {
            request = request.header(AUTHORIZATION, header);
        }
        let form = form_urlencoded::Serializer::new(String::new()).extend_pairs(self.fields).finish();
        Tokens::get(fetcher, &self.url, request, form).await
    }
}

/// A token endpoint's reply.
pub struct Tokens(Value);

impl Tokens {
    pub async fn get(
        fetcher: &Fetcher,
        url: &Endpoint,
        head: http::request::Builder,
        body: String,
    ) -> Result<Self> {
        let reply =
            fetcher.call(&url.target, head.header(ACCEPT, "application/json").body(body.into())?).await?;
        let tokens = Self(serde_json::from_slice(reply.body()).unwrap_or_default());
        // GitHub reports its errors with status 200.
        if reply.status().is_success() && tokens.text("error").is_none() {
            return Ok(tokens);
        }
        // Only the code is repeated: a description may quote what was sent.
        let is_code =
            |code: &&str| code.len() <= 40 && code.bytes().all(|c| c.is_ascii_lowercase() || c == b'_');
        let code = tokens.text("error").or(tokens.0["error"]["code"].as_str()).filter(is_code);
        let code = code.map(|code| format!(" ({code})")).unwrap_or_default();
        bail!("{} gave no token, and answered with status {}{code}", url.target, reply.status().as_u16())
    }

    pub fn text(&self, name: &str) -> Option<&str> {
        self.0[name].as_str().filter(|text| !text.is_empty())
    }

    /// Some servers send a number as a string.
    pub fn seconds(&self, name: &str) -> Option<Duration> {
        self.0[name].as_u64().or_else(|| self.text(name)?.parse().ok()).map(Duration::from_secs)
    }

    pub fn access(&self) -> Result<&str> {
        self.text("access_token").context("the reply holds no `access_token`")
    }

    /// Has the access token scrubbed for as long as it may work.
    pub fn remember_access(&self, fetcher: &Fetcher) -> Result<Secret> {
        let token = fetcher.broker.keyring.remember(self.access()?)?;
        if let Some(life) = self.stated_life() {
            fetcher.broker.keyring.expires(&token, Timestamp::now().after(life));
        }
        Ok(token)
    }

    pub fn life(&self, fetcher: &Fetcher) -> Duration {
        self.stated_life().unwrap_or(fetcher.refresh)
    }

    fn stated_life(&self) -> Option<Duration> {
        self.seconds("expires_in").filter(|life| !life.is_zero())
    }
}
