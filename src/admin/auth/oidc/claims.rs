//! The claims of an OpenID provider about a person, and which of them are trusted.

use serde::Deserialize;
use serde_json::{Map, Value};

use crate::base::json::one_or_many;
use crate::config::access::Name;

const GOOGLE: &str = "https://accounts.google.com";
const GMAIL_DOMAINS: [&str; 2] = ["gmail.com", "googlemail.com"];

/// From an ID token or the user info endpoint.
#[derive(Deserialize)]
pub struct Claims {
    pub sub: String,
    #[serde(flatten)]
    others: Map<String, Value>,
}

impl Claims {
    pub fn get(&self, name: &str) -> &Value {
        self.others.get(name).unwrap_or(&Value::Null)
    }

    /// The person's address, if the provider vouches for it.
    pub fn email(&self, issuer: &str) -> Option<Name> {
        let email: Name = self.get("email").as_str()?.parse().ok()?;
        let (_, domain) = email.as_str().rsplit_once('@')?;
        // Anybody who once read mail at an address can keep a private Google account on it, with `email_verified`.
        // Only an account that an organisation manages has `hd`.
        let is_managed = self.get("hd").as_str().is_some_and(|hosted| !hosted.is_empty());
        let is_authority = issuer != GOOGLE || is_managed || GMAIL_DOMAINS.contains(&domain);
        (self.get("email_verified") == true && is_authority).then_some(email)
    }

    /// With no `@` in it, a subject cannot pass for an email address.
    pub fn subject_name(&self) -> Result<Name, String> {
        format!("oidc:{}", self.sub.replace('%', "%25").replace('@', "%40")).parse()
    }

    pub fn groups(&self, claim: &str) -> Option<Vec<String>> {
        let groups = one_or_many(self.others.get(claim)?);
        Some(groups.iter().filter_map(|group| group.as_str().map(str::to_owned)).collect())
    }
}
