//! What a request to the admin listener must pass before its credential is looked at.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::Response;
use http::HeaderValue;
use http::header::{HOST, ORIGIN};

use super::api::problem::{Code, Problem};
use super::listener::Admin;
use crate::base::target::Target;

pub const MAX_BODY: usize = 256 << 10;
const BODY_WITHIN: Duration = Duration::from_secs(10);

/// Trusted Types with no policy make the browser refuse every way of turning a string into markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
                      base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
                      require-trusted-types-for 'script'; trusted-types 'none'";

pub async fn harden(request: Request, next: Next) -> Response {
    let mut response = next.run(request).await;
    for (name, value) in [
        ("content-security-policy", POLICY),
        ("x-content-type-options", "nosniff"),
        ("x-frame-options", "DENY"),
        ("referrer-policy", "same-origin"),
        ("cross-origin-opener-policy", "same-origin"),
        ("cross-origin-resource-policy", "same-origin"),
        ("cache-control", "no-store"),
    ] {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}

pub async fn read_body(request: Request, next: Next) -> Result<Response, Problem> {
    let (head, body) = request.into_parts();
    let body = tokio::time::timeout(BODY_WITHIN, axum::body::to_bytes(body, MAX_BODY))
        .await
        .map_err(|_| {
            Code::BadRequest.because(format!("the body took over {} seconds", BODY_WITHIN.as_secs()))
        })?
        .map_err(|_| {
            Code::TooLarge.because(format!("a body must be whole and at most {} KiB", MAX_BODY >> 10))
        })?;
    Ok(next.run(Request::from_parts(head, body.into())).await)
}

/// Refuses a page of another site, also one whose name has been made to resolve to this listener.
pub async fn check_site(
    State(admin): State<Arc<Admin>>,
    request: Request,
    next: Next,
) -> Result<Response, Problem> {
    let public = admin.public_url.as_ref();
    // DNS rebinding needs a name, so an IP address or `localhost` is safe. Any port is accepted, as it may be
    // forwarded.
    let is_ours = |Target { host, .. }: &Target| {
        host.ip().is_some() || host.as_str() == "localhost" || public.is_some_and(|url| url.host == *host)
    };
    let tls = admin.tls.is_some();
    let host = request.headers().get(HOST).and_then(|host| Target::parse(host.to_str().ok()?, tls).ok());
    let host = host.filter(is_ours).ok_or_else(|| {
        Code::Forbidden
            .because("the admin listener does not answer to this host name; set `admin.public_url` to it")
    })?;
    let is_own_page = |origin: &HeaderValue| {
        let origin = origin.to_str().ok().and_then(|origin| Target::from_url(&origin.parse().ok()?).ok());
        origin.is_some_and(|origin| origin == host || Some(&origin) == public)
    };
    if !request.headers().get_all(ORIGIN).iter().all(is_own_page) {
        return Err(Code::Forbidden.because("the request comes from a page that is not the console's"));
    }
    Ok(next.run(request).await)
}
