//! Appending to the audit log's hash chain, and signing its end.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use aws_lc_rs::signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey};
use serde::{Deserialize, Serialize};

use super::sql::{Database, Dialect, Param, insert_rows, params};
use super::tables::arguments::{self, SealedArguments};
use super::{Lock, Result, StoreError, Tx};
use crate::base::crypto::{Hash, hash, random_bytes};
use crate::base::redact::RedactedJson;

pub const CHECKPOINT_EVERY: i64 = 1000;
/// The name of its secret.
pub(super) const AUDIT_KEY: &str = "the audit key";

/// The lock of whatever changes the log.
pub fn lock() -> Lock {
    Lock::named("audit log")
}

/// One record on its way into the log. With PostgreSQL another replica may chain it, so a migration that comes with a
/// change to this is not additive.
#[derive(Serialize, Deserialize)]
pub struct Entry {
    /// The run that it belongs to, then that run's ancestors.
    pub runs: Arc<[String]>,
    pub record: RedactedJson,
    /// Counters of those runs, and by how much it raises each.
    pub tallies: Vec<(Cow<'static, str>, i64)>,
    pub arguments: Option<SealedArguments>,
}

pub fn link(previous: &[u8], seq: i64, run: Option<&str>, record: &str) -> Hash {
    hash([previous, &seq.to_be_bytes(), run.unwrap_or_default().as_bytes(), record.as_bytes()])
}

/// What a signature is for. The kinds are signed differently, or a log truncated at a checkpoint would look complete.
#[derive(Clone, Copy)]
pub enum Seal {
    /// The last record that retention has removed.
    Start,
    Checkpoint,
    Head,
}

/// A signed statement that the chain had this hash at this record.
#[derive(Clone, PartialEq)]
pub struct Signed {
    pub seq: i64,
    pub hash: Vec<u8>,
    pub signature: Vec<u8>,
}

impl Signed {
    pub fn read_all(tx: &mut Tx<'_>, seal: Seal) -> Result<Vec<Self>> {
        let sql = match seal {
            Seal::Start => "SELECT seq, hash, signature FROM audit_start",
            Seal::Checkpoint => "SELECT seq, hash, signature FROM audit_checkpoints ORDER BY seq",
            Seal::Head => "SELECT seq, hash, signature FROM audit_head",
        };
        Self::select(tx.database, sql, &[])
    }

    /// The first checkpoint at or after a record.
    pub fn checkpoint_from(tx: &mut Tx<'_>, seq: i64) -> Result<Option<Self>> {
        let sql = "SELECT seq, hash, signature FROM audit_checkpoints WHERE seq >= ?1 ORDER BY seq LIMIT 1";
        Ok(Self::select(tx.database, sql, params![seq])?.pop())
    }

    fn select(database: &mut dyn Database, sql: &str, params: &[Param<'_>]) -> Result<Vec<Self>> {
        // A row of the wrong shape is one that somebody changed, and fails its signature like any other.
        let rows = database.query(sql, params)?.into_iter().map(|mut row| Self {
            seq: row.take().unwrap_or_default(),
            hash: row.take().unwrap_or_default(),
            signature: row.take().unwrap_or_default(),
        });
        Ok(rows.collect())
    }
}

pub struct Signer(Ed25519KeyPair);

impl Signer {
    /// It can be rotated, so it is loaded in the transaction that uses it.
    pub fn load(tx: &mut Tx<'_>) -> Result<Self> {
        let sealed =
            tx.sealed_secret(AUDIT_KEY)?.ok_or_else(|| StoreError::new("the audit key is missing"))?;
        Self::new(&tx.key.adopt(AUDIT_KEY, sealed)?)
    }

    fn new(seed: &[u8]) -> Result<Self> {
        Ed25519KeyPair::from_seed_unchecked(seed)
            .map(Self)
            .map_err(|_| StoreError::new("the audit key is damaged"))
    }

