//! A fake OpenID provider that gives out whatever ID token it is told to.

use std::collections::HashMap;
use std::sync::LazyLock;

use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::rsa::KeySize;
use aws_lc_rs::signature::{
    ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair, KeyPair, RSA_PKCS1_SHA256, RSA_PKCS1_SHA512, RsaKeyPair,
};
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use base64::prelude::Engine;

use super::*;

pub const CLIENT_SECRET: &str = "the-client-secret-of-the-tests";

pub fn fields(query: &str) -> HashMap<String, String> {
    form_urlencoded::parse(query.as_bytes()).into_owned().collect()
}

/// The provider's published key for each algorithm.
static RSA: LazyLock<RsaKeyPair> = LazyLock::new(|| RsaKeyPair::generate(KeySize::Rsa2048).unwrap());
static ECDSA: LazyLock<EcdsaKeyPair> =
    LazyLock::new(|| EcdsaKeyPair::generate(&ECDSA_P256_SHA256_FIXED_SIGNING).unwrap());

fn published_keys() -> Value {
    let (rsa, point) = (RSA.public_key(), ECDSA.public_key().as_ref());
    let [n, e] = [rsa.modulus(), rsa.exponent()]
        .map(|number| URL_SAFE_NO_PAD.encode(number.big_endian_without_leading_zero()));
    let signed_n = URL_SAFE_NO_PAD.encode([&[0], rsa.modulus().big_endian_without_leading_zero()].concat());
    let [x, y] = [&point[1..33], &point[33..]].map(|number| URL_SAFE_NO_PAD.encode(number));
    json!({"keys": [
        {"kty": "new", "kid": 7},
        {"kty": "RSA", "kid": "rsa", "use": "sig", "alg": "RS256", "n": n, "e": e},
        {"kty": "RSA", "kid": "twin", "n": n, "e": e},
        {"kty": "RSA", "kid": "leading-zero", "n": signed_n, "e": e},
        {"kty": "RSA", "kid": "for-encryption", "use": "enc", "n": n, "e": e},
        {"kty": "RSA", "kid": "for-pss", "alg": "PS256", "n": n, "e": e},
        {"kty": "EC", "kid": "ec", "crv": "P-256", "x": x, "y": y},
        {"kty": "oct", "kid": "published", "k": URL_SAFE_NO_PAD.encode("published")},
    ]})
}

/// `alg`, `kid`, `typ`, `cty` and `crit` go into the header, and `key` is the secret of an HMAC.
pub fn jwt(mut claims: Value) -> String {
    let mut take = |name: &str| claims.as_object_mut().unwrap().remove(name);
    let head = ["alg", "kid", "typ", "cty", "crit"].into_iter().filter_map(|name| Some((name, take(name)?)));
    let (head, secret) = (Value::from_iter(head), take("key").unwrap_or_default());
    let signed = [&head, &claims].map(|part| URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
    let (text, random) = (signed.as_bytes(), SystemRandom::new());
    let signature = match (head["alg"].as_str().unwrap(), secret.as_str().unwrap_or(CLIENT_SECRET)) {
        (algorithm @ ("RS256" | "RS512"), CLIENT_SECRET) => {
            let padding = if algorithm == "RS256" { &RSA_PKCS1_SHA256 } else { &RSA_PKCS1_SHA512 };
            let mut signature = vec![0; RSA.public_modulus_len()];
            RSA.sign(padding, &random, text, &mut signature).unwrap();
            signature
        }
        ("ES256", CLIENT_SECRET) => ECDSA.sign(&random, text).unwrap().as_ref().to_vec(),
        (_, secret) => hmac_sha256(secret.as_bytes(), &signed).as_ref().to_vec(),
    };
    format!("{signed}.{}", URL_SAFE_NO_PAD.encode(signature))
}

pub fn claims_of(token: &str) -> Value {
    serde_json::from_slice(&URL_SAFE_NO_PAD.decode(token.split('.').nth(1).unwrap()).unwrap()).unwrap()
}

/// The code that it is sent is the ID token that it gives back. The claim `info` in that is the user info.
pub fn obliging_provider(issuer: &str, auth_method: &str, seen: &Seen) -> http::Response<Body> {
    let answer = match seen.target.rsplit('/').next().unwrap() {
        // Microsoft Graph. The claim `graph` holds its pages.
        page if page.starts_with("transitiveMemberOf") => {
            let number = page.split_once("page=").map_or(0, |(_, number)| number.parse::<usize>().unwrap());
            match &claims_of(seen.content.header("authorization").unwrap())["graph"][number] {
                Value::Null => return respond(403, &[], full("")),
                page => page.clone(),
            }
        }
        "token" => {
            let code = &fields(&seen.content.text())["code"];
            json!({"access_token": code, "token_type": "Bearer", "id_token": code})
        }
        "info" => {
            let claims = claims_of(seen.content.header("authorization").unwrap());
            match &claims["info"] {
                Value::Null => json!({"sub": claims["sub"]}),
                Value::Number(status) => return respond(status.as_u64().unwrap() as u16, &[], full("")),
                Value::String(signed) => {
                    return respond(200, &[("content-type", "application/jwt")], full(signed.clone()));
                }
                info => info.clone(),
            }
        }
        "keys" => published_keys(),
        _ => json!({
            "issuer": issuer,
            "authorization_endpoint": format!("{issuer}/authorize?tenant=1"),
            "token_endpoint": format!("{issuer}/token"),
            "userinfo_endpoint": format!("{issuer}/info"),
            "jwks_uri": format!("{issuer}/keys"),
            "token_endpoint_auth_methods_supported": [auth_method],
            "id_token_signing_alg_values_supported": ["HS256", "RS256", "ES256", "none"],
        }),
    };
    respond(200, &[("content-type", "application/json")], full(answer.to_string()))
}
