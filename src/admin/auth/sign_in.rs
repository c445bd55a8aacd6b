//! Checking the credential of a call to the admin API, and signing browsers in and out.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use axum::Extension;
use axum::Json;
use axum::extract::{ConnectInfo, Request, State};
use axum::middleware::Next;
use axum::response::{NoContent, Response};
use http::header::{AUTHORIZATION, COOKIE, HOST, ORIGIN};
use http::{HeaderMap, HeaderName};
use schemars::JsonSchema;
use secrecy::ExposeSecret;
use serde::{Deserialize, Serialize};

use super::caller::{Caller, Holder};
use super::oidc;
use super::session::{BrowserCredential, SESSION_LIFE};
use crate::admin::api::extract::Body;
use crate::admin::api::problem::{Code, Problem};
use crate::admin::api::reply::WithCookie;
use crate::admin::connection_limits::AdminConnection;
use crate::admin::listener::Admin;
use crate::audit::{Kind, Record, name_of};
use crate::base::crypto::{random_text, same_secret};
use crate::base::target::split_port;
use crate::base::text::shorten;
use crate::config::access::{Oidc, Role};
use crate::control::tokens;

const SESSION_KEY: HeaderName = HeaderName::from_static("tollgate-session");

pub async fn authenticate(
    State(admin): State<Arc<Admin>>,
    ConnectInfo(peer): ConnectInfo<SocketAddr>,
    Extension(place): Extension<Arc<AdminConnection>>,
    mut request: Request,
    next: Next,
) -> Result<Response, Problem> {
    let headers = request.headers();
    let caller = identify(&admin, peer.ip(), headers).await?;
    if caller.is_browser && !request.method().is_safe() && !headers.contains_key(ORIGIN) {
        return Err(Code::Forbidden.because("a browser session must send an Origin header"));
    }
    place.keep();
    request.extensions_mut().insert(caller);
    Ok(next.run(request).await)
}

