//! An RSA key, and a check of the JWTs that it signs which shares no code with their maker.

use std::sync::LazyLock;
use std::time::{SystemTime, UNIX_EPOCH};

use aws_lc_rs::encoding::AsDer;
use aws_lc_rs::rsa::{KeyPair, KeySize};
use aws_lc_rs::signature::{KeyPair as _, RSA_PKCS1_2048_8192_SHA256, UnparsedPublicKey};
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine};
use serde_json::Value;

pub static KEY: LazyLock<Signer> = LazyLock::new(Signer::new);

pub struct Signer(KeyPair);

impl Signer {
    pub fn new() -> Self {
        Self(KeyPair::generate(KeySize::Rsa2048).unwrap())
    }

    /// As Google gives it out.
    pub fn pkcs8(&self) -> String {
        pem("PRIVATE KEY", self.0.as_der().unwrap().as_ref())
    }

    /// As GitHub gives it out. At this size, PKCS #8 only puts 26 bytes before it.
    pub fn pkcs1(&self) -> String {
        pem("RSA PRIVATE KEY", &self.0.as_der().unwrap().as_ref()[26..])
    }

    /// The claims, if the JWT is signed by this key, valid now, and lives at most `longest` seconds.
    pub fn verify(&self, jwt: &str, longest: u64) -> Option<Value> {
        let decode = |part: &str| BASE64_URL_SAFE_NO_PAD.decode(part).ok();
        let json = |part: &str| serde_json::from_slice::<Value>(&decode(part)?).ok();
        let (signed, signature) = jwt.rsplit_once('.')?;
        let public = UnparsedPublicKey::new(&RSA_PKCS1_2048_8192_SHA256, self.0.public_key().as_ref());
        public.verify(signed.as_bytes(), &decode(signature)?).ok()?;
        let (header, claims) = signed.split_once('.')?;
        let (header, claims) = (json(header)?, json(claims)?);
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs();
        let (issued, expiry) = (claims["iat"].as_u64()?, claims["exp"].as_u64()?);
        (header["alg"] == "RS256" && (issued..expiry).contains(&now) && expiry - issued <= longest)
            .then_some(claims)
    }
}

fn pem(label: &str, der: &[u8]) -> String {
    let lines: Vec<_> = der.chunks(48).map(|chunk| BASE64_STANDARD.encode(chunk)).collect();
    format!("-----BEGIN {label}-----\n{}\n-----END {label}-----\n", lines.join("\n"))
}
