//! Rotating the store key: every sealed value is sealed again under the next key, while the store is in use.

use std::time::Duration;

use anyhow::ensure;
use futures_util::future::try_join_all;

use super::chain::{self, AUDIT_KEY, Entry, Signer};
use super::sql::{Cell, Row, params};
use super::tables::arguments::SEALED_AS;
use super::{Lock, Result, Shared, Store, StoreError, Tx, schema};

const KEY_CHANGED: &str = "store key";
/// Far longer than another process takes to hear of the change, so that none of its writes has to be refused.
const SETTLING: Duration = Duration::from_secs(1);

struct SealedColumn {
    table: &'static str,
    id: &'static str,
    column: &'static str,
    /// The name that a value is sealed under, with `{}` for its row's id.
    name: &'static str,
    rows_at_a_time: u32,
}

const fn sealed(
    table: &'static str,
    id: &'static str,
    column: &'static str,
    name: &'static str,
) -> SealedColumn {
    SealedColumn { table, id, column, name, rows_at_a_time: 200 }
}

/// A test holds this list to the schema.
const SEALED: &[SealedColumn] = &[
    sealed("secrets", "name", "sealed", "{}"),
    sealed("refresh_tokens", "id", "sealed", "{}"),
    sealed("runs", "id", "sealed_keys", "{}"),
    sealed("run_commands", "run", "sealed_line", "the command line of {}"),
    SealedColumn { rows_at_a_time: 100, ..sealed("tool_arguments", "seq", "sealed", SEALED_AS) },
    // A held request can be large.
    SealedColumn { rows_at_a_time: 4, ..sealed("approvals", "id", "sealed_request", "{}") },
];

impl Store {
    /// Has this process seal with whichever of its keys is the store's. It never returns.
    pub async fn follow_key(&self) {
        let mut changes = self.subscribe(KEY_CHANGED);
        loop {
            // After an outage every subscriber is woken, so a failed read is repeated.
            if let Ok(Some(sealed)) = self.read(|tx| tx.sealed_secret(AUDIT_KEY)).await
                && self.key().adopt(AUDIT_KEY, sealed).is_err()
            {
                self.0.shared.health.stop(lacks_key());
            }
            changes.changed().await;
        }
    }

    /// Makes the next key the store's, and returns how many values it sealed again. It can be repeated.
    pub async fn rotate_key(&self, record: Entry) -> anyhow::Result<usize> {
        let lacking = self.write(chain::lock(), move |tx| tx.switch_key(record)).await?;
        ensure!(
            lacking.is_empty(),
            "nothing was changed, since these have not been started with the next key: {}. Start each again, or end \
             it, and repeat this command",
            lacking.join(", ")
        );
        self.key().seal_with_next();
        tokio::time::sleep(SETTLING).await;
        // From here on nothing new is sealed with the old key, not even by a process that was paused.
        self.write(Lock::Nothing, |tx| tx.retire_first_key()).await?;
        self.chain_records().await?;
        let mut resealed = 0;
        for column in SEALED {
            resealed += self.reseal(column).await?;
        }
        Ok(resealed)
    }

    async fn reseal(&self, column: &'static SealedColumn) -> Result<usize> {
        let (mut after, mut count) = (None, 0);
        loop {
            let rows = self.browse(move |tx| tx.sealed_values(column, after)).await?;
            let Some((last, ..)) = rows.last() else { return Ok(count) };
            after = Some(last.clone());
            let mut writes = Vec::new();
            for (id, text, old) in rows {
                let Some(new) = self.key().resealed(&column.name.replace("{}", &text), &old)? else {
                    continue;
                };
                // One row at a time and only if it is unchanged, so that no lock is needed.
                writes.push(self.write(Lock::Nothing, move |tx| {
                    let SealedColumn { table, id: key, column, .. } = column;
                    let sql = format!("UPDATE {table} SET {column} = ?3 WHERE {key} = ?1 AND {column} = ?2");
                    tx.defer(&sql, params![id, old, new])
                }));
            }
            count += try_join_all(writes).await?.len();
        }
    }
}

fn lacks_key() -> StoreError {
    StoreError::new("its key was rotated, and this process lacks the new one; start it again with that")
}

