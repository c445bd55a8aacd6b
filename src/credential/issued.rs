//! Tokens that a host issues to a run, as in a two-step login. The run may send them back to that host.
//!
//! A stranger's key must not become one by appearing in a reply. So a reply counts only if it answers a login with
//! the user's own key, and a token only if the run did not bring it along. Any other POST may show what a stranger has
//! stored, so its token is a lease: it works only at that path and below. The store has their hashes.

use std::collections::BTreeSet;
use std::sync::{Arc, LazyLock};

use aho_corasick::{AhoCorasick, MatchKind};
use bytes::Bytes;
use http::header::{ACCEPT_RANGES, CONTENT_DISPOSITION, CONTENT_TYPE, LAST_MODIFIED};
use http::request::Parts;
use http::{HeaderMap, Method, Uri};
use percent_encoding::percent_decode;
use serde_json::Value;

use super::scrub::Scrubber;
use super::stand_in;
use super::swap::{self, Swaps};
use crate::base::crypto::hash;
use crate::base::json::{items, parse_unambiguous};
use crate::base::target::Target;
use crate::config::credential::Credential;
use crate::matcher::scope::PathReadings;
use crate::run::Run;
use crate::store::{Result, Store, Tx};

/// Of a login's body. A larger request is something else.
const MAX_REQUEST: usize = 64 << 10;
const MAX_PER_RUN: i64 = 1000;
const MAX_PER_REPLY: usize = 16;
const LENGTHS: std::ops::RangeInclusive<usize> = 8..=8192;
/// Tokens are at the top of a reply, or in an envelope such as `data.session`.
const MAX_DEPTH: usize = 3;
/// How the name of a field or header ends that holds a token.
const TOKEN_NAMES: [&str; 9] =
    ["token", "jwt", "session", "sessionid", "sessionkey", "ticket", "secret", "apikey", "authorization"];
/// These count only as the whole name, or `success` and `release` would too.
const SHORT_TOKEN_NAMES: [&str; 4] = ["access", "refresh", "lease", "lease_id"];
/// Likewise for one with which a request could sign in to another account.
const LOGIN_NAMES: [&str; 8] =
    ["refresh", "password", "passwd", "secret", "assertion", "token", "jwt", "apikey"];
/// Objects whose fields anybody may have written.
const USER_DATA: [&str; 7] = ["metadata", "meta", "properties", "fields", "variables", "env", "_source"];
/// A GET mostly reads what somebody has stored, so its path must end in one of these.
const LOGIN_PATHS: [&str; 5] = ["token", "auth", "authenticate", "login", "session"];
/// A POST whose path ends in one of those or of these, or in a plural, issues tokens for the whole host.
const POST_LOGIN_PATHS: [&str; 5] = ["signin", "refresh", "jwt", "authentication", "exchange"];
/// Of the path that issued a lease.
const MAX_SEGMENTS: usize = 8;
const WHOLE_HOST: &str = "";

/// Why the reply to a request may hold tokens.
#[derive(Clone, Copy, PartialEq)]
pub enum Issuer {
    /// Its path is in a credential's `token_path`.
    Named,
    /// No credential of its host has a `token_path`, so it depends on the request.
    IfLogin,
}

impl Issuer {
    pub(super) fn of<'a>(credentials: impl Iterator<Item = &'a Arc<Credential>>, path: &str) -> Option<Self> {
        let mut lists = credentials.filter_map(|credential| credential.token_path.as_ref()).peekable();
        if lists.peek().is_none() {
            return Some(Self::IfLogin);
        }
        let path = PathReadings::of(path);
        let is_named = lists.all(|list| list.iter().any(|pattern| pattern.matches(path.first())));
        (is_named && path.ambiguity.is_none() && path.second().is_none()).then_some(Self::Named)
    }
}

