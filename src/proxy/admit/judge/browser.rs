//! A browser's calls on its own behalf: updates, the time, dictionaries, sign-in state. No page needs them, and no
//! person should be asked about them.

use http::header::USER_AGENT;
use http::request::Parts;

use crate::base::refusal::{Reason, Refusal};
use crate::base::target::Target;

/// What Chromium sends with a request that no page has made. It does so only over TLS.
const OWN_REQUEST: [(&str, &str); 3] =
    [("sec-fetch-site", "none"), ("sec-fetch-mode", "no-cors"), ("sec-fetch-dest", "empty")];
/// Those that it also calls without TLS, by the end of the host and the start of the path.
#[rustfmt::skip]
const SERVICES: [(&str, &str); 8] = [
    ("clients2.google.com", "/time/"), ("clients2.google.com", "/service/update2"), ("update.googleapis.com", "/service/update2"),
    (".gvt1.com", "/edgedl/"), ("dl.google.com", "/release2/"), (".gstatic.com", "/generate_204"),
    ("edge.microsoft.com", "/componentupdater/"), ("edge.microsoft.com", "/browsernetworktime/"),
];

/// For a request that no rule allows or denies. A client that imitates one gains nothing, as the answer is always no.
pub fn refuse_background(target: &Target, head: &Parts) -> Result<(), Refusal> {
    let header =
        |name: &str| head.headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
    let is_service = |(host, path): &(&str, &str)| {
        target.host.as_str().ends_with(host) && head.uri.path().starts_with(path)
    };
    let is_background = OWN_REQUEST.iter().all(|(name, value)| header(name) == *value)
        || (header(USER_AGENT.as_str()).starts_with("Mozilla/") && SERVICES.iter().any(is_service));
    if !is_background {
        return Ok(());
    }
    Err(Reason::BrowserBackground
        .because(format!(
            "This is a browser's own background call to {}, and no rule allows it.",
            target.host
        ))
        .remedy(super::remedy(None, target, None)))
}
