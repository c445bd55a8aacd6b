//! The calls that wait for money. Each budget has its own queue, so a child that is short blocks no sibling.

use crate::store::sql::{Row, params};
use crate::store::{Result, Tx};

/// A call's position in the queues.
pub struct Position<'a> {
    /// The run in whose queue it is, and its sequence number among all waiting calls.
    own: Option<(String, i64)>,
    /// A run whose budget it needs, and that an earlier call waits for.
    pub behind: Option<&'a str>,
}

impl Position<'_> {
    pub fn is_queued(&self) -> bool {
        self.own.is_some()
    }
}

pub fn position<'a>(tx: &mut Tx<'_>, id: &str, lineage: &'a [String]) -> Result<Position<'a>> {
    let sql = "SELECT run, place FROM spend_queue WHERE id = ?1";
    let own: Option<(String, i64)> = tx.first(sql, params![id], |row| Ok((row.take()?, row.take()?)))?;
    let place = own.as_ref().map_or(i64::MAX, |(_, place)| *place);
    for run in lineage {
        let sql = "SELECT id FROM spend_queue WHERE run = ?1 AND place < ?2 LIMIT 1";
        if tx.value::<String>(sql, params![run, place])?.is_some() {
            return Ok(Position { own, behind: Some(run) });
        }
    }
    Ok(Position { own, behind: None })
}

/// A call that moves to another queue keeps its sequence number.
pub fn wait_for(tx: &mut Tx<'_>, id: &str, run: &str, position: &Position<'_>) -> Result<()> {
    match &position.own {
        None => {
            let sql =
                "INSERT INTO spend_queue SELECT ?1, ?2, COALESCE(MAX(place), 0) + 1, ?3 FROM spend_queue";
            let process = tx.process;
            tx.execute(sql, params![id, run, process]).map(drop)
        }
        Some((before, _)) if before != run => {
            tx.execute("UPDATE spend_queue SET run = ?2 WHERE id = ?1", params![id, run])?;
            wake(tx, before)
        }
        Some(_) => Ok(()),
    }
}

pub fn wake(tx: &mut Tx<'_>, run: &str) -> Result<()> {
    let sql = "SELECT id FROM spend_queue WHERE run = ?1 ORDER BY place LIMIT 1";
    tx.value::<String>(sql, params![run])?.map_or(Ok(()), |head| tx.signal(&head))
}

pub fn leave(tx: &mut Tx<'_>, id: &str) -> Result<()> {
    let sql = "DELETE FROM spend_queue WHERE id = ?1 RETURNING run";
    tx.value::<String>(sql, params![id])?.map_or(Ok(()), |run| wake(tx, &run))
}

pub fn drop_process(tx: &mut Tx<'_>, process: &str) -> Result<()> {
    let ids: Vec<String> =
        tx.all("SELECT id FROM spend_queue WHERE process = ?1", params![process], Row::take)?;
    ids.iter().try_for_each(|id| leave(tx, id))
}
