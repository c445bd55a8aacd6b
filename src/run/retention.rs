//! `audit.retention`: forgetting old records, and the runs that ended as long ago.

use std::time::{Duration, Instant};

use crate::audit;
use crate::base::clock::{Timestamp, roughly};
use crate::config::audit::Audit;
use crate::store::sql::{Row, params};
use crate::store::{Result, Store, Tx};

const POLL_INTERVAL: Duration = Duration::from_secs(60);
const FAMILIES_AT_A_TIME: u32 = 20;
/// Removal cannot be undone, so after a forward clock jump of this size, retention pauses for a day.
const JUMP: Duration = Duration::from_secs(3600);
const PAUSE_AFTER_JUMP: Duration = Duration::from_secs(24 * 3600);

/// The statements that delete everything of the run tree whose root is `?1`.
const REMOVALS: [&str; 11] = [
    "DELETE FROM notices WHERE approval IN (SELECT id FROM approvals WHERE run IN (SELECT id FROM runs WHERE root = ?1))",
    "DELETE FROM deliveries WHERE approval IN (SELECT id FROM approvals WHERE run IN (SELECT id FROM runs WHERE root = ?1))",
    "DELETE FROM approvals WHERE run IN (SELECT id FROM runs WHERE root = ?1)",
    "DELETE FROM grants WHERE run IN (SELECT id FROM runs WHERE root = ?1)",
    "DELETE FROM follow_ups WHERE run IN (SELECT id FROM runs WHERE root = ?1)",
    "DELETE FROM tallies WHERE run IN (SELECT id FROM runs WHERE root = ?1)",
    "DELETE FROM run_labels WHERE run IN (SELECT id FROM runs WHERE root = ?1)",
    "DELETE FROM run_commands WHERE run IN (SELECT id FROM runs WHERE root = ?1)",
    "DELETE FROM marks WHERE root = ?1",
    "DELETE FROM mcp_streams WHERE root = ?1",
    "DELETE FROM runs WHERE root = ?1",
];

/// The wall clock, checked for jumps against the monotonic clock.
#[derive(Default)]
pub struct CheckedClock {
    last_look: Option<(Timestamp, Instant)>,
    last_jump: Option<Instant>,
}

impl CheckedClock {
    /// None while a recent jump makes the wall clock suspect.
    fn now(&mut self) -> Option<Timestamp> {
        let now = Timestamp::now();
        if let Some((wall, steady)) = self.last_look.replace((now, Instant::now()))
            && let gained = now.since(wall.after(steady.elapsed()))
            && gained > JUMP
        {
            tracing::warn!(
                "the clock has jumped {} ahead, so no record is removed for a day",
                roughly(gained)
            );
            self.last_jump = Some(Instant::now());
        }
        self.last_jump.is_none_or(|jump| jump.elapsed() > PAUSE_AFTER_JUMP).then_some(now)
    }
}

/// Returns how long to wait before the next time.
pub async fn apply(store: &Store, config: &Audit, clock: &mut CheckedClock) -> Duration {
    let Some(period) = config.retention.map(|span| span.0) else { return POLL_INTERVAL };
    let Some(now) = clock.now() else { return POLL_INTERVAL };
    let before = Timestamp::from_millis(now.millis() - period.as_millis() as i64);
    let removing = async {
        while audit::retention::remove_some(store, before, config.destination()).await? {}
        while store.write(move |tx| remove_some_runs(tx, before)).await? {}
        Result::Ok(())
    };
    if let Err(error) = removing.await {
        tracing::error!("old records are kept, because {error}");
    }
    period.clamp(Duration::from_secs(1), POLL_INTERVAL)
}

/// Returns whether there may be more.
fn remove_some_runs(tx: &mut Tx<'_>, before: Timestamp) -> Result<bool> {
    let sql = "SELECT id FROM runs WHERE created_at < ?1 AND ended_at < ?1 AND parent IS NULL
               AND id NOT IN (SELECT run FROM sidecars)
               AND id NOT IN (SELECT root FROM reservations JOIN runs AS owner ON owner.id = run) LIMIT ?2";
    let roots: Vec<String> = tx.all(sql, params![before, FAMILIES_AT_A_TIME], Row::take)?;
    for root in &roots {
        REMOVALS.iter().try_for_each(|sql| tx.database.defer(sql, params![root]))?;
    }
    Ok(roots.len() == FAMILIES_AT_A_TIME as usize)
}
