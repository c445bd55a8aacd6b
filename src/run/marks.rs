//! Marks: what a run has been exposed to. They belong to the root run and only ever grow.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use super::Run;
use crate::audit::{Kind, Record};
use crate::store::{Result, Store, Tx};

static GENERATION: AtomicU64 = AtomicU64::new(0);

/// Changes whenever a call in this process has marked a run. A read during which it changed may be out of date.
pub fn generation() -> u64 {
    GENERATION.load(SeqCst)
}

/// Each mark, with the request that caused it.
pub fn read(tx: &mut Tx<'_>, root: &str) -> Result<BTreeMap<String, String>> {
    Ok(tx.spent_and_marks(root)?.1)
}

/// Returns once the marks are committed, so that nothing read under them can reach the agent first.
pub async fn add(store: &Store, run: &Run, marks: &[String], cause: &str) -> Result<()> {
    let new: Vec<String> = {
        let known = run.known_marks.lock();
        marks.iter().filter(|mark| !known.contains(mark)).cloned().collect()
    };
    if new.is_empty() {
        return Ok(());
    }
    let (lineage, cause) = (run.lineage.clone(), cause.to_owned());
    let adding = store.write(run.lock(), move |tx| Ok((insert(tx, &lineage, &new, &cause)?, new)));
    let (is_any_new, committed) = adding.await?;
    GENERATION.fetch_add(is_any_new.into(), SeqCst);
    run.known_marks.lock().extend(committed);
    Ok(())
}

/// Returns whether any was new.
pub fn insert(
    tx: &mut Tx<'_>,
    lineage: &std::sync::Arc<[String]>,
    marks: &[String],
    cause: &str,
) -> Result<bool> {
    let (root, mut is_any_new) = (lineage.last().map_or("", String::as_str), false);
    for mark in marks {
        if tx.add_mark(root, mark, cause)? {
            is_any_new = true;
            let record = Record {
                action: Some(cause.to_owned()),
                message: Some(mark.clone()),
                ..Record::new(Kind::Marked)
            };
            tx.log(record.entry(lineage.clone()));
            tx.signal(root)?;
        }
    }
    Ok(is_any_new)
}
