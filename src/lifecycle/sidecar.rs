//! The one run of a sidecar, which outlives the process.

use super::end;
use crate::audit::name_of;
use crate::base::crypto::random_text;
use crate::base::refusal::Refusal;
use crate::run::create::{NewRun, create};
use crate::run::{EndReason, Run, RunKeys, marks, token_hash};
use crate::store::{Result, StoreError, Tx};

/// The sidecar's run, active or not. `new` is started if it has had none, or if `renews` and the last has
/// reached its deadline. One that was stopped is never followed by another.
pub fn resume(
    tx: &mut Tx<'_>,
    name: &str,
    mut new: NewRun,
    renews: bool,
) -> Result<std::result::Result<Run, Refusal>> {
    let Some(id) = tx.sidecar_run(name)? else { return start(tx, name, new) };
    let last = load(tx, &id)?;
    // The agent read its environment only once, so its token and stand-ins must not change. New credentials are added.
    new.stand_ins.extend(last.keys.stand_ins.clone());
    let keys = RunKeys { token: last.keys.token.clone(), stand_ins: new.stand_ins.clone() };
    if last.deadline().has_passed() {
        end(tx, &id, EndReason::Deadline, None)?;
    }
    let reason = tx.run(&id)?.and_then(|run| run.end_reason);
    if !(renews && reason == Some(name_of(&EndReason::Deadline))) {
        return rekey(tx, &id, &keys).map(Ok);
    }
    let next = match start(tx, name, new)? {
        Ok(next) => next,
        refused => return Ok(refused),
    };
    // Marks carry over, because the same agent goes on and still knows what it has read.
    for (mark, cause) in marks::read(tx, &id)? {
        marks::insert(tx, &next.lineage, &[mark], &cause)?;
    }
    rekey(tx, &id, &RunKeys { token: random_text(40), ..keys.clone() })?;
    rekey(tx, &next.id, &keys).map(Ok)
}

fn start(tx: &mut Tx<'_>, name: &str, new: NewRun) -> Result<std::result::Result<Run, Refusal>> {
    let started = create(tx, new)?;
    if let Ok(run) = &started {
        tx.set_sidecar_run(name, &run.id)?;
    }
    Ok(started)
}

fn rekey(tx: &mut Tx<'_>, id: &str, keys: &RunKeys) -> Result<Run> {
    let sealed = tx.key.seal(id, &serde_json::to_vec(keys)?)?;
    tx.set_keys(id, token_hash(&keys.token), &sealed)?;
    load(tx, id)
}

fn load(tx: &mut Tx<'_>, id: &str) -> Result<Run> {
    let gone =
        || StoreError::new(format!("the sidecar's run {id} is gone; change `sidecar.name` for a new one"));
    Run::load(tx, id)?.ok_or_else(gone)
}
