//! Signing in with OpenID Connect: the code flow, with PKCE, a state and a nonce.
//!
//! The page that begins a sign-in keeps its secrets, sealed, and hands them back with the provider's code. So any
//! replica can finish it, no other browser can, and a stranger who begins one causes no write.

use std::pin::Pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use bytes::Bytes;
use openidconnect::core::{
    CoreAuthDisplay, CoreAuthPrompt, CoreAuthenticationFlow, CoreClientAuthMethod, CoreErrorResponseType,
    CoreGenderClaim, CoreJsonWebKey, CoreJweContentEncryptionAlgorithm, CoreJwsSigningAlgorithm,
    CoreProviderMetadata, CoreRevocableToken, CoreRevocationErrorResponse, CoreTokenIntrospectionResponse,
    CoreTokenType,
};
use openidconnect::{
    AdditionalClaims, AsyncHttpClient, AuthType, AuthorizationCode, ClientId, ClientSecret, CsrfToken,
    EmptyExtraTokenFields, EndUserEmail, EndpointMaybeSet, EndpointNotSet, EndpointSet, HttpRequest,
    HttpResponse, IdTokenFields, IssuerUrl, Nonce, OAuth2TokenResponse, PkceCodeChallenge, PkceCodeVerifier,
    RedirectUrl, Scope, StandardErrorResponse, StandardTokenResponse, TokenResponse, UserInfoClaims,
};
use secrecy::ExposeSecret;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use tokio::sync::Mutex;

use super::caller::Holder;
use super::failures::Failures;
use super::listener::Admin;
use crate::base::clock::Timestamp;
use crate::base::crypto::same_secret;
use crate::base::json::one_or_many;
use crate::config::access::{Name, Oidc, Person};
use crate::config::secret::Endpoint;
use crate::upstream::Upstream;

/// The console's page to which the provider sends the browser back.
pub const RETURN_PATH: &str = "/sign-in";
const SEALED_AS: &str = "a sign-in";
const FINISH_WITHIN: Duration = Duration::from_secs(10 * 60);
/// How long the provider's endpoints and keys are kept, or the failure to get them. Anybody can make Tollgate ask.
const KEEP_METADATA: Duration = Duration::from_secs(10);
const PATIENCE: Duration = Duration::from_secs(15);
const MAX_REPLY: usize = 1 << 20;

#[derive(Debug, Serialize, Deserialize)]
struct OtherClaims {
    #[serde(flatten)]
    all: Map<String, Value>,
}

impl AdditionalClaims for OtherClaims {}

type IdFields = IdTokenFields<
    OtherClaims,
    EmptyExtraTokenFields,
    CoreGenderClaim,
    CoreJweContentEncryptionAlgorithm,
    CoreJwsSigningAlgorithm,
>;

type Client = openidconnect::Client<
    OtherClaims,
    CoreAuthDisplay,
    CoreGenderClaim,
    CoreJweContentEncryptionAlgorithm,
    CoreJsonWebKey,
    CoreAuthPrompt,
    StandardErrorResponse<CoreErrorResponseType>,
    StandardTokenResponse<IdFields, CoreTokenType>,
    CoreTokenIntrospectionResponse,
    CoreRevocableToken,
    CoreRevocationErrorResponse,
    EndpointSet,
    EndpointNotSet,
    EndpointNotSet,
    EndpointNotSet,
    EndpointMaybeSet,
    EndpointMaybeSet,
>;

#[derive(Default)]
pub struct Provider {
    /// Counted apart from wrong tokens, so that a script with an old one locks no person out.
    pub failures: Failures,
    discovered: Mutex<Option<Discovered>>,
}

struct Discovered {
    issuer: String,
    at: Instant,
    metadata: Result<CoreProviderMetadata, String>,
}

#[derive(Serialize, Deserialize)]
struct Secrets {
    state: CsrfToken,
    nonce: Nonce,
    verifier: PkceCodeVerifier,
    expires_at: Timestamp,
}

#[derive(Serialize)]
pub struct Begun {
    url: String,
    flow: String,
}

#[derive(Deserialize)]
pub struct Returned {
    flow: String,
    code: String,
    state: String,
}

pub async fn begin(admin: &Admin, config: &Oidc) -> Result<Begun> {
    let (challenge, verifier) = PkceCodeChallenge::new_random_sha256();
    let (url, state, nonce) = client(admin, config)
        .await?
        .authorize_url(CoreAuthenticationFlow::AuthorizationCode, CsrfToken::new_random, Nonce::new_random)
        .add_scope(Scope::new("email".into()))
        .add_scopes(config.scopes.iter().cloned().map(Scope::new))
        .set_pkce_challenge(challenge)
        .url();
    endpoint(url.as_str()).context("cannot use the provider's sign-in page")?;
    let expires_at = Timestamp::now().after(FINISH_WITHIN);
    let secrets = serde_json::to_vec(&Secrets { state, nonce, verifier, expires_at })?;
    let sealed = admin.gate.store.read(move |tx| tx.key.seal(SEALED_AS, &secrets)).await?;
    Ok(Begun { url: url.into(), flow: hex::encode(sealed) })
}

