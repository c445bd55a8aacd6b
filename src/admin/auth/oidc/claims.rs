//! The claims of an OpenID provider about a person, and which of them are trusted.

use serde::Deserialize;
use serde_json::{Map, Value};

use crate::base::json::one_or_many;
use crate::config::access::Name;

const GOOGLE: &str = "https://accounts.google.com";
const GMAIL_DOMAINS: [&str; 2] = ["gmail.com", "googlemail.com"];
const USUAL_GROUPS_CLAIMS: [&str; 2] = ["groups", "cognito:groups"];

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

    /// The person's address if the provider vouches for it, and otherwise why it does not count.
    pub fn email(&self, issuer: &str) -> Result<Name, &'static str> {
        const NONE: &str = "it sent none";
        let email: Name = self.get("email").as_str().and_then(|text| text.parse().ok()).ok_or(NONE)?;
        let (_, domain) = email.as_str().rsplit_once('@').ok_or(NONE)?;
        match self.is_email_verified() {
            Some(true) => {}
            Some(false) => return Err("it says that yours is not verified"),
            None if self.is_from_entra() => {
                return Err("Entra verifies one only with the optional claim `xms_edov`");
            }
            None => return Err("it sent no `email_verified`"),
        }
        // Anybody who once read mail at an address can keep a private Google account on it, with `email_verified`.
        // Only an account that an organisation manages has `hd`.
        let is_managed = self.get("hd").as_str().is_some_and(|hosted| !hosted.is_empty());
        if issuer == GOOGLE && !is_managed && !GMAIL_DOMAINS.contains(&domain) {
            return Err("a private Google account does not prove an address outside gmail.com");
        }
        Ok(email)
    }

    /// None if the provider does not say. Entra has `xms_edov`: the owner of the address's domain is verified.
    fn is_email_verified(&self) -> Option<bool> {
        let said = ["email_verified", "xms_edov"].into_iter().map(|name| self.get(name));
        said.filter(|value| !value.is_null()).map(is_true).reduce(|one, other| one && other)
    }

    /// Whether user info could turn an address that does not count into one that does. Entra's never does.
    pub fn leaves_email_open(&self) -> bool {
        self.is_email_verified() != Some(false) && !self.is_from_entra()
    }

    fn is_from_entra(&self) -> bool {
        self.get("tid").is_string()
    }

    /// With no `@` in it, a subject cannot pass for an email address.
    pub fn subject_name(&self) -> Result<Name, String> {
        format!("oidc:{}", self.sub.replace('%', "%25").replace('@', "%40")).parse()
    }

    /// `claim` is `groups_claim`. None if the claim is absent.
    pub fn groups(&self, claim: Option<&str>) -> Option<Vec<String>> {
        let usual = || USUAL_GROUPS_CLAIMS.into_iter().find(|name| !self.get(name).is_null());
        Some(match self.get(claim.or_else(usual)?) {
            Value::Null => return None,
            // Zitadel maps each role to the organisations that granted it.
            Value::Object(roles) => {
                let is_granted = |by: &Value| by.as_object().is_some_and(|by| !by.is_empty());
                roles.iter().filter(|(_, by)| is_granted(by)).map(|(role, _)| role.clone()).collect()
            }
            groups => {
                one_or_many(groups).iter().filter_map(|group| group.as_str().map(str::to_owned)).collect()
            }
        })
    }

    /// Whether Entra left the groups out because there are over 200.
    pub fn has_too_many_groups(&self, claim: Option<&str>) -> bool {
        claim.is_none_or(|claim| claim == "groups")
            && (self.get("_claim_names").get("groups").is_some() || is_true(self.get("hasgroups")))
    }

    /// The claims that `groups_claim` may have been meant to name.
    pub fn names_like_groups(&self) -> impl Iterator<Item = &str> {
        self.others
            .keys()
            .map(String::as_str)
            .filter(|name| name.ends_with("groups") || name.ends_with("roles"))
    }
}

/// Cognito and Entra write some booleans as text.
fn is_true(value: &Value) -> bool {
    match value {
        Value::String(text) => text.eq_ignore_ascii_case("true") || text == "1",
        other => other == true,
    }
}
