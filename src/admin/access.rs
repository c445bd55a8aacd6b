//! Who is calling the admin listener: the holder of the token, or a browser that has signed in.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Json;
use axum::extract::{ConnectInfo, Request, State};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use http::header::{AUTHORIZATION, COOKIE, HOST, ORIGIN, SET_COOKIE};
use http::{HeaderMap, HeaderName, StatusCode};
use parking_lot::Mutex;
use secrecy::ExposeSecret;
use serde::Deserialize;
use serde_json::json;

use super::api::problem::{Body, Code, Problem};
use super::listener::Admin;
use super::pass::{Pass, SESSION_LIFE};
use crate::base::crypto::{random_text, same_secret};
use crate::base::target::split_port;
use crate::base::text::is_unseen;

const SESSION_KEY: HeaderName = HeaderName::from_static("tollgate-session");
const MAX_NAME: usize = 200;
const MAX_FAILURES: u32 = 20;
const FAILURES_WITHIN: Duration = Duration::from_secs(60);
const MAX_ADDRESSES: usize = 10_000;

/// Proof that a request carried a credential.
#[derive(Clone)]
pub enum Caller {
    Token,
    Browser { user: String },
}

impl Caller {
    /// The name for the record. Everybody shares the token, so its holder says who they are.
    pub fn name(&self, claimed: Option<String>) -> Result<String, Problem> {
        match (self, claimed) {
            (Self::Browser { user }, _) => Ok(user.clone()),
            (Self::Token, None) => Ok("admin".into()),
            (Self::Token, Some(name))
                if (1..=MAX_NAME).contains(&name.len()) && !name.contains(is_unseen) =>
            {
                Ok(name)
            }
            _ => Err(Code::BadRequest.because(format!("`by` must be 1 to {MAX_NAME} bytes of visible text"))),
        }
    }
}

