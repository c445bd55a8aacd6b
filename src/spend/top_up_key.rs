//! Idempotency keys of top-ups. The amount added under each is one of the run's tallies, and is kept as long.

use crate::base::money::Money;
use crate::store::sql::{Row, params};
use crate::store::{Result, Tx};

pub const MAX_LENGTH: usize = 128;

pub struct TopUpKey {
    tally: String,
}

impl TopUpKey {
    pub fn parse(key: &str) -> Option<Self> {
        let is_valid =
            (1..=MAX_LENGTH).contains(&key.len()) && key.bytes().all(|byte| byte.is_ascii_graphic());
        is_valid.then(|| Self { tally: format!("top-up {key}") })
    }

    /// What has been added to `run` under this key, if it has been used.
    pub fn added(&self, tx: &mut Tx<'_>, run: &str) -> Result<Option<Money>> {
        tx.first(
            "SELECT count FROM tallies WHERE run = ?1 AND name = ?2",
            params![run, self.tally],
            Row::take,
        )
    }

    /// Must be in the transaction that raises the budget.
    pub fn record(&self, tx: &mut Tx<'_>, run: &str, amount: Money) -> Result<()> {
        tx.execute("INSERT INTO tallies VALUES (?1, ?2, ?3)", params![run, self.tally, amount]).map(drop)
    }
}
