//! Signing in with OpenID Connect: the code flow, with PKCE, a state and a nonce.
//!
//! The page that begins a sign-in keeps its secrets, sealed, and hands them back with the provider's code. So any
//! replica can finish it, no other browser can, and an unauthenticated caller who begins one causes no write.

mod claims;
mod client;
mod discovery;
mod graph;
mod http;
mod identity;
mod jwt;

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use self::client::Client;
use super::caller::Holder;
use super::rate_limit::FailedSignIns;
use crate::admin::listener::Admin;
use crate::base::clock::Timestamp;
use crate::base::crypto::{random_text, same_secret};
use crate::config::access::Oidc;

/// The console's page to which the provider sends the browser back.
pub const RETURN_PATH: &str = "/sign-in";
const SEALED_AS: &str = "a sign-in";
const FINISH_WITHIN: Duration = Duration::from_secs(10 * 60);
/// 260 random bits. PKCE needs at least 43 characters.
const SECRET_LENGTH: usize = 52;

#[derive(Default)]
pub struct Provider {
    /// Counted separately from wrong tokens, so that a script with an old token cannot lock people out.
    pub failures: FailedSignIns,
    discovered: discovery::Cache,
}

#[derive(Serialize, Deserialize)]
struct Secrets {
    state: String,
    nonce: String,
    verifier: String,
    expires_at: Timestamp,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "OidcFlow")]
pub struct Begun {
    /// Where to send the browser.
    url: String,
    /// To keep for `/v1/sign-in`, for up to ten minutes.
    flow: String,
}

#[derive(Deserialize, JsonSchema)]
pub struct Returned {
    flow: String,
    code: String,
    state: String,
}

pub async fn begin(admin: &Admin, config: &Oidc) -> Result<Begun> {
    let [state, nonce, verifier] = [SECRET_LENGTH; 3].map(random_text);
    let secrets = Secrets { state, nonce, verifier, expires_at: Timestamp::now().after(FINISH_WITHIN) };
    let url = Client::new(admin, config).await?.authorization_url(&secrets)?;
    let secrets = serde_json::to_vec(&secrets)?;
    let sealed = admin.gate.store.key().seal(SEALED_AS, &secrets)?;
    Ok(Begun { url, flow: hex::encode(sealed) })
}

pub async fn finish(admin: &Admin, config: &Oidc, returned: Returned) -> Result<Holder> {
    let sealed = hex::decode(returned.flow).unwrap_or_default();
    let opened = admin.gate.store.key().open(SEALED_AS, sealed).unwrap_or_default();
    let secrets = serde_json::from_slice(&opened)
        .ok()
        .filter(|secrets: &Secrets| same_secret(secrets.state.as_bytes(), returned.state.as_bytes()))
        .context("it was not begun in this browser tab")?;
    ensure!(!secrets.expires_at.has_passed(), "it took over ten minutes");

    let client = Client::new(admin, config).await?;
    let tokens = client.exchange(&returned.code, &secrets.verifier).await;
    let tokens = tokens.context("the provider did not exchange the code")?;
    let id_token = tokens.id_token.context("the provider gave no ID token")?;
    let claims =
        client.verifier().id_token(&id_token, &secrets.nonce).context("the ID token is not valid")?;

    let access = &admin.gate.settings().config.access;
    let identity = identity::identify(&client, (access, config), &claims, &tokens.access_token).await?;
    identity.check(access, config)?;
    if let Some(why) = identity.why_groups_are_unknown() {
        let why = admin.gate.keyring.scrubber().scrub_text(why).into_owned();
        tracing::warn!("{} has signed in with no groups: {why}", identity.person.name.as_str());
    }
    if access.launchers_in_doubt(&identity.person).next().is_some() {
        tracing::warn!(
            "{} has signed in with no verified address or with unknown groups, so each earlier `[[access.launcher]]` \
             that could name them limits them too",
            identity.person.name.as_str()
        );
    }
    Ok(Holder::SignedIn { issuer: config.issuer.clone(), person: identity.person })
}