pub async fn finish(admin: &Admin, config: &Oidc, returned: Returned) -> Result<Holder> {
    let sealed = hex::decode(returned.flow).unwrap_or_default();
    let opened =
        admin.gate.store.read(move |tx| Ok(tx.key.open(SEALED_AS, sealed).unwrap_or_default())).await?;
    let secrets = serde_json::from_slice(&opened)
        .ok()
        .filter(|secrets: &Secrets| same_secret(secrets.state.secret().as_bytes(), returned.state.as_bytes()))
        .context("it was not begun in this browser tab")?;
    ensure!(!secrets.expires_at.has_passed(), "it took over ten minutes");

    let (client, http) = (client(admin, config).await?, Http(admin.gate.settings().upstream.clone()));
    let exchange =
        client.exchange_code(AuthorizationCode::new(returned.code))?.set_pkce_verifier(secrets.verifier);
    let tokens = exchange.request_async(&http).await.context("the provider did not exchange the code")?;
    let id_token = tokens.id_token().context("the provider gave no ID token")?;
    let claims =
        id_token.claims(&client.id_token_verifier(), &secrets.nonce).context("the ID token is not valid")?;

    let groups_claim = config.groups_claim.as_deref().unwrap_or("groups");
    let mut name = verified(claims.email(), claims.email_verified());
    let mut groups = claims.additional_claims().groups(groups_claim);
    // Many providers keep these out of the ID token.
    if (name.is_none() || groups.is_none())
        && let Ok(asking) = client.user_info(tokens.access_token().clone(), Some(claims.subject().clone()))
    {
        let info: UserInfoClaims<OtherClaims, CoreGenderClaim> =
            asking.request_async(&http).await.context("the provider did not say who you are")?;
        name = name.or(verified(info.email(), info.email_verified()));
        groups = groups.or(info.additional_claims().groups(groups_claim));
    }
    // With no `@` in it, a subject cannot pass for an email address.
    let subject = || format!("oidc:{}", claims.subject().replace('%', "%25").replace('@', "%40")).parse();
    let name = name
        .map_or_else(subject, Ok)
        .map_err(|why| anyhow!("the provider's name for you is of no use: {why}"))?;
    Ok(Holder::SignedIn {
        issuer: config.issuer.clone(),
        person: Person { name, groups: groups.unwrap_or_default() },
    })
}

fn verified(email: Option<&EndUserEmail>, is_verified: Option<bool>) -> Option<Name> {
    email.filter(|email| is_verified == Some(true) && email.contains('@'))?.parse().ok()
}

impl OtherClaims {
    fn groups(&self, claim: &str) -> Option<Vec<String>> {
        let groups = one_or_many(self.all.get(claim)?);
        Some(groups.iter().filter_map(|group| group.as_str().map(str::to_owned)).collect())
    }
}

async fn client(admin: &Admin, config: &Oidc) -> Result<Client> {
    let metadata = discover(admin, &config.issuer).await?;
    let secret = config.client_secret.as_ref().map(|source| admin.gate.keyring.read(source)).transpose();
    let secret = secret.context("cannot use `access.oidc.client_secret`")?;
    let secret = secret.map(|secret| ClientSecret::new(secret.expose_secret().to_owned()));
    let takes_basic = metadata
        .token_endpoint_auth_methods_supported()
        .is_none_or(|methods| methods.contains(&CoreClientAuthMethod::ClientSecretBasic));
    Ok(Client::from_provider_metadata(metadata, ClientId::new(config.client_id.clone()), secret)
        .set_auth_type(if takes_basic { AuthType::BasicAuth } else { AuthType::RequestBody })
        .set_redirect_uri(RedirectUrl::new(format!("{}{RETURN_PATH}", admin.links.base()))?))
}

async fn discover(admin: &Admin, issuer: &str) -> Result<CoreProviderMetadata> {
    let mut last = admin.provider.discovered.lock().await;
    let fresh = match last.take().filter(|last| last.issuer == issuer && last.at.elapsed() < KEEP_METADATA) {
        Some(fresh) => fresh,
        None => {
            let http = Http(admin.gate.settings().upstream.clone());
            let metadata =
                CoreProviderMetadata::discover_async(IssuerUrl::new(issuer.to_owned())?, &http).await;
            let metadata = metadata.map_err(|error| format!("{:#}", anyhow::Error::from(error)));
            Discovered { issuer: issuer.to_owned(), at: Instant::now(), metadata }
        }
    };
    last.insert(fresh).metadata.clone().map_err(|why| anyhow!("cannot use `access.oidc.issuer`: {why}"))
}

/// Whatever URL the provider names, it must be HTTPS or on loopback.
fn endpoint(url: &str) -> std::io::Result<Endpoint> {
    url.parse().map_err(|why: String| std::io::Error::other(why))
}

/// Calls the provider as Tollgate calls anything that the operator chose. It follows no redirect.
struct Http(Arc<Upstream>);

impl<'c> AsyncHttpClient<'c> for Http {
    type Error = std::io::Error;
    type Future = Pin<Box<dyn Future<Output = std::io::Result<HttpResponse>> + Send + 'c>>;

    fn call(&'c self, mut request: HttpRequest) -> Self::Future {
        Box::pin(async move {
            let Endpoint { target, path } = endpoint(&request.uri().to_string())?;
            *request.uri_mut() = path.parse().map_err(std::io::Error::other)?;
            let reply = self.0.call(&target, request.map(Bytes::from), PATIENCE, MAX_REPLY).await;
            Ok(reply.map_err(|error| std::io::Error::other(format!("{error:#}")))?.map(Vec::from))
        })
    }
}
