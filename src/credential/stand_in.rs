//! Making stand-ins, and knowing a secret by its name.

use std::collections::BTreeMap;
use std::sync::Arc;

use secrecy::ExposeSecret;

use super::keyring::{Keyring, Secret};
use crate::base::crypto::random_text;
use crate::config::credential::Credential;
use crate::config::profile::Profile;

/// In every stand-in, so that a person or a secret scanner who finds one can tell that it is no real key.
const MARKER: &str = "tollgate";
const RANDOM_LENGTH: usize = 40;
/// Claude Code asks whether to use each API key that it has not seen, and knows a key by its last 20 characters.
const ANTHROPIC_ENDING: &str = "standinforyourapikey";

/// Clients choose a provider or a header by these. Only a listed prefix is copied: guessing where a prefix
/// ends would give away part of the key. Longer ones come first.
#[rustfmt::skip]
const PREFIXES: &[&str] = &[
    "sk-ant-api03-", "sk-ant-admin01-", "sk-ant-oat01-", "sk-ant-", "sk-or-v1-", "sk-proj-", "sk-svcacct-",
    "sk-admin-", "sk-", "sk_live_", "sk_test_", "rk_live_", "rk_test_", "github_pat_", "ghp_", "gho_", "ghu_",
    "ghs_", "glpat-", "xoxb-", "xoxp-", "xapp-", "AIza", "ya29.", "gsk_", "xai-", "hf_", "pplx-", "tvly-",
    "tgp_v1_", "npm_", "pypi-", "ABSK",
];

/// A new stand-in for each of a profile's credentials, by name.
pub fn for_profile(profile: &Profile, keyring: &Keyring) -> BTreeMap<String, String> {
    let stand_in = |credential: &Arc<Credential>| {
        let real = keyring.read(&credential.secret).ok();
        (
            credential.name.clone(),
            mint(real.as_ref().map(|real| real.expose_secret()), credential.prefix.as_deref()),
        )
    };
    profile.credentials.iter().map(stand_in).collect()
}

/// For a key that had to be fetched before it could be looked at.
pub fn like(real: &Secret, credential: &Credential) -> String {
    mint(Some(real.expose_secret()), credential.prefix.as_deref())
}

pub fn mint(real: Option<&str>, usual_prefix: Option<&str>) -> String {
    let known = real.and_then(|real| PREFIXES.iter().copied().find(|prefix| real.starts_with(prefix)));
    let prefix = known.or(usual_prefix).unwrap_or_default();
    let ending = if matches!(prefix, "sk-ant-api03-" | "sk-ant-") { ANTHROPIC_ENDING } else { "" };
    format!("{prefix}{MARKER}{}{ending}", random_text(RANDOM_LENGTH))
}

pub fn looks_like_one(text: &str) -> bool {
    text.contains(MARKER)
}

/// Stricter than [`looks_like_one`]: a URL or a name may well have the marker in it.
pub fn occurs_in(text: &str) -> bool {
    count_in(text) > 0
}

pub fn count_in(text: &str) -> usize {
    let is_random = |rest: &str| {
        rest.as_bytes().get(..RANDOM_LENGTH).is_some_and(|it| it.iter().all(u8::is_ascii_alphanumeric))
    };
    if looks_like_one(text) { text.split(MARKER).skip(1).filter(|rest| is_random(rest)).count() } else { 0 }
}

/// Whether a value is a key by its own look: a known prefix, a private key, or a URL with a password.
pub fn is_secret_value(value: &str) -> bool {
    // A password in base64 may have slashes. What is all digits is a port.
    let login = value.split_once("://").and_then(|(_, rest)| rest.rsplit_once('@')?.0.split_once(':'));
    let is_port = |rest: &str| rest.split_once('/').is_some_and(|(port, _)| port.parse::<u16>().is_ok());
    (value.len() >= 20
        && !value.contains([' ', '/'])
        && PREFIXES.iter().any(|prefix| value.starts_with(prefix)))
        || value.contains("PRIVATE KEY-----")
        || login.is_some_and(|(user, rest)| !user.contains(['/', '[']) && !is_port(rest))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::redact::is_secret_name;

    #[test]
    fn keeps_the_prefix_and_nothing_else() {
        assert!(mint(Some("sk-ant-api03-abc-def"), Some("sk-")).starts_with("sk-ant-api03-tollgate"));
        assert!(mint(Some("abc-def-ghi"), None).starts_with("tollgate"));
        assert!(mint(None, Some("sk-")).starts_with("sk-tollgate"));
    }

    #[test]
    fn tells_secrets_from_settings() {
        for name in [
            "GITHUB_TOKEN",
            "AWS_SECRET_ACCESS_KEY",
            "PGPASSWORD",
            "npm_config__authToken",
            "x-api-key",
            "MYSQL_PWD",
        ] {
            assert!(is_secret_name(name), "{name}");
        }
        for name in ["PATH", "PWD", "MAX_TOKENS", "TOKENIZERS_PARALLELISM", "GIT_AUTHOR_NAME", "KEYMAP"] {
            assert!(!is_secret_name(name), "{name}");
        }
        assert!(
            is_secret_value("postgres://app:a/b@db/app") && !is_secret_value("http://localhost:80/@scope")
        );
        assert!(is_secret_value("postgres://app:pw@db/app") && !is_secret_value("https://example.com/a:b@c"));
    }
}
