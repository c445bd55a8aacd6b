//! Checking that the audit log is what Tollgate wrote.

use serde::{Deserialize, Serialize};

use super::query::{Filter, page};
use crate::base::crypto::Hash;
use crate::store::chain::{CHECKPOINT_EVERY, Seal, Signed, Signer, link};
use crate::store::{Result, Store, Tx};

#[derive(Debug, Serialize, Deserialize)]
pub struct Verification {
    pub ok: bool,
    /// How many records were found sound.
    pub records: i64,
    /// The hash of the last of them. A copy kept elsewhere shows if the whole store is ever rolled back.
    pub head: String,
    pub problem: Option<String>,
}

pub async fn verify(store: &Store) -> Result<Verification> {
    let signer = store.signer();
    store
        .read(move |tx| {
            let mut end = (0, Hash::default());
            let problem = first_problem(tx, &signer, &mut end)?;
            Ok(Verification { ok: problem.is_none(), records: end.0, head: hex::encode(end.1), problem })
        })
        .await
}

/// Walks the chain, leaving in `end` the number and hash of the last sound record.
fn first_problem(tx: &mut Tx<'_>, signer: &Signer, end: &mut (i64, Hash)) -> Result<Option<String>> {
    let mut checkpoints = Signed::read_all(tx.database, Seal::Checkpoint)?.into_iter();
    let mut filter = Filter::default();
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
            if seq % CHECKPOINT_EVERY == 0 && !checkpoints.next().is_some_and(vouches) {
                let first = seq - CHECKPOINT_EVERY + 1;
                return Ok(Some(format!("records {first} to {seq} do not match their signed checkpoint")));
            }
            *end = (seq, hash);
        }
    }
    let (last, hash) = *end;
    Ok(match Signed::read_all(tx.database, Seal::Head)?.as_slice() {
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
        [_] => checkpoints
            .next()
            .map(|signed| format!("the log was cut: a checkpoint shows that it reached {}", signed.seq)),
        _ => Some("the signed end of the log is missing, so its tail may have been cut".into()),
    })
}
