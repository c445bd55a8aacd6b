//! Whether Tollgate ended the work before it was done.

use std::time::Duration;

use anyhow::Result;

use crate::audit::query::{Filter, Numbered};
use crate::base::refusal::Reason;
use crate::control::Control;
use crate::run::EndReason;
use crate::run::status::RunStatus;

/// Some frameworks swallow a 402 and exit 0, so the command's `exit_code` alone does not tell.
pub async fn was_cut_short(control: &Control, status: &RunStatus, exit_code: u8) -> Result<bool> {
    let code = Reason::BudgetExhausted.code();
    if status.end_reason != Some(EndReason::Exited) {
        return Ok(true);
    }
    let Some(&total) = status.refusals.get(code) else { return Ok(false) };
    let find = async |text: String, after: Option<i64>| -> Result<Vec<Numbered>> {
        let (run, search) = (Some(status.id.clone()), Some(text));
        let found = control.audit(Filter { run, search, after, newest_first: true, ..Filter::default() });
        Ok(found.await?.iter().map(|stored| stored.parsed()).collect())
    };
    let refusals = find(format!(r#""reason":"{code}""#), None).await?;
    // The rest were refused to child runs, or are too many to have been retries.
    let Some(Numbered { seq, record: refused }) = refusals.first().filter(|_| refusals.len() as u64 >= total)
    else {
        return Ok(true);
    };
    let took = Duration::from_millis(refused.duration_ms.unwrap_or(0));
    let is_successful_retry = |Numbered { record, .. }: &Numbered| {
        let began_later = record.at >= refused.at && record.at.since(refused.at) >= took;
        // An agent that gives up may still make a small call to another model, for a title or a summary.
        let carried_on = record.model == refused.model || exit_code == 0;
        began_later && carried_on && record.reason.is_none() && matches!(record.status, Some(200..300))
    };
    Ok(!find(r#""cost_usd":"#.into(), Some(*seq)).await?.iter().any(is_successful_retry))
}