pub async fn authenticate(
    State(admin): State<Arc<Admin>>,
    ConnectInfo(peer): ConnectInfo<SocketAddr>,
    mut request: Request,
    next: Next,
) -> Result<Response, Problem> {
    let headers = request.headers();
    let bearer =
        text(headers, AUTHORIZATION).split_once(' ').filter(|(kind, _)| kind.eq_ignore_ascii_case("bearer"));
    // A login proxy in front of the console may add a bearer token of its own.
    let caller = if let Some((_, token)) = bearer.filter(|_| !headers.contains_key(SESSION_KEY)) {
        check_token(&admin, peer.ip(), token)?;
        Caller::Token
    } else {
        let user = session(&admin, headers).holder(&admin.gate.store).await?.ok_or_else(|| {
            Code::Unauthorized
                .because("sign in, or send the token that `tollgate token` prints as a bearer token")
        })?;
        if !request.method().is_safe() && !headers.contains_key(ORIGIN) {
            return Err(Code::Forbidden.because("a browser session must send an Origin header"));
        }
        Caller::Browser { user }
    };
    request.extensions_mut().insert(caller);
    Ok(next.run(request).await)
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected `code` or `token`")]
pub enum SignIn {
    Link { code: String },
    Token { token: String, by: Option<String> },
}

pub async fn sign_in(
    State(admin): State<Arc<Admin>>,
    ConnectInfo(peer): ConnectInfo<SocketAddr>,
    headers: HeaderMap,
    Body(given): Body<SignIn>,
) -> Result<Response, Problem> {
    let (store, realm) = (&admin.gate.store, &admin.links.realm);
    let user = match given {
        SignIn::Token { token, by } => {
            check_token(&admin, peer.ip(), &token)?;
            Caller::Token.name(by)?
        }
        // A code has 130 random bits. A right one always works, so that wrong guesses cannot lock a person out.
        SignIn::Link { code } => match Pass::code(realm, &code).use_up(store).await? {
            Some(user) => user,
            None => {
                admin.failures.attempt(peer.ip(), false)?;
                return Err(Code::Unauthorized.because("this link has been used or has expired"));
            }
        },
    };
    let (token, cookie, key) = (admin.token.current(&admin.gate.keyring)?, random_text(32), random_text(32));
    Pass::session(realm, token.expose_secret(), &cookie, &key).grant(store, user.clone()).await?;
    Ok((set_cookie(&headers, &cookie, SESSION_LIFE), Json(json!({"user": user, "key": key}))).into_response())
}

pub async fn sign_out(State(admin): State<Arc<Admin>>, headers: HeaderMap) -> Result<Response, Problem> {
    session(&admin, &headers).use_up(&admin.gate.store).await?;
    Ok((StatusCode::NO_CONTENT, set_cookie(&headers, "", Duration::ZERO)).into_response())
}

fn check_token(admin: &Admin, peer: IpAddr, given: &str) -> Result<(), Problem> {
    let unreadable = |error| {
        tracing::error!("{error:#}");
        Code::Unavailable.because("the admin token cannot be read; Tollgate's log says why")
    };
    let token = admin.token.current(&admin.gate.keyring).map_err(unreadable)?;
    let is_right = same_secret(given.trim().as_bytes(), token.expose_secret().as_bytes());
    admin.failures.attempt(peer, is_right)?;
    is_right.then_some(()).ok_or_else(|| Code::Unauthorized.because("this is not the admin token"))
}

/// The session that a request claims to have.
fn session(admin: &Admin, headers: &HeaderMap) -> Pass {
    let name = cookie_name(headers);
    let cookies: Vec<_> =
        headers.get_all(COOKIE).iter().map(|line| String::from_utf8_lossy(line.as_bytes())).collect();
    let mut pairs =
        cookies.iter().flat_map(|line| line.split(';')).filter_map(|pair| pair.trim().split_once('='));
    let cookie = pairs.find(|(given, _)| *given == name).map_or("", |(_, value)| value);
    // No session was made without a token, so none matches while it cannot be read.
    let token = admin.token.current(&admin.gate.keyring).ok();
    let token = token.as_ref().map_or("", |token| token.expose_secret());
    Pass::session(&admin.links.realm, token, cookie, text(headers, SESSION_KEY))
}

/// Cookies know nothing of ports, and the consoles of two runs must not sign each other out.
fn cookie_name(headers: &HeaderMap) -> String {
    format!("tollgate{}", split_port(text(headers, HOST)).1.unwrap_or_default())
}

fn set_cookie(headers: &HeaderMap, value: &str, life: Duration) -> [(HeaderName, String); 1] {
    let secure = if text(headers, ORIGIN).starts_with("https:") { "; Secure" } else { "" };
    let (name, seconds) = (cookie_name(headers), life.as_secs());
    [(SET_COOKIE, format!("{name}={value}; Path=/v1; Max-Age={seconds}; HttpOnly; SameSite=Strict{secure}"))]
}

fn text(headers: &HeaderMap, name: HeaderName) -> &str {
    headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
}

/// Wrong guesses by address, in the current minute.
#[derive(Default)]
pub struct Failures(Mutex<(Option<Instant>, HashMap<IpAddr, u32>)>);

impl Failures {
    /// Past the limit a right guess is refused like a wrong one, or the limit would not slow a search.
    fn attempt(&self, peer: IpAddr, is_right: bool) -> Result<(), Problem> {
        let (since, counts) = &mut *self.0.lock();
        if since.is_none_or(|since| since.elapsed() >= FAILURES_WITHIN) || counts.is_empty() {
            (*since, *counts) = (Some(Instant::now()), HashMap::new());
        }
        if counts.len() >= MAX_ADDRESSES || counts.get(&peer).is_some_and(|count| *count >= MAX_FAILURES) {
            return Err(
                Code::RateLimited.because("too many failed sign-ins; wait a minute, or use a sign-in link")
            );
        }
        if !is_right {
            *counts.entry(peer).or_default() += 1;
        }
        Ok(())
    }
}
