//! Version 0.1.0 recorded a call that passed under a grant just as the one that was approved. A record cannot be
//! migrated, so the two are told apart by the record of the decision.

use std::collections::HashMap;

use crate::audit::{Coverage, Kind, Record};
use crate::base::clock::Timestamp;
use crate::store::{Result, Store};

const MAX_DECISIONS: u32 = 10_000;

/// For each approval, the time after which a call that names it passed under a grant. It is read when first needed.
#[derive(Default)]
pub struct OldGrants(Option<HashMap<String, Timestamp>>);

impl OldGrants {
    /// Sets `covered_by` where 0.1.0 left it out. The records are those of `run` and its descendants.
    pub async fn mark(&mut self, store: &Store, run: &str, mut records: Vec<&mut Record>) -> Result<()> {
        records.retain(|record| is_in_doubt(record));
        if self.0.is_none() && !records.is_empty() {
            let run = run.to_owned();
            let decisions = store.browse(move |tx| tx.family_decisions(&run, MAX_DECISIONS)).await?;
            self.0 = Some(decisions.iter().filter_map(|text| granted_after(text)).collect());
        }
        for record in records {
            let after = self.0.as_ref().zip(record.approval.as_ref()).and_then(|(all, id)| all.get(id));
            record.covered_by = after.is_some_and(|after| record.at > *after).then_some(Coverage::Grant);
        }
        Ok(())
    }
}

/// Later versions write `held_until` with every approver of a call.
fn is_in_doubt(record: &Record) -> bool {
    matches!(record.kind, Kind::Request | Kind::Sent | Kind::ToolCall)
        && record.approver.is_some()
        && record.held_until.is_none()
        && record.covered_by.is_none()
}

fn granted_after(decision: &str) -> Option<(String, Timestamp)> {
    let Record { approval, message, at, verdict, .. } = serde_json::from_str(decision).ok()?;
    let after = match (verdict?.as_str(), message?.as_str()) {
        ("approved", "for the rest of the run") => at,
        // It was waiting when the grant was given for another call.
        ("approved", how) if how.starts_with("covered by apr_") => Timestamp::default(),
        _ => return None,
    };
    Some((approval?, after))
}
