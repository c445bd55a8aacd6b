//! The endpoints that have answered in MCP, and where legacy streams have told their clients to POST.

use crate::base::crypto::{Hash, hash};
use crate::store::sql::params;
use crate::store::{Result, Tx};

impl Tx<'_> {
    /// Each host with a path.
    pub fn mcp_endpoints(&mut self) -> Result<Vec<(String, String)>> {
        self.all("SELECT host, path FROM mcp_endpoints", &[], |row| Ok((row.take()?, row.take()?)))
    }

    pub fn add_mcp_endpoint(&mut self, host: &str, path: &str) -> Result<()> {
        let sql = "INSERT INTO mcp_endpoints VALUES (?1, ?2, ?3) ON CONFLICT DO NOTHING";
        self.defer(sql, params![hash([host.as_bytes(), path.as_bytes()]), host, path])
    }

    pub fn server_of_stream(&mut self, root: &str, endpoint: Hash) -> Result<Option<String>> {
        self.value(
            "SELECT server FROM mcp_streams WHERE root = ?1 AND endpoint = ?2",
            params![root, endpoint],
        )
    }

    pub fn set_server_of_stream(&mut self, root: &str, endpoint: Hash, server: &str) -> Result<()> {
        let sql = "INSERT INTO mcp_streams VALUES (?1, ?2, ?3) ON CONFLICT (root, endpoint) DO UPDATE SET server = ?3";
        self.defer(sql, params![root, endpoint, server])
    }
}
