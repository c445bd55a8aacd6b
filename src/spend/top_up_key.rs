//! Idempotency keys of top-ups.

use crate::base::money::Money;
use crate::store::{Result, Tx};

pub const MAX_LENGTH: usize = 128;

pub struct TopUpKey(String);

impl TopUpKey {
    pub fn parse(key: &str) -> Option<Self> {
        let is_valid =
            (1..=MAX_LENGTH).contains(&key.len()) && key.bytes().all(|byte| byte.is_ascii_graphic());
        is_valid.then(|| Self(key.to_owned()))
    }

    /// What has been added to `run` under this key, if it has been used.
    pub fn added(&self, tx: &mut Tx<'_>, run: &str) -> Result<Option<Money>> {
        tx.added_under(run, &self.0)
    }

    /// Must be in the transaction that raises the budget.
    pub fn record(&self, tx: &mut Tx<'_>, run: &str, amount: Money) -> Result<()> {
        tx.note_added_under(run, &self.0, amount)
    }
}
