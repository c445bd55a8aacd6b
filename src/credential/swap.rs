//! Finding a stand-in in a request, and putting the real key in its place.

use std::sync::Arc;
use std::time::SystemTime;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::header::{AUTHORIZATION, HeaderName, HeaderValue};
use http::request::Parts;
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use secrecy::ExposeSecret;

use super::broker::Broker;
use super::issued::{self, Issuer};
use super::keyring::Secret;
use super::sigv4::{self, Signing};
use super::stand_in;
use crate::base::crypto::same_secret;
use crate::base::refusal::{Reason, Refusal};
use crate::base::target::Target;
use crate::config::credential::{Credential, SecretSource};
use crate::config::profile::Profile;
use crate::matcher::scope::PathReadings;
use crate::run::Run;
use crate::store::Store;

/// Besides a credential's own place, where services commonly take a key.
const KEY_HEADERS: [&str; 5] = ["authorization", "x-api-key", "api-key", "x-goog-api-key", "private-token"];
#[rustfmt::skip]
const KEY_FIELDS: [&str; 8] = [
    "key", "api_key", "api-key", "apikey", "access_token", "private_token", sigv4::QUERY_CREDENTIAL, "AWSAccessKeyId",
];
/// Also an ordinary word, as in `gh cache list --key`.
const VAGUE_FIELD: &str = "key";
/// What git and its helpers send as the password when the token is the user name.
const DUMMY_PASSWORDS: [&str; 4] = ["", "x-oauth-basic", "x", "X"];

/// Proof that each key in a request is a stand-in of this run, in its own place and scope, or a token that the host
/// has issued to this run.
#[derive(Default)]
pub struct Swaps {
    keys: Vec<(Presented, Arc<Credential>)>,
    /// Whether the request also has a token that its host issued to this run.
    has_issued_token: bool,
    /// Whether its `Authorization` has only a user's name, which is not sent.
    has_bare_user: bool,
    /// None if the host has no credential, or none of its paths issues tokens.
    issuer: Option<Issuer>,
}

/// The stand-ins of a request, and the other keys in it, which may yet turn out to be tokens of this run.
pub struct Claim {
    swaps: Swaps,
    others: Vec<(Presented, Arc<Credential>)>,
}

/// A request with a key that is not this run's.
pub struct Foreign {
    pub refusal: Refusal,
    /// Set if the key is in the path, where masking by a field's name does not find it.
    pub key_in_path: Option<String>,
}

struct Presented {
    place: KeyLocation,
    key: String,
    /// What stands before and after the key, such as `Bearer ` or a Basic login's user.
    around: (String, String),
    is_basic: bool,
    /// Set if the key is the access key id of a signature that Tollgate can make again.
    signing: Option<Signing>,
    /// Set by [`Swaps::fetch`].
    real: Option<RealKey>,
}

enum RealKey {
    Secret(Secret),
    Aws(Box<sigv4::Keys>),
}

impl Presented {
    fn bare(place: KeyLocation, (key, signing): sigv4::Signed) -> Self {
        Self { place, key, around: Default::default(), is_basic: false, signing, real: None }
    }
}

