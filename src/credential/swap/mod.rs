//! Putting the real key in the place of a stand-in.

mod claim;
mod presented;

use std::sync::Arc;
use std::time::SystemTime;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::header::{AUTHORIZATION, HeaderValue};
use http::request::Parts;
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use secrecy::ExposeSecret;

pub use self::claim::{Foreign, claim};
pub(super) use self::presented::key_in;
use self::presented::{KeyLocation, Presented, RealKey};
use super::broker::Broker;
use super::issued::Issuer;
use super::stand_in;
use crate::base::refusal::{Reason, Refusal};
use crate::base::target::Target;
use crate::config::credential::{Credential, SecretSource};
use crate::run::Run;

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
                    RealKey::Aws(Box::pin(broker.aws_keys_for(credential, config, run)).await?.into())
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
