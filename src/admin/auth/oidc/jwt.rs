//! Verifying what a provider has signed (OpenID Connect Core, section 3.1.3.7).

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use jsonwebtoken::jwk::{AlgorithmParameters, Jwk, PublicKeyUse};
use jsonwebtoken::{Algorithm, AlgorithmFamily, DecodingKey, Header, Validation};
use secrecy::{ExposeSecret, SecretString};
use serde_json::{Value, json};

use super::claims::Claims;
use super::discovery::Metadata;
use crate::base::crypto::same_secret;
use crate::base::json::one_or_many;

pub struct Verifier<'a> {
    pub provider: &'a Metadata,
    pub client_id: &'a str,
    pub secret: Option<&'a SecretString>,
}

impl Verifier<'_> {
    pub fn id_token(&self, token: &str, nonce: &str) -> Result<Claims> {
        let header = jsonwebtoken::decode_header(token)?;
        let announced = &self.provider.id_token_signing_alg_values_supported;
        ensure!(
            announced.iter().any(|name| name.parse::<Algorithm>().is_ok_and(|known| known == header.alg)),
            "the provider does not announce the algorithm {:?}",
            header.alg
        );
        let claims = self.verify(token, &header, &["exp"])?;
        ensure!(claims.get("iat").is_number(), "it does not say when it was issued");
        let party = claims.get("azp");
        ensure!(party.is_null() || party == self.client_id, "it was issued to another client");
        let own = claims.get("nonce").as_str();
        ensure!(
            own.is_some_and(|own| same_secret(own.as_bytes(), nonce.as_bytes())),
            "its nonce is not that of this sign-in"
        );
        Ok(claims)
    }

    pub fn user_info(&self, token: &str) -> Result<Claims> {
        let header = jsonwebtoken::decode_header(token)?;
        ensure!(header.alg == Algorithm::RS256, "it is signed with {:?}, not RS256", header.alg);
        self.verify(token, &header, &[])
    }

    /// Checks the signature, issuer, audience and expiry.
    fn verify(&self, token: &str, header: &Header, required: &[&str]) -> Result<Claims> {
        // An access token or a logout token from the same provider has another type.
        let kind = header.typ.as_deref().unwrap_or("jwt").to_ascii_lowercase();
        ensure!(
            matches!(kind.trim_start_matches("application/"), "jwt" | "jose"),
            "it has the type {kind:?}"
        );
        ensure!(header.cty.is_none() && header.crit.is_none(), "it is nested or needs an extension");

        let mut validation = Validation::new(header.alg);
        validation.set_required_spec_claims(required);
        validation.leeway = 0;
        // The library accepts a list with any one match in it, so both of these are compared here.
        validation.validate_aud = false;
        let claims: Claims = jsonwebtoken::decode(token, &self.key(header)?, &validation)?.claims;
        ensure!(claims.get("iss") == self.provider.issuer.as_str(), "it is from another issuer");
        let audiences = one_or_many(claims.get("aud"));
        let is_own = |audience: &Value| audience == self.client_id;
        ensure!(audiences.iter().any(is_own), "its audience is not this client");
        // Zitadel lists every client of a project, so only `azp` tells which of them it was issued to.
        ensure!(
            audiences.iter().all(is_own) || is_own(claims.get("azp")),
            "it has a second audience, and its `azp` does not name this client"
        );
        Ok(claims)
    }

    fn key(&self, header: &Header) -> Result<DecodingKey> {
        // Never a published key: anybody could sign with that.
        if header.alg.family() == AlgorithmFamily::Hmac {
            let secret = self.secret.context("it is signed with a client secret, and there is none")?;
            return Ok(DecodingKey::from_secret(secret.expose_secret().as_bytes())?);
        }
        let mut keys = (self.provider.keys.iter())
            .filter(|key| may_have_signed(key, header))
            .filter_map(decoding_key)
            .filter(|key| key.family() == header.alg.family());
        match (keys.next(), keys.next()) {
            (Some(key), None) => Ok(key),
            (None, _) => bail!("none of the provider's keys fits it"),
            _ => bail!("several of the provider's keys fit it"),
        }
    }
}

fn decoding_key(key: &Jwk) -> Option<DecodingKey> {
    let AlgorithmParameters::RSA(rsa) = &key.algorithm else { return DecodingKey::from_jwk(key).ok() };
    // Some providers put a zero byte before the modulus (RFC 7518, section 6.3.1.1), which AWS-LC refuses.
    let [modulus, exponent] = [&rsa.n, &rsa.e].map(|number| {
        let bytes = BASE64_URL_SAFE_NO_PAD.decode(number).ok()?;
        Some(Vec::from_iter(bytes.into_iter().skip_while(|&byte| byte == 0)))
    });
    Some(DecodingKey::from_rsa_raw_components(&modulus?, &exponent?))
}

fn may_have_signed(key: &Jwk, header: &Header) -> bool {
    let key = &key.common;
    (header.kid.is_none() || header.kid == key.key_id)
        && key.public_key_use.as_ref().is_none_or(|purpose| *purpose == PublicKeyUse::Signature)
        && key.key_algorithm.is_none_or(|algorithm| json!(algorithm) == json!(header.alg))
}