/// A request whose reply may issue tokens, as the agent sent it.
pub struct Login {
    issuer: Issuer,
    is_read: bool,
    url: Uri,
    /// Each name and each value, on a line of its own.
    headers: Vec<u8>,
    is_form: bool,
    body: Bytes,
}

impl Login {
    /// `body` is None if it is not all at hand, and then it could hold anything.
    pub fn of(swaps: &Swaps, run: &Run, head: &Parts, body: Option<Bytes>) -> Option<Self> {
        let (issuer, body) = (swaps.issuer()?, body.filter(|body| body.len() <= MAX_REQUEST)?);
        if !head.method.is_safe() {
            run.written.add(head.uri.query().unwrap_or_default().as_bytes());
            run.written.add(&body);
        }
        let last = head.uri.path().trim_end_matches('/').rsplit('/').next().unwrap_or_default();
        let is_login = match head.method {
            Method::POST => true,
            Method::GET => LOGIN_PATHS.iter().any(|end| last.ends_with(end)),
            _ => false,
        };
        (issuer == Issuer::Named || (is_login && swaps.is_signed_in())).then(|| Self {
            issuer,
            is_read: head.method != Method::POST,
            url: head.uri.clone(),
            headers: as_lines(&head.headers),
            is_form: head
                .headers
                .get(CONTENT_TYPE)
                .is_some_and(|it| it.as_bytes().starts_with(b"application/x-www")),
            body,
        })
    }

    pub fn is_named(&self) -> bool {
        self.issuer == Issuer::Named
    }

    /// False for a stored file, which only looks like the answer to a login.
    pub fn may_be_answered_by(&self, reply: &HeaderMap) -> bool {
        let is_file =
            || [LAST_MODIFIED, ACCEPT_RANGES, CONTENT_DISPOSITION].iter().any(|it| reply.contains_key(it));
        self.is_named() || !is_file()
    }

    /// Whether a body of this type is searched.
    pub fn reads_body_of(&self, reply: &HeaderMap) -> bool {
        let kind = reply.get(CONTENT_TYPE).and_then(|kind| kind.to_str().ok()).unwrap_or_default();
        let kind = kind.split(';').next().unwrap_or_default().trim();
        ["application/json", "application/x-www-form-urlencoded"]
            .iter()
            .any(|it| kind.eq_ignore_ascii_case(it))
            || (kind.ends_with("+json") && (self.is_named() || !self.is_read))
    }

    /// Stores those of the tokens that are the host's own.
    pub async fn remember(
        &self,
        store: &Store,
        run: &Run,
        target: &Target,
        found: BTreeSet<String>,
    ) -> Result<()> {
        let is_issued = |token: &String| {
            // Such a key outlasts a session, and opens an account that could be anybody's.
            let is_stored_key = !self.is_named() && stand_in::is_secret_value(token);
            LENGTHS.contains(&token.len())
                && !is_stored_key
                && !stand_in::occurs_in(token)
                && !run.written.has(token)
                && !self.has(token)
        };
        let Some(scope) = self.scope() else { return Ok(()) };
        let id = |token: String| id_of(run, target, scope, &token);
        let tokens: Vec<_> = found.into_iter().take(MAX_PER_REPLY).filter(is_issued).map(id).collect();
        let Some(logins) = self.other_logins().filter(|_| !tokens.is_empty()) else { return Ok(()) };
        let logins = Vec::from_iter(logins.iter().map(|login| ids_at(run, target, self.url.path(), login)));
        let (lock, run) = (run.lock(), run.id.clone());
        let writing = store.write(lock, move |tx| {
            // A refresh token that this host issued is the user's own login.
            for login in &logins {
                if !is_any_issued(tx, login)? {
                    return Ok(());
                }
            }
            tx.add_issued_tokens(&run, &tokens, MAX_PER_RUN)
        });
        writing.await
    }

