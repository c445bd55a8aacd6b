//! `[access]`: how people sign in, and the roles that they get.

use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::credential::SecretSource;
use super::secret::Endpoint;
use super::values::{List, from_text};
use crate::base::money::Money;
use crate::base::text::is_unseen;

const MAX_NAME: usize = 200;

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Access {
    pub oidc: Option<Oidc>,
    pub admin: List<Member>,
    pub approver: List<Member>,
    pub viewer: List<Member>,
    pub launcher: Vec<Launcher>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Oidc {
    /// As it was written, since the provider must call itself exactly this.
    #[serde(deserialize_with = "issuer")]
    pub issuer: String,
    pub client_id: String,
    pub client_secret: Option<SecretSource>,
    /// Beside `openid` and `email`.
    #[serde(default)]
    pub scopes: List<String>,
    pub groups_claim: Option<String>,
}

fn issuer<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    let text = String::deserialize(deserializer)?;
    text.parse::<Endpoint>().map(|_| text).map_err(de::Error::custom)
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Launcher {
    pub members: List<Member>,
    pub profiles: List<String>,
    pub max_budget_usd: Option<Money>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, clap::ValueEnum, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Admin,
    Approver,
    Launcher,
    Viewer,
}

/// What somebody may do.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Rights {
    pub roles: Vec<Role>,
    /// What a launcher may start.
    pub profiles: Vec<String>,
    pub max_budget_usd: Option<Money>,
}

impl Access {
    /// Of several `[[access.launcher]]`, the first that names the person counts. An earlier one that may name them, for
    /// all that is known, can only tighten it.
    pub fn rights_of(&self, person: &Person) -> Rights {
        let own = self.launcher.iter().position(|launcher| person.is_among(&launcher.members));
        let launcher = own.and_then(|own| self.launcher.get(own));
        let mut profiles = launcher.map(|launcher| launcher.profiles.to_vec()).unwrap_or_default();
        let mut max_budget_usd = launcher.and_then(|launcher| launcher.max_budget_usd);
        let mut is_launcher = launcher.is_some();
        for earlier in self.launchers_in_doubt(person) {
            profiles.retain(|profile| earlier.profiles.contains(profile));
            max_budget_usd = max_budget_usd.into_iter().chain(earlier.max_budget_usd).min();
            is_launcher = !profiles.is_empty();
        }
        let roles = [
            (Role::Admin, person.is_among(&self.admin)),
            (Role::Approver, person.is_among(&self.approver)),
            (Role::Launcher, is_launcher),
            (Role::Viewer, person.is_among(&self.viewer)),
        ];
        let roles = roles.into_iter().filter_map(|(role, has_it)| has_it.then_some(role)).collect();
        Rights { roles, profiles, max_budget_usd }
    }

    /// Those before the person's own `[[access.launcher]]` that may name them too.
    pub fn launchers_in_doubt(&self, person: &Person) -> impl Iterator<Item = &Launcher> {
        let own = self.launcher.iter().position(|launcher| person.is_among(&launcher.members));
        self.launcher.iter().take(own.unwrap_or(0)).filter(|launcher| person.may_be_among(&launcher.members))
    }

    pub fn secret(&self) -> Option<&SecretSource> {
        self.oidc.as_ref()?.client_secret.as_ref()
    }

    pub(super) fn secret_mut(&mut self) -> Option<&mut SecretSource> {
        self.oidc.as_mut()?.client_secret.as_mut()
    }
}

/// Somebody whose name was proved, and not just stated.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Person {
    pub name: Name,
    pub groups: Vec<String>,
    /// The provider failed to say which groups they are in.
    #[serde(default)]
    pub has_unknown_groups: bool,
}

impl Person {
    pub fn named(name: Name) -> Self {
        Self { name, groups: Vec::new(), has_unknown_groups: false }
    }

    pub fn is_among(&self, members: &[Member]) -> bool {
        members.iter().any(|member| match member {
            Member::Named(name) => *name == self.name,
            Member::Domain(domain) => self.name.0.rsplit_once('@').is_some_and(|(_, own)| own == domain),
            Member::Group(group) => self.groups.contains(group),
        })
    }

    /// Somebody with no verified address may have any. The one that they state is no guide, as they can change it.
    fn may_be_among(&self, members: &[Member]) -> bool {
        members.iter().any(|member| match member {
            Member::Named(name) => name.is_address() && !self.name.is_address(),
            Member::Domain(_) => !self.name.is_address(),
            Member::Group(_) => self.has_unknown_groups,
        })
    }
}

from_text!(Name, Member);

/// The name of a person or a token. An email address is kept in lower case.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Name(String);

impl Name {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn is_address(&self) -> bool {
        self.0.contains('@')
    }
}

impl FromStr for Name {
    type Err = String;
    fn from_str(text: &str) -> Result<Self, String> {
        if !(1..=MAX_NAME).contains(&text.len()) || text.contains(is_unseen) || text.trim() != text {
            return Err(format!("a name must be 1 to {MAX_NAME} bytes of visible text"));
        }
        // Only ASCII, or the Kelvin sign would pass for a `k`.
        Ok(Self(if text.contains('@') { text.to_ascii_lowercase() } else { text.to_owned() }))
    }
}

/// `alice@example.com`, `*@example.com` or `group:sre`.
#[derive(Clone, Debug, PartialEq)]
pub enum Member {
    Named(Name),
    Domain(String),
    Group(String),
}

impl FromStr for Member {
    type Err = String;
    fn from_str(text: &str) -> Result<Self, String> {
        let is_plain = |rest: &str| !rest.is_empty() && !rest.contains('*');
        match (text.strip_prefix("group:"), text.strip_prefix("*@")) {
            (Some(group), _) if is_plain(group) => Ok(Self::Group(group.to_owned())),
            (_, Some(domain)) if is_plain(domain) => Ok(Self::Domain(domain.to_ascii_lowercase())),
            (None, None) if is_plain(text) => text.parse().map(Self::Named),
            _ => Err(format!("{text:?} is not like alice@example.com, *@example.com or group:sre")),
        }
    }
}

impl fmt::Display for Member {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Named(name) => f.write_str(name.as_str()),
            Self::Domain(domain) => write!(f, "*@{domain}"),
            Self::Group(group) => write!(f, "group:{group}"),
        }
    }
}

impl Serialize for Member {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_member_matches_only_what_it_names() {
        for (member, name, expected) in [
            ("Kim@Example.com", "kim@EXAMPLE.com", true),
            ("kim@example.com", "\u{212a}im@example.com", false),
            ("*@example.com", "kim@example.com", true),
            ("*@example.com", "kim@notexample.com", false),
            ("*@example.com", "kim@eu.example.com", false),
            ("*@example.com", "\"kim@example.com\"@other.test", false),
            ("group:sre", "kim", true),
            ("group:dev", "group:dev", false),
            ("sre", "kim", false),
        ] {
            let person = Person { groups: vec!["sre".into()], ..Person::named(name.parse().unwrap()) };
            assert_eq!(person.is_among(&[member.parse().unwrap()]), expected, "{member} {name}");
        }
        for text in ["", "*", "*@", "*@*.example.com", "k*@example.com", "group:", "group:*"] {
            assert!(text.parse::<Member>().is_err(), "{text}");
        }
    }
}