#[derive(PartialEq)]
enum KeyLocation {
    Header(HeaderName),
    Query(String),
    /// Holds what stands before it.
    Path(String),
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

/// `profiles` are the run's own and then its ancestors'.
pub fn claim(run: &Run, profiles: &[Arc<Profile>], target: &Target, head: &Parts) -> Result<Claim, Refusal> {
    let all = || profiles.iter().flat_map(|profile| &profile.credentials);
    let guardian = all().find(|credential| credential.is_for_host(target));
    let mut swaps: Vec<(Presented, Arc<Credential>)> = Vec::new();
    let mut others = Vec::new();
    let here = all().filter(|credential| credential.is_for_host(target));
    let in_path = key_in_path(head, here.clone())?;
    for presented in presented_keys(head, here.clone()).into_iter().chain(in_path) {
        let owner = run
            .keys
            .stand_ins
            .iter()
            .find(|(_, stand_in)| same_secret(stand_in.as_bytes(), presented.key.as_bytes()));
        match (owner, guardian) {
            (Some(_), _) if swaps.iter().any(|(earlier, _)| earlier.place == presented.place) => {
                return Err(Reason::BadRequest
                    .because(format!("The request has {} twice. Send one key.", presented.place)));
            }
            (Some((name, _)), _) => {
                let credential = in_scope(name, profiles, target, head, &presented)?;
                if let Some(why) = presented.signing.as_ref().and_then(|signing| signing.obstacle(head)) {
                    return Err(
                        Reason::BadRequest.because(format!("This request cannot be signed again: {why}."))
                    );
                }
                swaps.push((presented, credential));
            }
            (None, Some(credential)) => others.push((presented, credential.clone())),
            (None, None) => {}
        }
    }
    let is_own_field = here.clone().any(|credential| credential.query.as_deref() == Some(VAGUE_FIELD));
    others.retain(|(presented, _): &(Presented, _)| {
        let is_vague = matches!(&presented.place, KeyLocation::Query(name) if name == VAGUE_FIELD);
        !is_vague || is_own_field || looks_like_a_key(&presented.key, !swaps.is_empty())
    });
    let has_bare_user = others.extract_if(.., |(presented, _)| is_bare_user(presented, head)).count() > 0;
    let issuer = guardian.and_then(|_| Issuer::of(here, head.uri.path()));
    Ok(Claim { swaps: Swaps { keys: swaps, has_issued_token: false, has_bare_user, issuer }, others })
}

/// For a remote such as `https://kim@github.com/`, git first tries that name with no password. It asks its credential
/// helper for the stand-in only after a 401.
fn is_bare_user(presented: &Presented, head: &Parts) -> bool {
    presented.is_basic
        && presented.around.1 == ":"
        && head.uri.path().ends_with("/info/refs")
        && !looks_like_a_key(&presented.key, false)
}

/// Beside a stand-in, a digest is more likely to name an object than to be a second key.
fn looks_like_a_key(value: &str, is_beside_stand_in: bool) -> bool {
    const SHORTEST: usize = 20;
    let is_hex = |text: &str| text.chars().all(|c| c.is_ascii_hexdigit() || c == '-');
    let mut words = value.split(|c: char| !c.is_ascii_alphanumeric());
    stand_in::is_secret_value(value)
        || words.any(|word| word.len() >= SHORTEST && !is_hex(word))
        || (!is_beside_stand_in && value.len() >= SHORTEST && is_hex(value))
}

impl Claim {
    /// The store is read only for a request that has another key than a stand-in.
    pub async fn confirm(self, store: &Store, run: &Run, target: &Target) -> Result<Swaps, Box<Foreign>> {
        let Self { mut swaps, others } = self;
        for (presented, credential) in others {
            let refusal = match Box::pin(issued::is_known(store, run, target, &presented.key)).await {
                Ok(true) => {
                    swaps.has_issued_token = true;
                    continue;
                }
                Ok(false) => foreign(&credential, target, &presented),
                Err(error) => error.into(),
            };
            let key_in_path = matches!(presented.place, KeyLocation::Path(_)).then_some(presented.key);
            return Err(Box::new(Foreign { refusal, key_in_path }));
        }
        Ok(swaps)
    }
}

/// The key in the value of a header such as `Authorization`.
pub(super) fn key_in(value: &str) -> Option<String> {
    Some(in_header(&AUTHORIZATION, &value.parse().ok()?).key)
}

/// What stands where a credential of this host has its key in the path, however a server reads that path.
fn key_in_path<'a>(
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

fn foreign(credential: &Credential, target: &Target, presented: &Presented) -> Refusal {
    let what = if stand_in::looks_like_one(&presented.key) {
        "a stand-in of another run"
    } else {
        "a key that Tollgate did not issue"
    };
    let variable = credential.env.first().map_or("", String::as_str);
    Reason::ForeignKey
        .because(format!(
            "The request has {what} in {}, and {} takes only this run's stand-in for the credential {:?}.",
            presented.place, target.host, credential.name
        ))
        .remedy(format!("Use the value of {variable} that the run was given. If the key is in a .env file, name that with --env-file. \
            If this host issued it, name the path that did in the credential's `token_path`."))
}

/// The credential, if the run and each of its ancestors have it and may use it for this request.
fn in_scope(
    name: &str,
    profiles: &[Arc<Profile>],
    target: &Target,
    head: &Parts,
    Presented { place, key, signing, .. }: &Presented,
) -> Result<Arc<Credential>, Refusal> {
    let refuse = |why: String| {
        Reason::CredentialScope.because(format!("The stand-in for the credential {name:?} {why}"))
    };
    let mut own: Option<&Arc<Credential>> = None;
    for profile in profiles {
        let same = |credential: &&Arc<Credential>| {
            credential.name == name && own.is_none_or(|own| own.secret == credential.secret)
        };
        let credential = profile.credentials.iter().find(same);
        let credential = credential
            .ok_or_else(|| refuse(format!("is dead: the profile {:?} does not have it.", profile.name)))?;
        let (is_own_place, setting) = match place {
            KeyLocation::Header(name) => {
                (credential.headers().iter().any(|header| header.0 == name), format!("header = \"{name}\""))
            }
            KeyLocation::Query(name) => {
                (credential.query.as_ref() == Some(name), format!("query = {name:?}"))
            }
            KeyLocation::Path(start) => {
                (credential.path_starts().any(|own| own == start), format!("path_key = \"{start}{{key}}\""))
            }
        };
        if !credential.covers(target, head) {
            let refusal =
                refuse(format!("does not cover this {} request to {}.", head.method, target.authority()));
            return Err(refusal.remedy("To allow it, widen the credential's `host`, `method` or `path`."));
        }
        match (&credential.secret, signing) {
            (SecretSource::Aws(_), Some(_)) => {}
            (SecretSource::Aws(_), None) => {
                let remedy =
                    "Have the client sign with AWS4-HMAC-SHA256; in boto3, `signature_version=\"s3v4\"`.";
                return Err(refuse("works only in a SigV4 signature.".into()).remedy(remedy));
            }
            (_, Some(_)) => {
                return Err(
                    refuse("is no AWS key.".into()).remedy("To sign with it, give it an `aws` secret.")
                );
            }
            (_, None) => {}
        }
        if let KeyLocation::Path(start) = place
            && with_key_in_path(head, start, key, "").is_none()
        {
            return Err(refuse(format!("is swapped only right after `{start}`, spelt exactly so.")));
        }
        if !is_own_place && signing.is_none() {
            return Err(refuse(format!("is not swapped in {place}."))
                .remedy(format!("To allow it, set `{setting}` on the credential.")));
        }
        if !credential.may_be_sent_to(target) {
            return Err(refuse("is swapped only over TLS.".into())
                .remedy("Use https://, or set `allow_plaintext = true` on the credential."));
        }
        own = own.or(Some(credential));
    }
    own.cloned().ok_or_else(|| refuse("is dead.".into()))
}

fn presented_keys<'a>(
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
        _ => found(rest, format!("{scheme} "), String::new(), false),
    }
}