    /// The path at and below which its tokens work. None if servers read its own in different ways.
    fn scope(&self) -> Option<&str> {
        let path = self.url.path().trim_end_matches('/');
        let last = path.rsplit('/').next().unwrap_or_default().trim_end_matches('s');
        match () {
            () if self.is_named() => Some(WHOLE_HOST),
            () if !is_plain(self.url.path()) => None,
            () if ends_in(last, &LOGIN_PATHS) || ends_in(last, &POST_LOGIN_PATHS) => Some(WHOLE_HOST),
            () => Some(if path.is_empty() { "/" } else { path }),
        }
    }

    /// Whether the request has the token, in any form that a server would readily undo.
    fn has(&self, token: &str) -> bool {
        let Ok(forms) = Scrubber::new([token].into_iter()) else { return true };
        // Written anew, it has no needless escapes.
        let json = parse_unambiguous(&self.body).map(|json| json.to_string()).unwrap_or_default();
        let url = self.url.path_and_query().map_or("", |it| it.as_str()).as_bytes();
        let headers = self.headers.split(|byte| *byte == b'\n');
        let letters = letters_of(token.as_bytes());
        [url, &self.body, json.as_bytes()].into_iter().chain(headers).any(|text| {
            let decoded: Vec<u8> = percent_decode(text).collect();
            forms.leaks(&decoded).next().is_some() || letters_of(&decoded).contains(&letters)
        })
    }

    /// The secrets in the request's query and body that are no stand-ins. None if they cannot be told.
    fn other_logins(&self) -> Option<Vec<String>> {
        if self.is_named() {
            return Some(Vec::new());
        }
        // GraphQL's aliases give any field any name.
        if letters_of(&percent_decode(self.url.path().as_bytes()).collect::<Vec<_>>()).contains("graphql") {
            return None;
        }
        let body = match parse_unambiguous(&self.body) {
            Ok(json) if !(self.is_form && self.body.contains(&b'=')) => json,
            _ if self.is_form || self.body.is_empty() => each_field(&self.body),
            _ => return None,
        };
        let mut found = Vec::new();
        gather_logins(&each_field(self.url.query().unwrap_or_default().as_bytes()), false, &mut found);
        gather_logins(&body, false, &mut found);
        Some(found).filter(|found| found.len() <= MAX_PER_REPLY)
    }
}

fn as_lines(headers: &HeaderMap) -> Vec<u8> {
    let mut lines = Vec::with_capacity(512);
    for (name, value) in headers {
        [name.as_str().as_bytes(), b"\n", value.as_bytes(), b"\n"]
            .iter()
            .for_each(|part| lines.extend_from_slice(part));
    }
    lines
}

/// A form as a list, since a field may repeat.
fn each_field(form: &[u8]) -> Value {
    form_urlencoded::parse(form).map(|(name, value)| serde_json::json!({ name: value })).collect()
}

fn gather_logins(value: &Value, is_login: bool, found: &mut Vec<String>) {
    match value {
        Value::String(text) if is_login && !text.is_empty() && !stand_in::occurs_in(text) => {
            found.push(text.clone())
        }
        Value::Number(number) if is_login => found.push(number.to_string()),
        Value::Array(items) => items.iter().for_each(|item| gather_logins(item, is_login, found)),
        Value::Object(fields) => {
            fields.iter().for_each(|(name, value)| gather_logins(value, ends_in(name, &LOGIN_NAMES), found));
        }
        _ => {}
    }
}

fn letters_of(text: &[u8]) -> String {
    text.iter()
        .filter(|byte| byte.is_ascii_alphanumeric())
        .map(|byte| char::from(byte.to_ascii_lowercase()))
        .collect()
}

fn ends_in(name: &str, ends: &[&str]) -> bool {
    let backwards =
        || name.bytes().rev().filter(u8::is_ascii_alphanumeric).map(|byte| byte.to_ascii_lowercase());
    ends.iter().any(|end| backwards().take(end.len()).eq(end.bytes().rev()))
}

