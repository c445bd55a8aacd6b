//! Named API tokens, each with a role and an expiry. The store keeps only their hashes.

use std::time::Duration;

use anyhow::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::audit::{Kind, Record, name_of};
use crate::base::clock::Timestamp;
use crate::base::crypto::{Hash, hash, new_id, random_text};
use crate::base::money::Money;
use crate::base::refusal::{Reason, Refusal};
use crate::config::Config;
use crate::config::access::{Name, Role};
use crate::config::values::Span;
use crate::store::tables::tokens::{self, TokenRow};
use crate::store::{self, Store, Tx};

pub const PREFIX: &str = "tgt_";
const USUAL_LIFE: Duration = Duration::from_secs(30 * 24 * 3600);
/// How long one that has ended is still listed.
const KEEP_ENDED: Duration = Duration::from_secs(30 * 24 * 3600);
const MAX_ACTIVE_PER_NAME: usize = 100;

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NewToken {
    pub name: Name,
    pub role: Role,
    /// A launcher needs at least one.
    #[serde(default)]
    pub profiles: Vec<String>,
    /// Only for a launcher.
    pub max_budget_usd: Option<Money>,
    /// 30d if left out.
    pub ttl: Option<Span>,
    pub by: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(rename = "TokenState")]
pub enum State {
    Active,
    Expired,
    Revoked,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Token")]
pub struct TokenStatus {
    pub id: String,
    pub name: Name,
    pub role: Role,
    pub profiles: Vec<String>,
    pub max_budget_usd: Option<Money>,
    pub created_by: String,
    pub created_at: Timestamp,
    /// When it expires, or when it was revoked.
    pub expires_at: Timestamp,
    pub state: State,
    /// The secret, only when it has just been made.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub token: Option<String>,
}

fn from_row(row: TokenRow) -> store::Result<TokenStatus> {
    let mut token = TokenStatus {
        id: row.id,
        name: serde_json::from_value(row.name.into())?,
        role: serde_json::from_value(row.role.into())?,
        profiles: serde_json::from_str(&row.profiles)?,
        max_budget_usd: row.max_budget,
        created_by: row.created_by,
        created_at: row.created_at,
        expires_at: row.expires_at,
        state: if row.is_revoked { State::Revoked } else { State::Active },
        token: None,
    };
    if token.state == State::Active && token.expires_at.has_passed() {
        token.state = State::Expired;
    }
    Ok(token)
}

/// The secret has 200 random bits, so a fast hash is enough.
fn hash_of(secret: &str) -> Hash {
    hash([b"tollgate access token", secret.as_bytes()])
}

fn check(new: &NewToken, config: &Config) -> Result<(), Refusal> {
    let problem = match (new.role, new.profiles.is_empty()) {
        (Role::Launcher, true) => Some("a launcher needs at least one profile, such as \"default\"".into()),
        (Role::Launcher, false) => {
            new.profiles.iter().find_map(|name| Some(config.profile(name).err()?.to_string()))
        }
        (_, true) if new.max_budget_usd.is_none() => None,
        _ => Some("only a launcher is limited to profiles and a largest budget".into()),
    };
    problem.map_or(Ok(()), |problem| Err(Reason::BadRequest.because(problem)))
}

pub async fn create(store: &Store, config: &Config, new: NewToken) -> Result<TokenStatus> {
    check(&new, config)?;
    let NewToken { name, role, profiles, max_budget_usd, ttl, by } = new;
    let (secret, now) = (format!("{PREFIX}{}", random_text(40)), Timestamp::now());
    let hash = hash_of(&secret);
    let token = TokenStatus {
        id: new_id("tok"),
        name,
        role,
        profiles,
        max_budget_usd,
        created_by: by.unwrap_or_default(),
        created_at: now,
        expires_at: now.after(ttl.map_or(USUAL_LIFE, |ttl| ttl.0)),
        state: State::Active,
        token: Some(secret),
    };
    Ok(store.write(tokens::lock(), move |tx| Ok(insert(tx, &token, hash)?.map(|()| token))).await??)
}

fn insert(tx: &mut Tx<'_>, token: &TokenStatus, hash: Hash) -> store::Result<Result<(), Refusal>> {
    let (name, now) = (token.name.as_str(), token.created_at);
    tx.forget_tokens(now.before(KEEP_ENDED))?;
    if tx.active_tokens(name)?.len() >= MAX_ACTIVE_PER_NAME {
        let message = format!("{name} already has {MAX_ACTIVE_PER_NAME} tokens; revoke some");
        return Ok(Err(Reason::LimitReached.because(message)));
    }
    tx.add_token(&TokenRow {
        id: token.id.clone(),
        hash: hash.to_vec(),
        name: name.to_owned(),
        role: name_of(&token.role),
        profiles: serde_json::to_string(&token.profiles)?,
        max_budget: token.max_budget_usd,
        created_by: token.created_by.clone(),
        created_at: now,
        expires_at: token.expires_at,
        is_revoked: false,
    })?;
    record(tx, Kind::TokenCreated, token, &token.created_by);
    Ok(Ok(()))
}

/// Revoking one that has ended changes nothing.
pub fn revoke(tx: &mut Tx<'_>, id: &str, by: &str) -> store::Result<Option<TokenStatus>> {
    let was_active = tx.revoke_token(id)?;
    let token = show(tx, id)?;
    if let Some(token) = token.as_ref().filter(|_| was_active) {
        record(tx, Kind::TokenRevoked, token, by);
    }
    Ok(token)
}

fn record(tx: &mut Tx<'_>, kind: Kind, token: &TokenStatus, by: &str) {
    let message =
        format!("{} for {}: {}, until {}", token.id, token.name.as_str(), token.rights(), token.expires_at);
    let record = Record { message: Some(message), approver: Some(by.to_owned()), ..Record::new(kind) };
    tx.log(record.entry([].into()));
}

impl TokenStatus {
    /// A short description of its rights.
    pub fn rights(&self) -> String {
        let of = if self.profiles.is_empty() { "" } else { " of " };
        let up_to = self.max_budget_usd.map(|most| format!(" up to {most}")).unwrap_or_default();
        format!("{}{of}{}{up_to}", name_of(&self.role), self.profiles.join(", "))
    }
}

/// The newest first.
pub fn list(tx: &mut Tx<'_>) -> store::Result<Vec<TokenStatus>> {
    tx.tokens()?.into_iter().map(from_row).collect()
}

pub fn show(tx: &mut Tx<'_>, id: &str) -> store::Result<Option<TokenStatus>> {
    tx.token(id)?.map(from_row).transpose()
}

pub async fn identify(store: &Store, secret: &str) -> store::Result<Option<TokenStatus>> {
    let hash = hash_of(secret);
    store.read(move |tx| tx.token_with_hash(hash)).await?.map(from_row).transpose()
}