/// Whose credential a request carries, and their rights at this moment. A handler that waits must ask again.
pub async fn identify(admin: &Admin, peer: IpAddr, headers: &HeaderMap) -> Result<Caller, Problem> {
    let bearer =
        text(headers, AUTHORIZATION).split_once(' ').filter(|(kind, _)| kind.eq_ignore_ascii_case("bearer"));
    // A login proxy in front of the console may add a bearer token of its own.
    if let Some((_, token)) = bearer.filter(|_| !headers.contains_key(SESSION_KEY)) {
        return check_token(admin, peer, token).await;
    }
    let holder = session(admin, headers).holder(&admin.gate.store).await?.ok_or_else(|| {
        Code::Unauthorized
            .because("sign in, or send a bearer token from `tollgate token` or `tollgate tokens create`")
    })?;
    Caller::in_browser(admin, holder).await
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected `code`, `token` or `oidc`")]
pub enum SignIn {
    Link { code: String },
    Token { token: String, by: Option<String> },
    Provider { oidc: oidc::Returned },
}

#[derive(Serialize, JsonSchema)]
pub struct Session {
    user: String,
    roles: Vec<Role>,
    /// Whether the person signed in with OIDC.
    oidc: bool,
    /// Send it in `Tollgate-Session`, along with the cookie that this reply sets.
    key: String,
}

pub async fn sign_in(
    State(admin): State<Arc<Admin>>,
    ConnectInfo(peer): ConnectInfo<SocketAddr>,
    headers: HeaderMap,
    Body(given): Body<SignIn>,
) -> Result<WithCookie<Json<Session>>, Problem> {
    let (store, realm) = (&admin.gate.store, &admin.links.realm);
    let caller = match given {
        SignIn::Token { token, by } => {
            let holder = check_token(&admin, peer.ip(), &token).await?.delegate(by)?;
            Caller::in_browser(&admin, holder).await?
        }
        // A code has 130 random bits. A right one always works, so that wrong guesses cannot lock a person out.
        SignIn::Link { code } => match BrowserCredential::code(realm, &code).consume(store).await? {
            Some(holder) => Caller::in_browser(&admin, holder).await?,
            None => {
                admin.failures.attempt(peer.ip(), false)?;
                return Err(Code::Unauthorized.because("this link has been used or has expired"));
            }
        },
        SignIn::Provider { oidc } => check_with_provider(&admin, peer.ip(), oidc).await?,
    };
    let (token, cookie, key) = (admin.token.current(&admin.gate.keyring)?, random_text(32), random_text(32));
    BrowserCredential::session(realm, token.expose_secret(), &cookie, &key)
        .grant(store, &caller.holder)
        .await?;
    let oidc = matches!(caller.holder, Holder::SignedIn { .. });
    let session = Session { user: caller.name(None)?, roles: caller.rights.roles, oidc, key };
    Ok(WithCookie { cookie: set_cookie(&headers, &cookie, SESSION_LIFE), reply: Json(session) })
}

#[derive(Serialize, JsonSchema)]
pub struct WaysIn {
    oidc: bool,
}

pub async fn ways_in(State(admin): State<Arc<Admin>>) -> Json<WaysIn> {
    Json(WaysIn { oidc: provider(&admin).is_ok() })
}

pub async fn begin_oidc(State(admin): State<Arc<Admin>>) -> Result<Json<oidc::Begun>, Problem> {
    let begun = oidc::begin(&admin, &provider(&admin)?).await;
    begun.map(Json).map_err(|error| Code::Unavailable.because(describe(&admin, &error)))
}

/// The console of a `run` has no fixed address for a provider to send a browser back to.
fn provider(admin: &Admin) -> Result<Oidc, Problem> {
    let config = admin.gate.settings().config.access.oidc.clone().filter(|_| !admin.attached);
    config.ok_or_else(|| Code::Conflict.because("signing in with OIDC needs `serve` and `[access.oidc]`"))
}

async fn check_with_provider(
    admin: &Admin,
    peer: IpAddr,
    returned: oidc::Returned,
) -> Result<Caller, Problem> {
    let config = provider(admin)?;
    // Count the attempt before calling the provider, so that a burst is limited too.
    admin.provider.failures.attempt(peer, false)?;
    let holder = oidc::finish(admin, &config, returned).await.map_err(|error| {
        let why = describe(admin, &error);
        tracing::warn!("a sign-in from {peer} failed: {why}");
        Code::Unauthorized.because(format!("the sign-in failed: {why}"))
    })?;
    let caller = Caller::in_browser(admin, holder).await?;
    admin.provider.failures.undo_attempt(peer);
    let roles: Vec<_> = caller.rights.roles.iter().map(name_of).collect();
    let (message, approver) = (Some(format!("as {}", roles.join(" and "))), Some(caller.name(None)?));
    admin.gate.store.log(Record { message, approver, ..Record::new(Kind::SignedIn) }.entry([].into()));
    Ok(caller)
}

/// An error may quote the provider, and the provider may quote the client's secret.
fn describe(admin: &Admin, error: &anyhow::Error) -> String {
    shorten(&admin.gate.keyring.scrubber().scrub_text(&format!("{error:#}")), 1000).into_owned()
}

pub async fn sign_out(
    State(admin): State<Arc<Admin>>,
    headers: HeaderMap,
) -> Result<WithCookie<NoContent>, Problem> {
    session(&admin, &headers).consume(&admin.gate.store).await?;
    Ok(WithCookie { cookie: set_cookie(&headers, "", Duration::ZERO), reply: NoContent })
}

async fn check_token(admin: &Admin, peer: IpAddr, given: &str) -> Result<Caller, Problem> {
    // A generated token is too long to guess, so it is not rate limited. The admin token is, since a person may choose
    // it.
    if given.trim().starts_with(tokens::PREFIX)
        && let Some(token) = tokens::identify(&admin.gate.store, given.trim()).await?
    {
        return Caller::with_token(token);
    }
    let unreadable = |error| {
        tracing::error!("{error:#}");
        Code::Unavailable.because("the admin token cannot be read; Tollgate's log says why")
    };
    let token = admin.token.current(&admin.gate.keyring).map_err(unreadable)?;
    let is_right = same_secret(given.trim().as_bytes(), token.expose_secret().as_bytes());
    admin.failures.attempt(peer, is_right)?;
    is_right
        .then(|| Caller::operator(None))
        .ok_or_else(|| Code::Unauthorized.because("this token is not known here"))
}

/// The session that a request claims to have.
fn session(admin: &Admin, headers: &HeaderMap) -> BrowserCredential {
    let name = cookie_name(headers);
    let cookies: Vec<_> =
        headers.get_all(COOKIE).iter().map(|line| String::from_utf8_lossy(line.as_bytes())).collect();
    let mut pairs =
        cookies.iter().flat_map(|line| line.split(';')).filter_map(|pair| pair.trim().split_once('='));
    let cookie = pairs.find(|(given, _)| *given == name).map_or("", |(_, value)| value);
    // Sessions are bound to the admin token. While that cannot be read, none matches.
    let token = admin.token.current(&admin.gate.keyring).ok();
    let token = token.as_ref().map_or("", |token| token.expose_secret());
    BrowserCredential::session(&admin.links.realm, token, cookie, text(headers, SESSION_KEY))
}

/// The name includes the port: cookies are shared across ports, and two runs' consoles must not sign each other out.
fn cookie_name(headers: &HeaderMap) -> String {
    format!("tollgate{}", split_port(text(headers, HOST)).1.unwrap_or_default())
}

fn set_cookie(headers: &HeaderMap, value: &str, life: Duration) -> String {
    let secure = if text(headers, ORIGIN).starts_with("https:") { "; Secure" } else { "" };
    let (name, seconds) = (cookie_name(headers), life.as_secs());
    format!("{name}={value}; Path=/v1; Max-Age={seconds}; HttpOnly; SameSite=Strict{secure}")
}

fn text(headers: &HeaderMap, name: HeaderName) -> &str {
    headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
}
