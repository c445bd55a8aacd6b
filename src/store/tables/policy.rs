//! What the gateway's policy was when a replica last started or reloaded.

use crate::store::sql::params;
use crate::store::{Result, Tx};

impl Tx<'_> {
    pub fn gateway_policy(&mut self) -> Result<Option<String>> {
        self.value("SELECT outline FROM gateway_policy", &[])
    }

    pub fn set_gateway_policy(&mut self, outline: &str) -> Result<()> {
        self.defer("DELETE FROM gateway_policy", &[])?;
        self.defer("INSERT INTO gateway_policy VALUES (?1)", params![outline])
    }
}
