//! Finding the keys in a request: in its headers, its query and its path.

use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::header::{AUTHORIZATION, HeaderName, HeaderValue};
use http::request::Parts;

use crate::base::refusal::{Reason, Refusal};
use crate::config::credential::Credential;
use crate::credential::keyring::Secret;
use crate::credential::sigv4::{self, Signing};
use crate::credential::stand_in;
use crate::matcher::scope::PathReadings;

/// Besides a credential's own place, where services commonly take a key.
const KEY_HEADERS: [&str; 5] = ["authorization", "x-api-key", "api-key", "x-goog-api-key", "private-token"];
#[rustfmt::skip]
const KEY_FIELDS: [&str; 8] = [
    "key", "api_key", "api-key", "apikey", "access_token", "private_token", sigv4::QUERY_CREDENTIAL, "AWSAccessKeyId",
];
/// What git and its helpers send as the password when the token is the user name.
const DUMMY_PASSWORDS: [&str; 4] = ["", "x-oauth-basic", "x", "X"];

pub(super) struct Presented {
    pub place: KeyLocation,
    pub key: String,
    /// What stands before and after the key, such as `Bearer ` or a Basic login's user.
    pub around: (String, String),
    pub is_basic: bool,
    /// Set if the key is the access key id of a signature that Tollgate can make again.
    pub signing: Option<Signing>,
    /// Set by [`Swaps::fetch`].
    pub real: Option<RealKey>,
}

pub(super) enum RealKey {
    Secret(Secret),
    Aws(Box<sigv4::Keys>),
}

impl Presented {
    fn bare(place: KeyLocation, (key, signing): sigv4::Signed) -> Self {
        Self { place, key, around: Default::default(), is_basic: false, signing, real: None }
    }
}

#[derive(PartialEq)]
pub(super) enum KeyLocation {
    Header(HeaderName),
    Query(String),
    /// Holds what stands before it.
    Path(String),
}

impl KeyLocation {
    /// What makes it a credential's own place.
    pub fn setting(&self) -> String {
        match self {
            Self::Header(name) => format!("header = \"{name}\""),
            Self::Query(name) => format!("query = {name:?}"),
            Self::Path(start) => format!("path_key = \"{start}{{key}}\""),
        }
    }
}

impl std::fmt::Display for KeyLocation {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Header(name) => write!(f, "the header `{name}`"),
            Self::Query(name) => write!(f, "the query field `{name}`"),
            Self::Path(start) => write!(f, "the path after `{start}`"),
        }
    }
}

/// The key in the value of a header such as `Authorization`.
pub fn key_in(value: &str) -> Option<String> {
    Some(in_header(&AUTHORIZATION, &value.parse().ok()?).key)
}

/// What stands where a credential of this host has its key in the path, however a server reads that path.
pub(super) fn key_in_path<'a>(
    head: &Parts,
    credentials: impl Iterator<Item = &'a Arc<Credential>>,
) -> Result<Option<Presented>, Refusal> {
    let mut starts: Vec<&str> = credentials.flat_map(|credential| credential.path_starts()).collect();
    if starts.is_empty() {
        return Ok(None);
    }
    let readings = PathReadings::of(head.uri.path());
    if let Some(what) = readings.ambiguity {
        return Err(Reason::BadRequest.because(format!(
            "This request was not sent: its path has {what}, and its host takes a key in the path."
        )));
    }
    let path = readings.second().unwrap_or(readings.first());
    starts.sort_by_key(|start| std::cmp::Reverse(start.len()));
    let found = starts.into_iter().find_map(|start| {
        let (given, rest) = path.split_at_checked(start.len())?;
        let key =
            rest.split('/').next().filter(|key| !key.is_empty() && given.eq_ignore_ascii_case(start))?;
        Some(Presented::bare(KeyLocation::Path(start.to_owned()), (key.to_owned(), None)))
    });
    Ok(found)
}

pub(super) fn presented_keys<'a>(
    head: &Parts,
    credentials: impl Iterator<Item = &'a Arc<Credential>> + Clone,
) -> Vec<Presented> {
    let is_key_header = |name: &HeaderName| {
        KEY_HEADERS.contains(&name.as_str())
            || credentials.clone().any(|own| own.headers().iter().any(|header| header.0 == name))
    };
    let is_key_field = |name: &str| {
        KEY_FIELDS.contains(&name) || credentials.clone().any(|own| own.query.as_deref() == Some(name))
    };
    let headers = head
        .headers
        .iter()
        .filter(|(name, _)| is_key_header(name))
        .map(|(name, value)| in_header(name, value));
    let fields = form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes())
        .filter(|(name, _)| is_key_field(name));
    let fields = fields.map(|(name, key)| {
        let signed = match &*name {
            sigv4::QUERY_CREDENTIAL => sigv4::in_query(head.uri.query().unwrap_or_default(), &key),
            _ => (key.into_owned(), None),
        };
        Presented::bare(KeyLocation::Query(name.into_owned()), signed)
    });
    headers.chain(fields).filter(|presented| !presented.key.is_empty()).collect()
}

fn in_header(name: &HeaderName, value: &HeaderValue) -> Presented {
    let value = String::from_utf8_lossy(value.as_bytes());
    if let Some(signed) = sigv4::in_header(&value).filter(|(key, _)| name == AUTHORIZATION && !key.is_empty())
    {
        return Presented::bare(KeyLocation::Header(AUTHORIZATION), signed);
    }
    let found = |key: &str, before: String, after: String, is_basic| Presented {
        place: KeyLocation::Header(name.clone()),
        key: key.to_owned(),
        around: (before, after),
        is_basic,
        signing: None,
        real: None,
    };
    // Only a bare word counts as a scheme. Anything more around a stand-in could be somebody else's key.
    let is_scheme =
        |word: &str| word.len() <= 16 && word.bytes().all(|byte| byte.is_ascii_alphabetic() || byte == b'-');
    let (scheme, rest) = match value.split_once(' ') {
        Some((scheme, rest)) if is_scheme(scheme) => (scheme, rest.trim()),
        None if value.eq_ignore_ascii_case("bearer") => ("", ""),
        _ => return found(&value, String::new(), String::new(), false),
    };
    let login = (name == AUTHORIZATION && scheme.eq_ignore_ascii_case("basic"))
        .then(|| STANDARD.decode(rest).ok())
        .flatten();
    let login = login.and_then(|login| String::from_utf8(login).ok());
    match login.as_ref().and_then(|login| login.split_once(':')) {
        Some((user, password)) if DUMMY_PASSWORDS.contains(&password) => {
            found(user, String::new(), format!(":{password}"), true)
        }
        // Some services take the key as the user and ignore the password, so a user may not look like one.
        Some((user, password)) if !stand_in::is_secret_value(user) => {
            found(password, format!("{user}:"), String::new(), true)
        }
        _ => found(rest, [scheme, " "].concat(), String::new(), false),
    }
}
