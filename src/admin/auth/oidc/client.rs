//! The three requests of the code flow: authorization, token and user info.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use aws_lc_rs::digest::{SHA256, digest};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use bytes::Bytes;
use http::header::{AUTHORIZATION, CONTENT_TYPE};
use http::{Method, Request};
use secrecy::ExposeSecret;
use serde::Deserialize;

use super::claims::Claims;
use super::discovery::Metadata;
use super::http::send;
use super::jwt::Verifier;
use super::{RETURN_PATH, Secrets, graph};
use crate::admin::listener::Admin;
use crate::base::basic;
use crate::config::access::Oidc;
use crate::config::secret::Endpoint;
use crate::credential::keyring::Secret;
use crate::upstream::Upstream;

pub struct Client<'a> {
    config: &'a Oidc,
    secret: Option<Secret>,
    redirect_uri: String,
    metadata: Arc<Metadata>,
    upstream: Arc<Upstream>,
}

#[derive(Deserialize)]
pub struct Tokens {
    pub access_token: String,
    pub id_token: Option<String>,
}

impl<'a> Client<'a> {
    pub async fn new(admin: &Admin, config: &'a Oidc) -> Result<Self> {
        let upstream = admin.gate.settings().upstream.clone();
        let metadata = admin.provider.discovered.get(&upstream, &config.issuer).await?;
        let secret = config.client_secret.as_ref().map(|source| admin.gate.keyring.read(source)).transpose();
        let secret = secret.context("cannot use `access.oidc.client_secret`")?;
        let redirect_uri = format!("{}{RETURN_PATH}", admin.links.base());
        Ok(Self { config, secret, redirect_uri, metadata, upstream })
    }

    /// Microsoft Graph is asked at the host of the user info endpoint, so the access token goes nowhere new.
    pub async fn groups_from_graph(&self, access_token: &str) -> Result<Vec<String>> {
        let url =
            self.metadata.userinfo_endpoint.as_ref().context("the provider has no user info endpoint")?;
        let Endpoint { target, .. } = url.parse().map_err(anyhow::Error::msg)?;
        graph::groups(&self.upstream, &target, access_token).await
    }

    pub fn verifier(&self) -> Verifier<'_> {
        Verifier {
            provider: &self.metadata,
            client_id: &self.config.client_id,
            secret: self.secret.as_deref(),
        }
    }

    pub fn authorization_url(&self, secrets: &Secrets) -> Result<String> {
        let page = &self.metadata.authorization_endpoint;
        // The browser is sent there, so it must not be a `javascript:` URL, for one.
        page.parse::<Endpoint>()
            .map_err(anyhow::Error::msg)
            .context("cannot use the provider's sign-in page")?;
        let scopes = ["openid", "email"].into_iter().chain(self.config.scopes.iter().map(String::as_str));
        let query = form(&[
            ("response_type", "code"),
            ("client_id", &self.config.client_id),
            ("redirect_uri", &self.redirect_uri),
            ("scope", &scopes.collect::<Vec<_>>().join(" ")),
            ("state", &secrets.state),
            ("nonce", &secrets.nonce),
            ("code_challenge", &BASE64_URL_SAFE_NO_PAD.encode(digest(&SHA256, secrets.verifier.as_bytes()))),
            ("code_challenge_method", "S256"),
        ]);
        Ok(format!("{page}{}{query}", if page.contains('?') { '&' } else { '?' }))
    }

    pub async fn exchange(&self, code: &str, verifier: &str) -> Result<Tokens> {
        let mut head =
            Request::builder().method(Method::POST).header(CONTENT_TYPE, "application/x-www-form-urlencoded");
        let mut fields = vec![
            ("grant_type", "authorization_code"),
            ("code", code),
            ("code_verifier", verifier),
            ("redirect_uri", &self.redirect_uri),
        ];
        let id = self.config.client_id.as_str();
        let takes_basic = (self.metadata.token_endpoint_auth_methods_supported.as_ref())
            .is_none_or(|methods| methods.iter().any(|method| method == "client_secret_basic"));
        match self.secret.as_deref().map(ExposeSecret::expose_secret) {
            Some(secret) if takes_basic => {
                // RFC 6749, section 2.3.1: both are form-encoded first.
                let login = [id, secret]
                    .map(|part| form_urlencoded::byte_serialize(part.as_bytes()).collect::<String>());
                head = head.header(AUTHORIZATION, basic::header(&login.join(":")));
            }
            Some(secret) => fields.extend([("client_id", id), ("client_secret", secret)]),
            None => fields.push(("client_id", id)),
        }
        let reply = send(&self.upstream, &self.metadata.token_endpoint, head, form(&fields).into()).await?;
        // The parser's error could quote a token.
        serde_json::from_slice(reply.body()).ok().context("its reply has no access token")
    }

    /// None if the provider has no such endpoint.
    pub async fn user_info(&self, access_token: &str, subject: &str) -> Result<Option<Claims>> {
        let Some(url) = &self.metadata.userinfo_endpoint else { return Ok(None) };
        let head = Request::builder().header(AUTHORIZATION, format!("Bearer {access_token}"));
        let reply = send(&self.upstream, url, head, Bytes::new()).await?;
        let is_signed = (reply.headers().get(CONTENT_TYPE))
            .is_some_and(|kind| kind.as_bytes().to_ascii_lowercase().starts_with(b"application/jwt"));
        let claims: Claims = if is_signed {
            self.verifier().user_info(str::from_utf8(reply.body())?)?
        } else {
            serde_json::from_slice(reply.body())?
        };
        ensure!(claims.sub == subject, "its answer is about somebody else");
        Ok(Some(claims))
    }
}

fn form(fields: &[(&str, &str)]) -> String {
    form_urlencoded::Serializer::new(String::new()).extend_pairs(fields).finish()
}
