//! `audit.retention`: forgetting old records, and the runs that ended as long ago.

use std::time::{Duration, Instant};

use crate::audit;
use crate::base::clock::{Timestamp, roughly};
use crate::config::audit::Audit;
use crate::store::{Lock, Result, Store};

const POLL_INTERVAL: Duration = Duration::from_secs(60);
const FAMILIES_AT_A_TIME: u32 = 20;
/// Removal cannot be undone, so after a forward clock jump of this size, retention pauses for a day.
const JUMP: Duration = Duration::from_secs(3600);
const PAUSE_AFTER_JUMP: Duration = Duration::from_secs(24 * 3600);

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
    let periods = [config.retention, config.argument_retention].map(|span| span.map(|span| span.0));
    let Some(period) = periods.into_iter().flatten().min() else { return POLL_INTERVAL };
    let Some(now) = clock.now() else { return POLL_INTERVAL };
    let [before, arguments_before] = periods.map(|period| Some(now.before(period?)));
    let removing = async {
        if !store.has_duty("retention").await? {
            return Ok(());
        }
        if let Some(before) = arguments_before {
            audit::arguments::erase(store, None, before, None).await?;
        }
        let Some(before) = before else { return Ok(()) };
        while audit::retention::remove_some(store, before, config.destination()).await? {}
        while remove_some_runs(store, before).await? {}
        Result::Ok(())
    };
    if let Err(error) = removing.await {
        tracing::error!("old records are kept, because {error}");
    }
    period.clamp(Duration::from_secs(1), POLL_INTERVAL)
}

/// Returns whether there may be more.
async fn remove_some_runs(store: &Store, before: Timestamp) -> Result<bool> {
    let roots = store.browse(move |tx| tx.forgettable_roots(before, FAMILIES_AT_A_TIME)).await?;
    let is_full = roots.len() == FAMILIES_AT_A_TIME as usize;
    let removals =
        roots.into_iter().map(|root| store.write(Lock::run(&root), move |tx| tx.forget_family(&root)));
    futures_util::future::try_join_all(removals).await.map(|_| is_full)
}
