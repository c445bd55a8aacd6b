//! Ending an agent that will not take the budget's no for an answer. Some frameworks retry a 402 for hours.

use std::time::Duration;

use crate::base::money::Money;
use crate::base::refusal::Reason;
use crate::control::Control;

const LOOK_EVERY: Duration = Duration::from_secs(5);
/// Looks that found new refusals, with nothing spent in between. A burst of parallel calls is one or two.
const PATIENCE: u32 = 4;

/// Stops the run when that happens, and never returns.
pub async fn watch(control: &Control, run: &str) {
    let (mut last, mut strikes) = ((Money::ZERO, None), 0);
    while strikes < PATIENCE {
        tokio::time::sleep(LOOK_EVERY).await;
        let Ok(status) = control.run(run).await else { continue };
        let now = (status.spent_usd, status.refusals.get(Reason::BudgetExhausted.code()).copied());
        let (spent, refused) = std::mem::replace(&mut last, now);
        strikes = if now.0 == spent { strikes + u32::from(now.1 > refused) } else { 0 };
    }
    tracing::warn!("the budget is used up and the agent keeps trying, so the run is stopped");
    if let Err(error) = control.stop(run, "tollgate").await {
        tracing::warn!("cannot stop the run: {error:#}");
    }
    std::future::pending().await
}