    pub fn is_genuine(&self, seal: Seal, signed: &Signed) -> bool {
        let key = UnparsedPublicKey::new(&ED25519, self.0.public_key().as_ref());
        key.verify(&statement(seal, signed.seq, &signed.hash), &signed.signature).is_ok()
    }

    fn sign(&self, seal: Seal, seq: i64, hash: &[u8]) -> Signed {
        Signed {
            seq,
            hash: hash.to_vec(),
            signature: self.0.sign(&statement(seal, seq, hash)).as_ref().to_vec(),
        }
    }
}

fn statement(seal: Seal, seq: i64, chain: &[u8]) -> Hash {
    let purpose: &[u8] = match seal {
        Seal::Start => b"tollgate audit start 1",
        Seal::Checkpoint => b"tollgate audit checkpoint 1",
        Seal::Head => b"tollgate audit head 1",
    };
    hash([purpose, &seq.to_be_bytes(), chain])
}

/// Removes the records up to one that has been verified to have this hash, and signs it as the chain's start.
pub fn remove_up_to(tx: &mut Tx<'_>, seq: i64, hash: &[u8]) -> Result<()> {
    let (signer, database) = (Signer::load(tx)?, &mut *tx.database);
    // Another process may have got further meanwhile.
    if database.execute("DELETE FROM audit_log WHERE seq <= ?1", params![seq])? == 0 {
        return Ok(());
    }
    let signature = signer.sign(Seal::Start, seq, hash).signature;
    database.execute("DELETE FROM audit_checkpoints WHERE seq <= ?1", params![seq])?;
    database.execute("DELETE FROM audit_start", &[])?;
    database.execute("INSERT INTO audit_start VALUES (?1, ?2, ?3)", params![seq, hash, signature]).map(drop)
}

/// Replaces the audit key, and signs again all that the old one has signed. A signature that was forged stays invalid.
pub fn rotate_key(tx: &mut Tx<'_>) -> Result<()> {
    let (old, seed) = (Signer::load(tx)?, random_bytes::<32>());
    let new = Signer::new(&seed)?;
    for (seal, table) in
        [(Seal::Start, "audit_start"), (Seal::Checkpoint, "audit_checkpoints"), (Seal::Head, "audit_head")]
    {
        let (sql, mut after) =
            (format!("SELECT seq, hash, signature FROM {table} WHERE seq > ?1 ORDER BY seq LIMIT 500"), -1);
        while let page = Signed::select(tx.database, &sql, params![after])?
            && let Some(last) = page.last()
        {
            after = last.seq;
            for Signed { seq, hash, .. } in page.iter().filter(|signed| old.is_genuine(seal, signed)) {
                let sql = format!("UPDATE {table} SET signature = ?3 WHERE seq = ?1 AND hash = ?2");
                tx.defer(&sql, params![*seq, *hash, new.sign(seal, *seq, hash).signature])?;
            }
        }
    }
    tx.replace_secret(AUDIT_KEY, &seed)
}

pub struct Chain {
    signer: Signer,
    /// The head that this wrote last. While that stands, its signature need not be verified, nor the key loaded.
    own_head: Option<Signed>,
}

impl Chain {
    pub fn open(tx: &mut Tx<'_>) -> Result<Self> {
        Ok(Self { signer: Signer::load(tx)?, own_head: None })
    }

    pub fn start(&mut self, tx: &mut Tx<'_>) -> Result<()> {
        self.write_head(tx.database, 0, &Hash::default(), false)
    }