impl Swaps {
    pub fn credential(&self) -> Option<&str> {
        self.keys.first().map(|(_, credential)| credential.name.as_str())
    }

    /// Refuses a stand-in that would go out in the URL as it is. The call would fail with no hint why.
    pub fn refuse_stray(&self, target: &Target, head: &Parts) -> Result<(), Refusal> {
        let url =
            percent_decode_str(head.uri.path_and_query().map_or("", |it| it.as_str())).decode_utf8_lossy();
        let swapped = self.keys.iter().filter(|(it, _)| !matches!(it.place, KeyLocation::Header(_))).count();
        if stand_in::count_in(&url) + stand_in::count_in(target.host.as_str()) <= swapped {
            return Ok(());
        }
        Err(Reason::CredentialScope
            .because("This request has a stand-in in its URL, in a place where no key is swapped.")
            .remedy(
                "Send the key in its usual header. If the service takes it in the URL, give the credential that \
                 place, as in `query = \"key\"` or `path_key = \"/bot{key}\"`.",
            ))
    }

    pub fn issuer(&self) -> Option<Issuer> {
        self.issuer
    }

    /// Whether the host will take the request as one from the user's own account. AWS hands out no bearer tokens.
    pub fn is_signed_in(&self) -> bool {
        self.has_issued_token || self.keys.iter().any(|(presented, _)| presented.signing.is_none())
    }

    /// Whether a subscription pays for the call. With an API key beside the login, that might be billed.
    pub fn are_logins(&self) -> bool {
        !self.keys.is_empty() && self.keys.iter().all(|(_, credential)| credential.is_login())
    }

    /// Whether a model provider's key goes to the user's router.
    pub fn follow_base_url(&self, target: &Target) -> bool {
        self.keys.iter().any(|(_, credential)| credential.is_base_url(target))
    }

    /// Whether another request could carry the same keys.
    pub fn cover(&self, target: &Target, head: &Parts) -> bool {
        self.keys.iter().all(|(_, credential)| credential.covers(target, head))
    }

