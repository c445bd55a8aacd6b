//! Checking that the audit log is what Tollgate wrote.

use std::ops::ControlFlow;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::query::{Filter, Stored, page};
use super::{Kind, Record};
use crate::base::crypto::Hash;
use crate::store::chain::{self, CHECKPOINT_EVERY, Seal, Signed, Signer, link};
use crate::store::{Result, Store, Tx};

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Verification {
    pub ok: bool,
    /// How many records were found sound.
    pub records: i64,
    /// How many before them `audit.retention` has removed.
    pub removed: i64,
    /// The hash of the last of them. A copy kept elsewhere shows if the whole store is ever rolled back.
    pub head: String,
    pub problem: Option<String>,
    /// The number of the record at which verifying stopped. It may be one that is missing.
    #[serde(default)]
    pub broken_at: Option<i64>,
}

pub async fn verify(store: &Store) -> Result<Verification> {
    let check = || {
        store.browse(|tx| {
            let checked = walk(tx, |_, _| ControlFlow::Continue(()))?;
            let of_arguments = if checked.ok { super::arguments::first_problem(tx)? } else { None };
            Ok((checked, of_arguments))
        })
    };
    let mut found = check().await?;
    // With PostgreSQL the record of an erasure is chained a moment after it.
    if found.1.is_some() {
        found = check().await?;
    }
    Ok(match found {
        (checked, None) => checked,
        (checked, Some((seq, problem))) => {
            Verification { ok: false, problem: Some(problem), broken_at: Some(seq), ..checked }
        }
    })
}

pub async fn rotate_key(store: &Store, by: String) -> Result<()> {
    let rotating = store.write(chain::lock(), |tx| {
        tx.log(Record { approver: Some(by), ..Record::new(Kind::AuditKeyRotated) }.entry([].into()));
        chain::rotate_key(tx)
    });
    rotating.await
}

/// Passes each record and its hash to `visit`. Records are proved only by a later signature, so when `visit` asks to
/// stop, verification still continues to the next signature.
pub(super) fn walk(
    tx: &mut Tx<'_>,
    visit: impl FnMut(&Stored, Hash) -> ControlFlow<()>,
) -> Result<Verification> {
    let signer = &Signer::load(tx)?;
    let start = match Signed::read_all(tx, Seal::Start)?.as_slice() {
        [] => Some((0, Hash::default())),
        [start] if signer.is_genuine(Seal::Start, start) => {
            start.hash.as_slice().try_into().ok().map(|hash| (start.seq, hash))
        }
        _ => None,
    };
    let (removed, hash) = start.unwrap_or_default();
    let mut end = (removed, hash);
    let problem = match start {
        Some(_) => first_problem(tx, signer, &mut end, visit)?,
        None => Some("the signature on the start of the log is not genuine".into()),
    };
    Ok(Verification {
        ok: problem.is_none(),
        records: end.0 - removed,
        removed,
        head: hex::encode(end.1),
        broken_at: problem.as_ref().map(|_| end.0 + 1),
        problem,
    })
}

/// Verifies from `end` on, and updates it to the number and hash of the last valid record.
fn first_problem(
    tx: &mut Tx<'_>,
    signer: &Signer,
    end: &mut (i64, Hash),
    mut visit: impl FnMut(&Stored, Hash) -> ControlFlow<()>,
) -> Result<Option<String>> {
    let (mut filter, mut is_stopping) = (Filter::default(), false);
    loop {
        let records = page(tx, &filter)?;
        let Some(last) = records.last() else { break };
        filter.after = Some(last.seq);
        for stored in records {
            let seq = end.0 + 1;
            if stored.seq != seq {
                return Ok(Some(format!("record {seq} is missing: the next one is {}", stored.seq)));
            }
            let hash = link(&end.1, seq, stored.run.as_deref(), &stored.record);
            if hex::encode(hash) != stored.hash {
                return Ok(Some(format!("record {seq} was changed")));
            }
            let vouches = |signed: Signed| {
                signed.seq == seq && signed.hash == hash && signer.is_genuine(Seal::Checkpoint, &signed)
            };
            let is_checkpoint = seq % CHECKPOINT_EVERY == 0;
            let first = seq - CHECKPOINT_EVERY + 1;
            if is_checkpoint && !Signed::checkpoint_from(tx, first)?.is_some_and(vouches) {
                return Ok(Some(format!("records {first} to {seq} do not match their signed checkpoint")));
            }
            *end = (seq, hash);
            is_stopping = is_stopping || visit(&stored, hash).is_break();
            if is_stopping && is_checkpoint {
                return Ok(None);
            }
        }
    }
    let (last, hash) = *end;
    Ok(match Signed::read_all(tx, Seal::Head)?.as_slice() {
        [head] if !signer.is_genuine(Seal::Head, head) => {
            Some("the signature on the end of the log is not genuine".into())
        }
        [head] if head.seq > last => {
            Some(format!("the log was cut: it ends at record {last} and should reach {}", head.seq))
        }
        [head] if head.seq < last => {
            Some(format!("the records after {} were not written by Tollgate", head.seq))
        }
        [head] if head.hash != hash => Some("the records since the last checkpoint were rewritten".into()),
        [_] => Signed::checkpoint_from(tx, last + 1)?
            .map(|signed| format!("the log was cut: a checkpoint shows that it reached {}", signed.seq)),
        _ => Some("the signed end of the log is missing, so its tail may have been cut".into()),
    })
}