pub fn in_headers(headers: &HeaderMap) -> BTreeSet<String> {
    let named = headers.iter().filter(|(name, _)| ends_in(name.as_str(), &["token", "authorization"]));
    named.filter_map(|(_, value)| swap::key_in(value.to_str().ok()?)).collect()
}

/// A quick look that rules out most replies.
pub fn may_be_in(body: &[u8]) -> bool {
    #[rustfmt::skip]
    const PARTS_OF_NAMES: [&str; 16] = [
        "oken", "jwt", "ssion", "cket", "cret", "_key", "-key", "ikey", "rization",
        "\"access\"", "\"refresh\"", "\"lease", "ccess=", "fresh=", "lease=", "lease_id=",
    ];
    static SIGNS: LazyLock<Option<AhoCorasick>> = LazyLock::new(|| {
        AhoCorasick::builder().match_kind(MatchKind::LeftmostFirst).build(PARTS_OF_NAMES).ok()
    });
    SIGNS.as_ref().is_some_and(|signs| signs.is_match(&body.to_ascii_lowercase()))
}

/// In a body of JSON, or a form.
pub fn in_body(body: &[u8]) -> BTreeSet<String> {
    let mut found = BTreeSet::new();
    match parse_unambiguous(body) {
        Ok(json) => {
            gather_tokens(&json, MAX_DEPTH, &mut found);
            // Git LFS gives each object the headers with which to transfer it.
            let actions = items(&json["objects"]).filter_map(|object| object["actions"].as_object());
            actions.flatten().for_each(|(_, action)| gather_tokens(&action["header"], 1, &mut found));
        }
        Err(_) if body.first().is_some_and(u8::is_ascii_alphabetic) => {
            items(&each_field(body)).for_each(|field| gather_tokens(field, 1, &mut found));
        }
        Err(_) => {}
    }
    found
}

fn gather_tokens(object: &Value, depth: usize, found: &mut BTreeSet<String>) {
    for (name, value) in object.as_object().into_iter().flatten() {
        match value {
            Value::String(text)
                if ends_in(name, &TOKEN_NAMES) || SHORT_TOKEN_NAMES.contains(&name.as_str()) =>
            {
                found.extend(swap::key_in(text))
            }
            _ if depth > 1 && !USER_DATA.contains(&name.as_str()) => gather_tokens(value, depth - 1, found),
            _ => {}
        }
    }
}

/// The scheme counts, so that a token from HTTPS does not go back in the clear.
fn id_of(run: &Run, target: &Target, scope: &str, token: &str) -> String {
    hex::encode(hash(
        [&run.keys.token, target.scheme(), &target.authority(), scope, token].map(str::as_bytes),
    ))
}

/// Whether all servers read the path alike, so that `..` cannot lead out of a scope.
fn is_plain(path: &str) -> bool {
    let readings = PathReadings::of(path);
    readings.ambiguity.is_none() && readings.second().is_none()
}

/// What the token is stored under, if it works at this path.
fn ids_at(run: &Run, target: &Target, path: &str, token: &str) -> Vec<String> {
    let above = path.match_indices('/').skip(1).filter_map(|(end, _)| path.get(..end));
    let leases = above.chain([path]).take(if is_plain(path) { MAX_SEGMENTS } else { 0 });
    [WHOLE_HOST].into_iter().chain(leases).map(|scope| id_of(run, target, scope, token)).collect()
}

fn is_any_issued(tx: &mut Tx<'_>, ids: &[String]) -> Result<bool> {
    for id in ids {
        if tx.is_issued_token(id)? {
            return Ok(true);
        }
    }
    Ok(false)
}

pub(super) async fn is_known(
    store: &Store,
    run: &Run,
    target: &Target,
    path: &str,
    token: &str,
) -> Result<bool> {
    let ids = ids_at(run, target, path, token);
    store.read(move |tx| is_any_issued(tx, &ids)).await
}
