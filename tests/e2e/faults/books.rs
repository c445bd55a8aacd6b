//! The ledger and the audit log, checked against each other.

use std::collections::{HashMap, HashSet};

use serde_json::Value;

use crate::support::*;

pub struct Books {
    pub records: Vec<Value>,
    /// Calls that were charged their usage.
    pub exact: usize,
    /// Calls that were charged their whole reservation.
    pub estimated: usize,
}

impl Books {
    /// Waits until no money is set aside. Then the log must verify, and each run have spent what its records say.
    pub async fn balanced(tollgate: &Tollgate) -> Self {
        let runs = eventually("every reservation to be settled", async || {
            let runs: Vec<Value> =
                serde_json::from_value(tollgate.json(&["runs", "list", "--limit", "1000000"]).await).unwrap();
            runs.iter().all(|run| run["reserved_usd"].as_f64() == Some(0.0)).then_some(runs)
        })
        .await;
        tollgate.assert_audit_verifies().await;
        let records = tollgate.audit().await;

        let (mut spent, mut charged, mut estimated) = (HashMap::<&str, f64>::new(), HashSet::new(), 0);
        for record in &records {
            let Some(cost) = record["cost_usd"].as_f64().filter(|&cost| cost > 0.0) else { continue };
            assert!(charged.insert(record["request"].to_string()), "charged twice: {record}");
            *spent.entry(record["run"].as_str().unwrap()).or_default() += cost;
            if record["flags"].as_array().is_some_and(|flags| flags.contains(&"estimated".into())) {
                assert!(cost >= CALL_USD && record["cost_usd"] == record["reserved_usd"], "{record}");
                estimated += 1;
            } else {
                assert_usd(&record["cost_usd"], CALL_USD);
            }
        }
        for run in &runs {
            assert_usd(&run["spent_usd"], spent.remove(run["id"].as_str().unwrap()).unwrap_or_default());
            assert_usd(&run["overrun_usd"], 0.0);
        }
        assert!(spent.is_empty(), "charged to no run: {spent:?}");
        Self { exact: charged.len() - estimated, estimated, records }
    }
}
