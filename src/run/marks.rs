//! Marks: what a run has been exposed to. They belong to the root run and only ever grow.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use super::Run;
use crate::audit::{Kind, Record};
use crate::store::sql::params;
use crate::store::{Result, Store, Tx};

static GENERATION: AtomicU64 = AtomicU64::new(0);

/// Changes whenever a call in this process has marked a run. A read during which it changed may be out of date.
pub fn generation() -> u64 {
    GENERATION.load(SeqCst)
}

/// Each mark, with the request that caused it.
pub fn read(tx: &mut Tx<'_>, root: &str) -> Result<BTreeMap<String, String>> {
    let marks = tx.all("SELECT mark, cause FROM marks WHERE root = ?1", params![root], |row| {
        Ok((row.take()?, row.take()?))
    })?;
    Ok(marks.into_iter().collect())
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
    let (is_any_new, committed) = store
        .write(move |tx| {
            let stored = read(tx, lineage.last().map_or("", String::as_str))?;
            insert(tx, &lineage, &new, &cause)?;
            Ok((new.iter().any(|mark| !stored.contains_key(mark)), new))
        })
        .await?;
    GENERATION.fetch_add(is_any_new.into(), SeqCst);
    run.known_marks.lock().extend(committed);
    Ok(())
}

pub fn insert(
    tx: &mut Tx<'_>,
    lineage: &std::sync::Arc<[String]>,
    marks: &[String],
    cause: &str,
) -> Result<()> {
    let root = lineage.last().map_or("", String::as_str);
    for mark in marks {
        if tx.execute(
            "INSERT INTO marks VALUES (?1, ?2, ?3) ON CONFLICT DO NOTHING",
            params![root, mark, cause],
        )? > 0
        {
            let record = Record {
                action: Some(cause.to_owned()),
                message: Some(mark.clone()),
                ..Record::new(Kind::Marked)
            };
            tx.log(record.entry(lineage.clone()));
            tx.signal(root)?;
        }
    }
    Ok(())
}