    /// None stands for a record that somebody has changed on its way here. It leaves a gap, which `audit verify` reports.
    pub fn append(&mut self, tx: &mut Tx<'_>, entries: &[Option<&Entry>]) -> Result<()> {
        if entries.is_empty() {
            return Ok(());
        }
        let (head, database) = (self.genuine_head(tx)?, &mut *tx.database);
        let has_head = head.is_some();
        let (mut seq, mut previous) = match head {
            Some(head) => (head.seq, head.hash),
            None => Self::after_forged_head(database)?,
        };
        let (mut linked, mut tallies) = (Vec::new(), BTreeMap::<(&str, &str), i64>::new());
        let mut sealed = Vec::new();
        for entry in entries {
            seq = seq.saturating_add(1);
            let Some(entry) = entry else { continue };
            let run = entry.runs.first().map(String::as_str);
            let hash = link(&previous, seq, run, entry.record.as_str());
            linked.push((seq, run, entry.record.as_str(), hash));
            sealed.extend(entry.arguments.as_ref().map(|arguments| (seq, run, arguments)));
            previous = hash.to_vec();
            if seq % CHECKPOINT_EVERY == 0 {
                let signature = self.signer.sign(Seal::Checkpoint, seq, &previous).signature;
                let sql = "INSERT INTO audit_checkpoints VALUES (?1, ?2, ?3) ON CONFLICT DO NOTHING";
                database.defer(sql, params![seq, previous, signature])?;
            }
            for run in entry.runs.iter() {
                entry
                    .tallies
                    .iter()
                    .for_each(|(name, by)| *tallies.entry((run, name.as_ref())).or_default() += by);
            }
        }
        let rows: Vec<_> =
            linked.iter().map(|(seq, run, record, hash)| *params![*seq, *run, *record, *hash]).collect();
        insert_rows(database, "audit_log", &rows, "")?;
        arguments::insert(database, &sealed)?;
        let rows: Vec<_> = tallies.iter().map(|((run, name), count)| *params![*run, *name, *count]).collect();
        let adding = "ON CONFLICT (run, name) DO UPDATE SET count = tallies.count + excluded.count";
        insert_rows(database, "tallies", &rows, adding)?;
        self.write_head(database, seq, &previous, has_head)
    }

    /// The signed end of the log, if Tollgate wrote it and no record lies beyond it.
    fn genuine_head(&mut self, tx: &mut Tx<'_>) -> Result<Option<Signed>> {
        let sql = "SELECT seq, hash, signature FROM audit_head
                   WHERE seq >= (SELECT COALESCE(MAX(seq), 0) FROM audit_log)";
        let head = Signed::select(tx.database, sql, &[])?.pop();
        if head.is_some() && head == self.own_head {
            return Ok(head);
        }
        // On PostgreSQL a chain lasts for one transaction, in which it has just loaded the key.
        if tx.database.dialect() == Dialect::Sqlite {
            self.signer = Signer::load(tx)?;
        }
        Ok(head.filter(|head| self.signer.is_genuine(Seal::Head, head)))
    }

    /// Signing on top of a forged end would make the forgery valid, so a gap is left after such an end, which
    /// `audit verify` then always reports.
    fn after_forged_head(database: &mut dyn Database) -> Result<(i64, Vec<u8>)> {
        tracing::error!("the end of the audit log was changed outside Tollgate; run `tollgate audit verify`");
        let last = database.query("SELECT COALESCE(MAX(seq), 0) FROM audit_log", &[])?.pop();
        let last: i64 = last.map_or(Ok(0), |mut row| row.take())?;
        Ok((last.saturating_add(1), b"broken".to_vec()))
    }

    fn write_head(&mut self, database: &mut dyn Database, seq: i64, hash: &[u8], exists: bool) -> Result<()> {
        let head = self.signer.sign(Seal::Head, seq, hash);
        let row = params![seq, head.hash, head.signature];
        if exists {
            database.defer("UPDATE audit_head SET seq = ?1, hash = ?2, signature = ?3", row)?;
        } else {
            database.defer("DELETE FROM audit_head", &[])?;
            database.defer("INSERT INTO audit_head VALUES (?1, ?2, ?3)", row)?;
        }
        self.own_head = Some(head);
        Ok(())
    }
}
