//! Signing with the private key of an app or a service account.

use anyhow::{Context, Result};
use jsonwebtoken::{Algorithm, EncodingKey, Header};
use serde_json::Value;

use crate::base::clock::Timestamp;
use crate::credential::keyring::Keyring;

/// Allows for a server whose clock is behind.
const BACKDATED_SECONDS: i64 = 60;
/// GitHub takes ten minutes at most.
const LIFE_SECONDS: i64 = 540;
const PEM_LINE: usize = 64;

pub struct SigningKey(EncodingKey);

impl SigningKey {
    /// Registers the key's last lines for scrubbing: those are private, and a whole PEM text can be formatted in many
    /// ways.
    pub fn read(pem: &str, keyring: &Keyring) -> Result<Self> {
        // Environment variables often hold a PEM text with escaped newlines.
        let pem = pem.replace("\\n", "\n");
        let key = EncodingKey::from_rsa_pem(pem.as_bytes()).ok();
        let key = key.context("the private key is not an RSA key in PEM form")?;
        for line in pem.lines().rev().filter(|line| line.len() == PEM_LINE).take(3) {
            keyring.remember(line)?;
        }
        Ok(Self(key))
    }

    /// Adds the times to `claims`.
    pub fn sign(&self, mut claims: Value, key_id: Option<String>) -> Result<String> {
        let issued = Timestamp::now().millis() / 1000 - BACKDATED_SECONDS;
        (claims["iat"], claims["exp"]) = (issued.into(), (issued + LIFE_SECONDS).into());
        let header = Header { kid: key_id, ..Header::new(Algorithm::RS256) };
        jsonwebtoken::encode(&header, &claims, &self.0).context("cannot sign with the private key")
    }
}