    /// Whether a signature needs the whole body.
    pub fn need_body(&self, head: &Parts) -> bool {
        self.keys
            .iter()
            .filter_map(|(presented, _)| presented.signing.as_ref())
            .any(|signing| signing.needs_body(head))
    }

    /// Gets the real keys, which may take a call to their source.
    pub async fn fetch(&mut self, broker: &Arc<Broker>, run: &Arc<Run>) -> Result<(), Refusal> {
        for (presented, credential) in &mut self.keys {
            presented.real = Some(match &credential.secret {
                SecretSource::Aws(config) => {
                    RealKey::Aws(broker.aws_keys_for(credential, config, run).await?.into())
                }
                _ => RealKey::Secret(broker.key_for(credential, run).await?),
            });
        }
        Ok(())
    }

    /// Puts in the keys that were fetched. `body` is what will be sent, if it has been read. Nothing may change the
    /// request afterwards.
    pub fn apply(
        &self,
        broker: &Broker,
        target: &Target,
        head: &mut Parts,
        body: Option<&[u8]>,
    ) -> Result<(), Refusal> {
        if self.has_bare_user {
            head.headers.remove(AUTHORIZATION);
        }
        self.put_keys(head)?;
        for (presented, credential) in &self.keys {
            if let (Some(signing), Some(RealKey::Aws(keys))) = (&presented.signing, &presented.real) {
                let signed = signing.sign(head, &target.authority(), body, keys, SystemTime::now());
                signed.map_err(|error| broker.unavailable(credential, &error))?;
            }
        }
        Ok(())
    }

    fn put_keys(&self, head: &mut Parts) -> Result<(), Refusal> {
        for (presented, credential) in &self.keys {
            let Some(RealKey::Secret(secret)) = &presented.real else { continue };
            let unusable = || {
                Reason::Unavailable.because(format!(
                    "The key of {:?} cannot be put in {}.",
                    credential.name, presented.place
                ))
            };
            match &presented.place {
                KeyLocation::Header(name) => {
                    let text = [&presented.around.0, secret.expose_secret(), &presented.around.1].concat();
                    let text =
                        if presented.is_basic { format!("Basic {}", STANDARD.encode(text)) } else { text };
                    let mut value = HeaderValue::try_from(text).map_err(|_| unusable())?;
                    // Keeps it out of HTTP/2's compression table, where the agent's own headers could probe it.
                    value.set_sensitive(true);
                    head.headers.insert(name, value);
                }
                KeyLocation::Query(name) => {
                    let path = with_field(head, name, secret.expose_secret());
                    set_path_and_query(head, &path).ok_or_else(unusable)?;
                }
                KeyLocation::Path(start) => {
                    let path = with_key_in_path(head, start, &presented.key, secret.expose_secret());
                    path.and_then(|path| set_path_and_query(head, &path)).ok_or_else(unusable)?;
                }
            }
        }
        Ok(())
    }
}

fn set_path_and_query(head: &mut Parts, text: &str) -> Option<()> {
    let mut url = head.uri.clone().into_parts();
    url.path_and_query = Some(text.parse().ok()?);
    head.uri = url.try_into().ok()?;
    Some(())
}

/// The key goes in unescaped, which is a form that replies are searched for. None if it would need escaping.
fn with_key_in_path(head: &Parts, start: &str, stand_in: &str, key: &str) -> Option<String> {
    let rest = head.uri.path_and_query()?.as_str().strip_prefix(start)?;
    let (given, after) = rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
    let fits = key.chars().all(|c| c.is_ascii_alphanumeric() || "-._~:@/+=,!$*".contains(c));
    (fits && percent_decode_str(given).eq(stand_in.bytes())).then(|| [start, key, after].concat())
}

/// The path and query with one field's value replaced, and every other byte as it was.
fn with_field(head: &Parts, name: &str, value: &str) -> String {
    const ESCAPED: &percent_encoding::AsciiSet =
        &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');
    let fields = head.uri.query().unwrap_or_default().split('&').map(|field| {
        match form_urlencoded::parse(field.as_bytes()).next() {
            Some((found, old)) if found == name && !old.is_empty() => {
                format!(
                    "{}={}",
                    field.split('=').next().unwrap_or_default(),
                    utf8_percent_encode(value, ESCAPED)
                )
            }
            _ => field.to_owned(),
        }
    });
    format!("{}?{}", head.uri.path(), fields.collect::<Vec<_>>().join("&"))
}
