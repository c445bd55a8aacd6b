//! Starting a run.

use std::collections::BTreeMap;
use std::time::Duration;

use super::description::Description;
use super::{RUNS_CHANGED, Run, RunKeys, is_active, token_hash};
use crate::audit::{Kind, Record};
use crate::base::clock::Timestamp;
use crate::base::crypto::{new_id, random_text};
use crate::base::money::Money;
use crate::base::refusal::{Reason, Refusal};
use crate::config::profile::Profile;
use crate::store::tables::runs::RunRow;
use crate::store::{Lock, Result, StoreError, Tx};

pub const USUAL_BUDGET: Money = Money::from_nanos(5_000_000_000);
/// Characters of a program's name that are kept.
pub const MAX_COMMAND: usize = 200;
/// The maximum nesting depth of child runs.
pub const MAX_DEPTH: usize = 8;
/// Descendants of one root, ended ones included.
const MAX_DESCENDANTS: i64 = 1000;

pub struct NewRun {
    pub profile: String,
    pub owner: String,
    pub command: Option<String>,
    pub parent: Option<String>,
    /// None for the default budget, or for a child that shares its parent's.
    pub budget: Option<Money>,
    pub ttl: Option<Duration>,
    pub max_requests: Option<u32>,
    pub requests_per_minute: Option<u32>,
    pub stand_ins: BTreeMap<String, String>,
    pub marks: Vec<String>,
    /// Only an operator sets this. A child does not inherit it.
    pub observe: bool,
    /// Whether the run ends with this process, and is served only by this process's listener.
    pub attached: bool,
    /// Under `tollgate run`: whether the agent is isolated, and if not, why.
    pub isolation: Option<std::result::Result<(), String>>,
    /// Whether it is isolated and its project has a checkpoint.
    pub contained: bool,
    /// The config file of `tollgate run`.
    pub config: Option<String>,
    /// Grants for always belong to this and the owner. A child has its parent's.
    pub project: Option<String>,
    pub description: Description,
}

impl NewRun {
    /// A run with the profile's limits. A child has its parent's budget and deadline, unless it asks for less.
    pub fn under(profile: &Profile, owner: String, parent: Option<String>) -> Self {
        let limits = &profile.limits;
        Self {
            profile: profile.name.clone(),
            owner,
            command: None,
            budget: limits.budget_usd.filter(|_| parent.is_none()),
            ttl: parent.is_none().then_some(limits.ttl.0),
            parent,
            max_requests: limits.max_requests,
            requests_per_minute: limits.requests_per_minute.map(u32::from),
            stand_ins: BTreeMap::new(),
            marks: profile.marks.clone(),
            observe: false,
            attached: false,
            isolation: None,
            contained: false,
            config: None,
            project: None,
            description: Description::default(),
        }
    }

    /// For the write that starts it.
    pub fn lock(&self) -> Lock {
        self.parent.as_deref().map_or(Lock::Nothing, Lock::run)
    }
}

pub fn create(tx: &mut Tx<'_>, mut new: NewRun) -> Result<std::result::Result<Run, Refusal>> {
    let (id, now) = (new_id("run"), Timestamp::now());
    let mut deadline = now.after(new.ttl.unwrap_or(Duration::MAX));
    let mut budget = new.budget.unwrap_or(if new.parent.is_some() { Money::MAX } else { USUAL_BUDGET });
    let mut budget_is_set = new.budget.is_some();
    let mut process = new.attached.then(|| tx.process.to_owned());
    let mut root = id.clone();
    if let Some(parent) = &new.parent {
        let parent = match eligible_parent(tx, parent)? {
            Ok(parent) => parent,
            Err(refusal) => return Ok(Err(refusal)),
        };
        if new.observe && !parent.is_observed {
            let why = format!("The run {} is not observed, so a child of it cannot be.", parent.id);
            return Ok(Err(Reason::BadRequest.because(why)));
        }
        deadline = deadline.min(parent.deadline());
        budget = budget.min(tx.run(&parent.id)?.map(|parent| parent.budget).unwrap_or_default());
        new.stand_ins.retain(|name, _| parent.keys.stand_ins.contains_key(name));
        budget_is_set |= parent.budget_is_set;
        root = parent.root().to_owned();
        (process, new.owner, new.project) = (parent.process, parent.owner, parent.project);
    }
    let first_budget = (new.budget.is_some() || new.parent.is_none()).then_some(budget);
    let keys = RunKeys { token: random_text(40), stand_ins: new.stand_ins };
    let row = RunRow {
        id: id.clone(),
        parent: new.parent.clone(),
        root,
        profile: new.profile.clone(),
        owner: new.owner.clone(),
        command: new.command,
        token_hash: token_hash(&keys.token).to_vec(),
        sealed_keys: tx.key.seal(&id, &serde_json::to_vec(&keys)?)?,
        process,
        created_at: now,
        deadline,
        ended_at: None,
        end_reason: None,
        first_budget,
        budget,
        max_requests: new.max_requests,
        requests_per_minute: new.requests_per_minute,
        budget_is_set,
        observed: new.observe,
        contained: new.contained,
        config: new.config,
        project: new.project,
    };
    tx.add_run(&row)?;
    let run = Run::load(tx, &id)?.ok_or_else(|| StoreError::new("a new run was not stored"))?;
    new.description.store(tx, &id, new.parent.as_deref())?;
    let of_parent = new.parent.map(|parent| format!(", child of {parent}")).unwrap_or_default();
    let isolated = new.isolation.as_ref().map(std::result::Result::is_ok);
    let open = new.isolation.and_then(std::result::Result::err).map(|why| format!("; not isolated: {why}"));
    let message =
        format!("profile {}, owner {}{of_parent}{}", new.profile, new.owner, open.unwrap_or_default());
    let record = Record {
        isolated,
        contained: isolated.map(|_| new.contained),
        observed: new.observe.then_some(true),
        message: Some(message),
        budget_usd: Some(budget),
        ..Record::new(Kind::RunStarted)
    };
    tx.log(record.entry(run.lineage.clone()));
    super::marks::insert(tx, &run.lineage, &new.marks, &format!("the profile {}", new.profile))?;
    tx.signal(RUNS_CHANGED)?;
    Ok(Ok(run))
}

fn eligible_parent(tx: &mut Tx<'_>, id: &str) -> Result<std::result::Result<Run, Refusal>> {
    let Some(parent) = Run::load(tx, id)? else {
        return Ok(Err(Reason::BadRequest.because(format!("There is no run {id:?}."))));
    };
    let family = tx.family_size(parent.root())?;
    Ok(if !is_active(tx, id)? {
        Err(parent.ended_refusal())
    } else if parent.lineage.len() > MAX_DEPTH {
        Err(Reason::LimitReached.because(format!("Child runs nest at most {MAX_DEPTH} deep.")))
    } else if family > MAX_DESCENDANTS {
        Err(Reason::LimitReached.because(format!("A run can have at most {MAX_DESCENDANTS} descendants.")))
    } else {
        Ok(parent)
    })
}
