//! Compressed objects in which a real key was found. They are in the store, since a client resumes a download that
//! broke off, and may do so in another run or through another replica.

use crate::base::clock::Timestamp;
use crate::base::crypto::Hash;
use crate::store::sql::params;
use crate::store::{Result, Tx};

const MAX_REMEMBERED: i64 = 10_000;

pub fn add(tx: &mut Tx<'_>, object: &Hash) -> Result<()> {
    let sql = "INSERT INTO objects_with_keys VALUES (?1, ?2) ON CONFLICT (id) DO UPDATE SET found_at = ?2";
    tx.execute(sql, params![hex::encode(object), Timestamp::now()])?;
    let sql = "DELETE FROM objects_with_keys
               WHERE id NOT IN (SELECT id FROM objects_with_keys ORDER BY found_at DESC LIMIT ?1)";
    tx.execute(sql, params![MAX_REMEMBERED]).map(drop)
}

pub fn has(tx: &mut Tx<'_>, object: &Hash) -> Result<bool> {
    Ok(tx
        .value::<i64>("SELECT 1 FROM objects_with_keys WHERE id = ?1", params![hex::encode(object)])?
        .is_some())
}
