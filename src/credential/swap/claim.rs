//! Checking that each key in a request is this run's, in its own place and scope.

use std::sync::Arc;

use http::request::Parts;

use super::presented::{KeyLocation, Presented, key_in_path, presented_keys};
use super::{Swaps, with_key_in_path};
use crate::base::crypto::same_secret;
use crate::base::refusal::{Reason, Refusal};
use crate::base::target::Target;
use crate::config::credential::{Credential, SecretSource};
use crate::config::profile::Profile;
use crate::credential::issued::{self, Issuer};
use crate::credential::stand_in;
use crate::run::Run;
use crate::store::Store;

/// Also an ordinary word, as in `gh cache list --key`.
const VAGUE_FIELD: &str = "key";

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
    pub async fn confirm(
        self,
        store: &Store,
        run: &Run,
        target: &Target,
        path: &str,
    ) -> Result<Swaps, Box<Foreign>> {
        let Self { mut swaps, others } = self;
        for (presented, credential) in others {
            let refusal = match Box::pin(issued::is_known(store, run, target, path, &presented.key)).await {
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

fn foreign(credential: &Credential, target: &Target, presented: &Presented) -> Refusal {
    let what = if stand_in::looks_like_one(&presented.key) {
        "a stand-in that opens nothing in this run"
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
        let is_own_place = match place {
            KeyLocation::Header(name) => credential.headers().iter().any(|header| header.0 == name),
            KeyLocation::Query(name) => credential.query.as_ref() == Some(name),
            KeyLocation::Path(start) => credential.path_starts().any(|own| own == start),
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
                .remedy(format!("To allow it, set `{}` on the credential.", place.setting())));
        }
        if !credential.may_be_sent_to(target) {
            return Err(refuse("is swapped only over TLS.".into())
                .remedy("Use https://, or set `allow_plaintext = true` on the credential."));
        }
        own = own.or(Some(credential));
    }
    own.cloned().ok_or_else(|| refuse("is dead.".into()))
}
