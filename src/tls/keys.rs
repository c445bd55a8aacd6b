//! The CAs in the store: the one that signs and, during a rotation, its successor, which is already trusted.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::generate;
use crate::audit::{Kind, Record};
use crate::base::clock::Timestamp;
use crate::store::{Lock, Result, StoreError, Tx};

const SECRET: &str = "the CA key";
pub const CA_CHANGED: &str = "ca";

#[derive(Serialize, Deserialize)]
pub struct Stored {
    pub name: String,
    pub certificate: String,
    pub key: String,
    pub signs_from: Timestamp,
}

#[derive(Serialize)]
pub struct Rotation {
    pub signs_from: Timestamp,
    /// Runs that will still be active then, and were given only the old certificate.
    pub runs_affected: Vec<String>,
}

pub fn lock() -> Lock {
    Lock::named(SECRET)
}

/// The oldest first. Makes one on first use.
pub fn load(tx: &mut Tx<'_>) -> Result<Vec<Stored>> {
    let stored = tx.secret(SECRET, || Ok(serde_json::to_vec(&[make(Timestamp::default())?])?))?;
    Ok(serde_json::from_slice(&stored)?)
}

/// The index of the CA that signs now. Those before it are retired.
pub fn signing(times: impl Iterator<Item = Timestamp>) -> usize {
    times.take_while(|signs_from| signs_from.has_passed()).count().saturating_sub(1)
}

/// Adds a CA that takes over after `overlap`, in place of any other that was still waiting to.
pub fn rotate(tx: &mut Tx<'_>, overlap: Duration, by: &str) -> Result<Rotation> {
    let (signs_from, all) = (Timestamp::now().after(overlap), load(tx)?);
    let new = make(signs_from)?;
    let (message, approver) = (Some(format!("{} signs from {signs_from}", new.name)), Some(by.to_owned()));
    let kept: Vec<_> =
        all.get(signing(all.iter().map(|one| one.signs_from))).into_iter().chain([&new]).collect();
    tx.replace_secret(SECRET, &serde_json::to_vec(&kept)?)?;
    tx.log(Record { message, approver, ..Record::new(Kind::CaRotated) }.entry(Default::default()));
    tx.signal(CA_CHANGED)?;
    Ok(Rotation { signs_from, runs_affected: tx.runs_active_at(signs_from)? })
}

fn make(signs_from: Timestamp) -> Result<Stored> {
    generate(signs_from).map_err(|error| StoreError::new(format!("cannot make a CA: {error}")))
}
