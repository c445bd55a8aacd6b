//! Who is calling the admin API, and what they may do.

use serde::{Deserialize, Serialize};

use crate::admin::api::problem::{Code, Problem};
use crate::admin::listener::Admin;
use crate::audit::name_of;
use crate::config::DEFAULT_PROFILE;
use crate::config::access::{Name, Person, Rights, Role};
use crate::control::tokens::{self, TokenStatus};

/// The identity behind a sign-in link or session. Its rights are looked up again at each request.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Holder {
    /// Whoever has the admin token or the store, and the name that they gave.
    Operator(Option<String>),
    /// A named token, by its id.
    Token(String),
    SignedIn {
        issuer: String,
        person: Person,
    },
}

/// Proof that a request carried a credential.
#[derive(Clone)]
pub struct Caller {
    pub holder: Holder,
    /// None for the operator, who can give any name.
    pub person: Option<Person>,
    pub rights: Rights,
    pub is_browser: bool,
}

impl Caller {
    pub fn operator(name: Option<String>) -> Self {
        let rights = Rights { roles: vec![Role::Admin], ..Rights::default() };
        Self { holder: Holder::Operator(name), person: None, rights, is_browser: false }
    }

    pub fn with_token(token: TokenStatus) -> Result<Self, Problem> {
        if token.state != tokens::State::Active {
            return Err(Code::Unauthorized.because(format!(
                "the token {} is {}",
                token.id,
                name_of(&token.state)
            )));
        }
        let TokenStatus { id, name, role, profiles, max_budget_usd, .. } = token;
        let rights = Rights { roles: vec![role], profiles, max_budget_usd };
        Ok(Self { holder: Holder::Token(id), person: Some(Person::named(name)), rights, is_browser: false })
    }

    pub async fn in_browser(admin: &Admin, holder: Holder) -> Result<Self, Problem> {
        let caller = match &holder {
            Holder::Operator(name) => Self::operator(name.clone()),
            Holder::Token(id) => {
                let id = id.clone();
                let token = admin.gate.store.read(move |tx| tokens::show(tx, &id)).await?;
                Self::with_token(token.ok_or_else(|| Code::Unauthorized.because("the token is gone"))?)?
            }
            Holder::SignedIn { issuer, person } => {
                let access = &admin.gate.settings().config.access;
                let rights = access.rights_of(person);
                if rights.roles.is_empty() || access.oidc.as_ref().is_none_or(|oidc| oidc.issuer != *issuer) {
                    let name = person.name.as_str();
                    let why = if person.name.is_address() {
                        ""
                    } else {
                        ", as the provider gave no verified email address"
                    };
                    return Err(Code::Unauthorized
                        .because(format!("you are known as {name}{why}, and `[access]` gives you no role")));
                }
                Self { person: Some(person.clone()), holder, rights, is_browser: true }
            }
        };
        Ok(Self { is_browser: true, ..caller })
    }

    /// The name for the record. Only the operator, whose token has no name, is asked for one.
    pub fn name(&self, claimed: Option<String>) -> Result<String, Problem> {
        match (&self.person, &self.holder, claimed) {
            (Some(person), ..) => Ok(person.name.as_str().to_owned()),
            (_, Holder::Operator(Some(name)), _) => Ok(name.clone()),
            (.., None) => Ok("admin".into()),
            (.., Some(name)) => match name.parse::<Name>() {
                Ok(name) => Ok(name.as_str().to_owned()),
                Err(why) => Err(Code::BadRequest.because(format!("cannot use `by`: {why}"))),
            },
        }
    }

    /// The identity for a link or session that this caller creates.
    pub fn delegate(&self, claimed: Option<String>) -> Result<Holder, Problem> {
        Ok(match self.holder {
            Holder::Operator(_) => Holder::Operator(Some(self.name(claimed)?)),
            _ => self.holder.clone(),
        })
    }

    pub fn is(&self, role: Role) -> bool {
        self.rights.roles.contains(&role)
    }

    pub fn require(&self, any_of: &[Role]) -> Result<(), Problem> {
        if any_of.iter().any(|role| self.is(*role)) {
            return Ok(());
        }
        let names = |roles: &[Role]| roles.iter().map(name_of).collect::<Vec<_>>();
        let (needed, own) = (names(any_of).join(" or "), names(&self.rights.roles).join(" and "));
        Err(Code::Forbidden
            .because(format!("this needs the role {needed}, and {} has {own}", self.name(None)?)))
    }

    /// The profile that is meant when none is named.
    pub fn usual_profile(&self) -> &str {
        match &self.rights.profiles[..] {
            [only] if !self.is(Role::Admin) => only,
            _ => DEFAULT_PROFILE,
        }
    }

    /// For a launcher.
    pub fn require_profile(&self, name: &str) -> Result<(), Problem> {
        let allowed = &self.rights.profiles;
        if allowed.iter().any(|profile| profile == name) {
            return Ok(());
        }
        Err(Code::Forbidden.because(format!(
            "as a launcher you may not use the profile {name:?}; give `--profile` one of: {}",
            allowed.join(", ")
        )))
    }

    /// Some for a caller who is only a launcher: it sees only the runs of this owner.
    pub fn owner_filter(&self) -> Option<String> {
        let sees_all = [Role::Admin, Role::Approver, Role::Viewer].into_iter().any(|role| self.is(role));
        self.person.as_ref().filter(|_| !sees_all).map(|person| person.name.as_str().to_owned())
    }

    pub fn owns(&self, owner: &str) -> bool {
        self.person.as_ref().is_some_and(|person| person.name.as_str() == owner)
    }

    pub fn sees(&self, owner: &str) -> bool {
        self.owner_filter().is_none_or(|own| own == owner)
    }
}
