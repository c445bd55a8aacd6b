//! Who has signed in, from the ID token and whatever else the provider must be asked.

use anyhow::{Result, anyhow, bail};

use super::claims::Claims;
use super::client::Client;
use crate::base::text::count;
use crate::config::access::{Access, Name, Oidc, Person};

pub struct Identity {
    pub person: Person,
    /// Why the person is not known by an email address.
    no_email: Option<&'static str>,
    groups: Groups,
}

enum Groups {
    Given,
    /// With the names of the claims that look like groups.
    Absent(Vec<String>),
    /// The person may have some, and this is why they could not be read.
    Unknown(String),
}

pub async fn identify(
    client: &Client<'_>,
    (access, config): (&Access, &Oidc),
    claims: &Claims,
    access_token: &str,
) -> Result<Identity> {
    let claim = config.groups_claim.as_deref();
    let (mut email, mut groups) = (claims.email(&config.issuer), claims.groups(claim));
    let mut similar = Vec::from_iter(claims.names_like_groups().map(str::to_owned));
    let mut failure = None;
    if groups.is_none() && claims.has_too_many_groups(claim) {
        match client.groups_from_graph(access_token).await {
            Ok(found) => groups = Some(found),
            Err(error) => {
                failure = Some(format!(
                    "you are in too many groups for the ID token, and Microsoft Graph did not list them ({error:#}). \
                     An admin can add `User.Read` to `access.oidc.scopes`, or have Entra send only the groups that \
                     are assigned to the application"
                ));
            }
        }
    }
    // Many providers keep these out of the ID token.
    if email.is_err() || (groups.is_none() && failure.is_none()) {
        match client.user_info(access_token, &claims.sub).await {
            Ok(Some(info)) => {
                email = match (email, info.email(&config.issuer)) {
                    (Ok(name), _) | (_, Ok(name)) => Ok(name),
                    (Err(why), _) if !claims.get("email").is_null() => Err(why),
                    (_, Err(why)) => Err(why),
                };
                groups = groups.or_else(|| info.groups(claim));
                similar.extend(info.names_like_groups().map(str::to_owned));
            }
            Ok(None) => {}
            // Under a second name, one person could count as two approvers.
            Err(error)
                if email.is_err()
                    && claims.leaves_email_open()
                    && !claims.subject_name().is_ok_and(|name| has_role_by_name(access, name)) =>
            {
                return Err(error.context("the provider did not say who you are"));
            }
            Err(error) => {
                failure.get_or_insert(format!("your groups are unknown, since user info failed ({error:#})"));
            }
        }
    }
    let no_email = email.as_ref().err().copied();
    let name = email
        .or_else(|_| claims.subject_name())
        .map_err(|why| anyhow!("the provider's name for you is of no use: {why}"))?;
    similar.sort();
    similar.dedup();
    let state = match (&groups, failure) {
        (Some(_), _) => Groups::Given,
        (None, Some(why)) => Groups::Unknown(why),
        (None, None) => Groups::Absent(similar),
    };
    let has_unknown_groups = matches!(state, Groups::Unknown(_));
    Ok(Identity {
        person: Person { name, groups: groups.unwrap_or_default(), has_unknown_groups },
        no_email,
        groups: state,
    })
}

fn has_role_by_name(access: &Access, name: Name) -> bool {
    !access.rights_of(&Person::named(name)).roles.is_empty()
}

impl Identity {
    /// Fails, and says why, unless the person has a role.
    pub fn check(&self, access: &Access, config: &Oidc) -> Result<()> {
        let name = self.person.name.as_str();
        if !access.rights_of(&self.person).roles.is_empty() {
            return Ok(());
        }
        if let Some(doubt) = self.doubt_about_launching(access) {
            bail!("what you may launch depends on {doubt}");
        }
        let why = self
            .no_email
            .map(|why| format!(", as the provider gave no verified email address ({why})"))
            .unwrap_or_default();
        bail!(
            "you are known as {name}{why}, and `[access]` gives you no role; {}",
            self.about_groups(config)
        );
    }

    /// What is not known of the person, if that tightens their limits as a launcher.
    fn doubt_about_launching(&self, access: &Access) -> Option<String> {
        access.launchers_in_doubt(&self.person).next()?;
        let address =
            self.no_email.map(|why| format!("your email address, which the provider did not verify ({why})"));
        let groups = self.why_groups_are_unknown().map(|why| format!("your groups, and {why}"));
        Some(Vec::from_iter(address.into_iter().chain(groups)).join(", or on "))
    }

    pub fn why_groups_are_unknown(&self) -> Option<&str> {
        if let Groups::Unknown(why) = &self.groups { Some(why) } else { None }
    }

    fn about_groups(&self, config: &Oidc) -> String {
        let claim = config.groups_claim.as_deref().unwrap_or("groups");
        match &self.groups {
            Groups::Given => {
                format!("the provider puts you in {}", count(self.person.groups.len() as u64, "group"))
            }
            Groups::Unknown(why) => why.clone(),
            Groups::Absent(similar) if similar.is_empty() => format!("the provider sent no claim `{claim}`"),
            Groups::Absent(similar) => format!(
                "the provider sent no claim `{claim}`, but `access.oidc.groups_claim` could name {}",
                similar.join(" or ")
            ),
        }
    }
}