impl Shared {
    /// For a process that has missed a rotation, and whose write was refused.
    pub(super) fn leave_retired_key(&self) {
        if self.key.next_fingerprint().is_none() {
            self.health.stop(lacks_key());
        }
        self.key.seal_with_next();
    }
}

impl Tx<'_> {
    pub(super) fn seals_with_retired_key(&mut self) -> Result<bool> {
        let key = self.key.sealing_fingerprint();
        self.exists("SELECT 1 FROM retired_keys WHERE fingerprint = ?1", params![key])
    }

    /// It waits for the writes that are under way.
    fn retire_first_key(&mut self) -> Result<()> {
        let key = self.key.first_fingerprint();
        self.database.define(&schema::EXCLUDE_WRITERS)?;
        self.defer("INSERT INTO retired_keys VALUES (?1) ON CONFLICT DO NOTHING", params![key])
    }

    /// Lets a rotation see that this process can follow it.
    pub(super) fn announce_next_key(&mut self) -> Result<()> {
        let (process, Some(fingerprint)) = (self.process, self.key.next_fingerprint()) else { return Ok(()) };
        self.defer("INSERT INTO next_keys VALUES (?1, ?2)", params![process, fingerprint])
    }

    /// The key that seals the audit key is the store's. Returns the consoles of the proxies that lack the next key,
    /// and then changes nothing.
    fn switch_key(&mut self, record: Entry) -> Result<Vec<String>> {
        let fingerprint =
            self.key.next_fingerprint().ok_or_else(|| StoreError::new("there is no next key"))?;
        let sql = "SELECT process, url FROM consoles
                   WHERE process NOT IN (SELECT process FROM next_keys WHERE fingerprint = ?1)";
        let mut lacking: Vec<(String, String)> =
            self.all(sql, params![fingerprint], |row| Ok((row.take()?, row.take()?)))?;
        let dead = self.dead(lacking.iter().map(|(process, _)| process.clone()).collect())?;
        lacking.retain(|(process, _)| !dead.contains(process));
        // Loading it also shows which key is the store's now.
        Signer::load(self)?;
        if lacking.is_empty() && !self.key.seals_with_next() {
            let old = self.sealed_secret(AUDIT_KEY)?.unwrap_or_default();
            let new = self.key.resealed(AUDIT_KEY, &old)?.unwrap_or(old);
            self.defer("UPDATE secrets SET sealed = ?2 WHERE name = ?1", params![AUDIT_KEY, new])?;
            self.defer("DELETE FROM next_keys WHERE fingerprint <> ?1", params![fingerprint])?;
            self.defer("DELETE FROM retired_keys WHERE fingerprint = ?1", params![fingerprint])?;
            self.log(record);
            self.signal(KEY_CHANGED)?;
        }
        Ok(lacking.into_iter().map(|(_, url)| format!("the proxy whose console is at {url}")).collect())
    }

    /// Each row's id, that as text, and the value.
    fn sealed_values(
        &mut self,
        of: &SealedColumn,
        after: Option<Cell>,
    ) -> Result<Vec<(Cell, String, Vec<u8>)>> {
        let SealedColumn { table, id, column, rows_at_a_time, .. } = of;
        let (from, params): (_, &[_]) = match &after {
            Some(after) => (format!("AND {id} > ?1"), params![*after]),
            None => (String::new(), &[]),
        };
        let sql = format!(
            "SELECT {id}, CAST({id} AS TEXT) AS text, {column} FROM {table} WHERE {column} IS NOT NULL {from}
             ORDER BY {id} LIMIT {rows_at_a_time}"
        );
        self.all(&sql, params, |row: &mut Row| Ok((row.take()?, row.take()?, row.take().unwrap_or_default())))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[tokio::test]
    async fn every_sealed_column_is_listed() {
        let state = tempfile::tempdir().unwrap();
        let store = Store::open(state.path(), None).unwrap();
        let sql = "SELECT tables.name || '.' || columns.name FROM sqlite_schema AS tables,
                   pragma_table_info(tables.name) AS columns WHERE columns.name LIKE 'sealed%'";
        let found = store.read(move |tx| tx.all(sql, &[], Row::take::<String>)).await.unwrap();

        let listed = SEALED.iter().map(|it| format!("{}.{}", it.table, it.column));
        assert_eq!(BTreeSet::from_iter(found), BTreeSet::from_iter(listed));
    }
}
