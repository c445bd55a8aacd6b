//! Counting a request against the limits of a run and its ancestors.

use std::sync::Arc;

use serde::Deserialize;
use serde_json::Value;

use crate::base::clock::Timestamp;
use crate::store::job::Operation;
use crate::store::key::StoreKey;
use crate::store::postgres::Call;
use crate::store::sql::params;
use crate::store::{Lock, Result, Store, Tx};

const MINUTE_MICROS: i64 = 60_000_000;

#[derive(Debug, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum OverLimit {
    Requests { run: String, most: i64 },
    Rate { run: String, per_minute: i64, wait_micros: u64 },
}

impl Store {
    /// Counts one request against all of these runs, or against none of them.
    pub async fn count_request(&self, lineage: Arc<[String]>) -> Result<Option<OverLimit>> {
        self.commit(Lock::root_of(&lineage), Some(Count(lineage)), None).await
    }
}

struct Count(Arc<[String]>);

fn now_micros() -> i64 {
    Timestamp::now().millis() * 1000
}

impl Operation for Count {
    type Output = Option<OverLimit>;

    fn run(&mut self, tx: &mut Tx<'_>) -> Result<Self::Output> {
        let (now, mut clocks) = (now_micros(), Vec::new());
        for id in self.0.iter() {
            let sql =
                "SELECT requests, max_requests, requests_per_minute, rate_clock FROM runs WHERE id = ?1";
            let row =
                tx.first(sql, params![id], |row| Ok((row.take()?, row.take()?, row.take()?, row.take()?)))?;
            let (requests, most, rate, clock): (i64, Option<i64>, Option<i64>, i64) = row.unwrap_or_default();
            if let Some(most) = most.filter(|&most| requests >= most) {
                return Ok(Some(OverLimit::Requests { run: id.clone(), most }));
            }
            // A token bucket kept as one number: the time at which it will be full again.
            let step = rate.map_or(0, |rate| MINUTE_MICROS / rate.max(1));
            if clock > now + MINUTE_MICROS {
                // The wall clock was set back. Refill the bucket from now, or requests would be refused until the
                // clock caught up.
                tx.defer(
                    "UPDATE runs SET rate_clock = ?2 WHERE id = ?1",
                    params![id, (now + MINUTE_MICROS)],
                )?;
            }
            let full_at = clock.clamp(now, now + MINUTE_MICROS) + step;
            let wait_micros = u64::try_from(full_at - now - MINUTE_MICROS).unwrap_or(0);
            if let Some(per_minute) = rate.filter(|_| wait_micros > 0) {
                return Ok(Some(OverLimit::Rate { run: id.clone(), per_minute, wait_micros }));
            }
            clocks.push((id, full_at));
        }
        for (id, full_at) in clocks {
            let sql = "UPDATE runs SET requests = requests + 1, rate_clock = ?2 WHERE id = ?1";
            tx.defer(sql, params![id, full_at])?;
        }
        Ok(None)
    }

    fn call(&self, _: &StoreKey, _: &str) -> Result<Option<Call>> {
        let sql = "tollgate_count_request(string_to_array(?1, ' '), ?2)";
        Ok(Some(Call::new(sql, params![self.0.join(" "), now_micros()])))
    }

    fn output(&mut self, answer: Value) -> Result<Option<Self::Output>> {
        Ok(Some(serde_json::from_value(answer)?))
    }
}
