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

use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use crate::base::clock::Timestamp;
use crate::base::crypto::{Hash, hash};
use crate::base::refusal::{Reason, Refusal};
use crate::provider::History;
use crate::store::sql::params;
use crate::store::{Result, Tx};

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

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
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
        let sql = "SELECT owner, deadline, sealed_keys, process, ended_at, budget_is_set, observed, contained, project
                   FROM runs WHERE id = ?1";
        let row = tx.first(sql, params![id], |row| {
            let facts = (row.take()?, row.take()?, row.take()?, row.take()?, row.take()?);
            Ok((facts, [row.take()?, row.take()?, row.take()?], row.take()?))
        })?;
        let Some((
            (owner, deadline, sealed, process, ended_at),
            [budget_is_set, is_observed, is_contained],
            project,
        )) = row
        else {
            return Ok(None);
        };
        let (lineage, mut profiles, mut is_counted) = (lineage(tx, id)?, Vec::new(), false);
        for member in lineage.iter() {
            let sql = "SELECT profile, COALESCE(max_requests, requests_per_minute) FROM runs WHERE id = ?1";
            if let Some((profile, limit)) =
                tx.first(sql, params![member], |row| Ok((row.take()?, row.take::<Option<i64>>()?)))?
            {
                profiles.push(profile);
                is_counted |= limit.is_some();
            }
        }
        let ended = CancellationToken::new();
        if Option::<Timestamp>::is_some(&ended_at) {
            ended.cancel();
        }
        let keys = serde_json::from_slice(&tx.key.open(id, sealed)?)?;
        Ok(Some(Self {
            id: id.to_owned(),
            lineage,
            profiles,
            owner,
            project,
            deadline: AtomicI64::new(deadline),
            keys,
            budget_is_set,
            is_observed,
            is_contained,
            process,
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
    let mut ids = Vec::new();
    let mut next = Some(id.to_owned());
    while let Some(id) = next.filter(|_| ids.len() <= create::MAX_DEPTH) {
        next = tx.value("SELECT parent FROM runs WHERE id = ?1", params![id])?.flatten();
        ids.push(id);
    }
    Ok(ids.into())
}

pub fn is_active(tx: &mut Tx<'_>, id: &str) -> Result<bool> {
    Ok(deadline_if_active(tx, id)?.is_some())
}

pub fn deadline_if_active(tx: &mut Tx<'_>, id: &str) -> Result<Option<Timestamp>> {
    let sql = "SELECT deadline FROM runs WHERE id = ?1 AND ended_at IS NULL AND deadline > ?2";
    tx.value(sql, params![id, Timestamp::now()])
}

/// Whether the run belongs to a `tollgate run` process with its own proxy.
pub fn is_attached(tx: &mut Tx<'_>, id: &str) -> Result<bool> {
    Ok(tx.value::<i64>("SELECT 1 FROM runs WHERE id = ?1 AND process IS NOT NULL", params![id])?.is_some())
}

/// The config file that `tollgate run` was given.
pub fn config_of(tx: &mut Tx<'_>, id: &str) -> Result<Option<String>> {
    Ok(tx.value::<Option<String>>("SELECT config FROM runs WHERE id = ?1", params![id])?.flatten())
}

/// The signal that a run has started or ended.
pub const RUNS_CHANGED: &str = "runs";
