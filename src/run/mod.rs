//! Runs: who an agent is, for how long, and with what keys.

pub mod create;
pub mod description;
pub mod git;
pub mod limits;
pub mod marks;
pub mod retention;
pub mod status;
pub mod variables;
mod written;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use crate::base::clock::Timestamp;
use crate::base::crypto::{Hash, hash};
use crate::base::refusal::{Reason, Refusal};
use crate::provider::History;
use crate::store::{Lock, Result, Tx};

/// The parts of a run that never change, and its deadline. Its money and marks are always read from the store.
pub struct Run {
    pub id: String,
    /// This run, then its ancestors up to the root.
    pub lineage: Arc<[String]>,
    /// The profile name of each run in `lineage`.
    pub profiles: Vec<String>,
    pub owner: String,
    /// The directory that its agent works in, if it has one.
    pub project: Option<String>,
    /// In milliseconds. The registry follows an extension.
    deadline: AtomicI64,
    pub keys: RunKeys,
    /// Whether its budget or an ancestor's was set explicitly, rather than by default.
    pub budget_is_set: bool,
    /// Whether the policy's verdicts are only recorded. Every other check is enforced.
    pub is_observed: bool,
    /// Whether the agent is isolated and its project has a checkpoint.
    pub is_contained: bool,
    /// The `tollgate run` process that it belongs to.
    pub process: Option<String>,
    /// Whether it or an ancestor limits the number or rate of requests.
    is_counted: bool,
    /// Marks that are known to be stored, and need not be written again.
    known_marks: parking_lot::Mutex<Vec<String>>,
    /// The model calls that this process has seen it make.
    pub history: History,
    /// Those that this process has seen it send.
    pub written: written::Written,
    pub(crate) ended: CancellationToken,
}

/// The secrets that the agent holds. They work only for this run.
#[derive(Clone, Serialize, Deserialize)]
pub struct RunKeys {
    pub token: String,
    /// By the name of the credential.
    pub stand_ins: BTreeMap<String, String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum EndReason {
    Exited,
    Deadline,
    Stopped,
}

impl Run {
    pub fn root(&self) -> &str {
        self.lineage.last().unwrap_or(&self.id)
    }

    /// For a write that changes anything of its family.
    pub fn lock(&self) -> Lock {
        Lock::run(self.root())
    }

    pub fn profile(&self) -> &str {
        self.profiles.first().map_or("", String::as_str)
    }

    pub fn deadline(&self) -> Timestamp {
        Timestamp::from_millis(self.deadline.load(Relaxed))
    }

    pub(crate) fn set_deadline(&self, deadline: Timestamp) {
        self.deadline.store(deadline.millis(), Relaxed);
    }

    pub fn has_ended(&self) -> bool {
        self.ended.is_cancelled() || self.deadline().has_passed()
    }

    /// Whether the run has been marked as ended. Unlike [`Self::has_ended`], a passed deadline is not enough.
    pub fn is_closed(&self) -> bool {
        self.ended.is_cancelled()
    }

    pub async fn ended(&self) {
        self.ended.cancelled().await;
    }

    /// A token that is cancelled when the run ends, for modules that do not depend on `Run`.
    pub fn ending(&self) -> CancellationToken {
        self.ended.clone()
    }

    pub fn check_active(&self) -> std::result::Result<(), Refusal> {
        if self.has_ended() { Err(self.ended_refusal()) } else { Ok(()) }
    }

    pub fn ended_refusal(&self) -> Refusal {
        let why = if self.deadline().has_passed() {
            "its deadline has passed"
        } else {
            "it was stopped or has exited"
        };
        Reason::RunEnded.because(format!(
            "The run {} has ended: {why}. Its keys no longer work; start a new run.",
            self.id
        ))
    }

    pub fn load(tx: &mut Tx<'_>, id: &str) -> Result<Option<Self>> {
        let line = tx.run_and_ancestors(id)?;
        let lineage = line.iter().map(|member| member.id.clone()).collect();
        let profiles = line.iter().map(|member| member.profile.clone()).collect();
        let is_counted =
            line.iter().any(|member| member.max_requests.or(member.requests_per_minute).is_some());
        let Some(row) = line.into_iter().next() else { return Ok(None) };
        let ended = CancellationToken::new();
        if row.ended_at.is_some() {
            ended.cancel();
        }
        Ok(Some(Self {
            keys: serde_json::from_slice(&tx.key.open(id, row.sealed_keys)?)?,
            id: row.id,
            lineage,
            profiles,
            owner: row.owner,
            project: row.project,
            deadline: AtomicI64::new(row.deadline.millis()),
            budget_is_set: row.budget_is_set,
            is_observed: row.observed,
            is_contained: row.contained,
            process: row.process,
            is_counted,
            known_marks: Vec::new().into(),
            history: History::default(),
            written: Default::default(),
            ended,
        }))
    }
}

pub fn token_hash(token: &str) -> Hash {
    hash([b"tollgate run token", token.as_bytes()])
}

/// The run, then its ancestors.
pub fn lineage(tx: &mut Tx<'_>, id: &str) -> Result<Arc<[String]>> {
    let ids = tx.lineage(id)?;
    Ok(if ids.is_empty() { [id.to_owned()].into() } else { ids.into() })
}

pub fn is_active(tx: &mut Tx<'_>, id: &str) -> Result<bool> {
    Ok(tx.deadline_if_active(id)?.is_some())
}

/// Whether the run belongs to a `tollgate run` process with its own proxy.
pub fn is_attached(tx: &mut Tx<'_>, id: &str) -> Result<bool> {
    Ok(tx.run(id)?.is_some_and(|run| run.process.is_some()))
}

/// The config file that `tollgate run` was given.
pub fn config_of(tx: &mut Tx<'_>, id: &str) -> Result<Option<String>> {
    Ok(tx.run(id)?.and_then(|run| run.config))
}

/// The signal that a run has started or ended.
pub const RUNS_CHANGED: &str = "runs";
