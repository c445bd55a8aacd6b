//! What servers have said about their tools.

use crate::base::clock::Timestamp;
use crate::store::sql::{columns, params};
use crate::store::{Lock, Result, Tx};

columns! {
    /// A tool is withheld while something is on offer.
    #[derive(Clone)]
    pub struct PinRow {
        pub server: String,
        pub name: String,
        pub trusted: Option<String>,
        pub offered: Option<String>,
    }
}

pub fn lock(server: &str) -> Lock {
    Lock::Named(format!("pins of {server}"))
}

impl Tx<'_> {
    /// Until when a server's tools are trusted as they come. That is `until` if it is seen for the first time.
    pub fn first_sight_until(&mut self, server: &str, until: Timestamp) -> Result<Timestamp> {
        self.defer(
            "INSERT INTO pinned_servers VALUES (?1, ?2) ON CONFLICT DO NOTHING",
            params![server, until],
        )?;
        let sql = "SELECT first_sight_until FROM pinned_servers WHERE server = ?1";
        Ok(self.value(sql, params![server])?.unwrap_or_default())
    }

    pub fn end_first_sight(&mut self, server: &str) -> Result<()> {
        self.defer("UPDATE pinned_servers SET first_sight_until = 0 WHERE server = ?1", params![server])
    }

    pub fn pins_of(&mut self, server: &str) -> Result<Vec<PinRow>> {
        self.select("FROM pins WHERE server = ?1", params![server])
    }

    /// Those of one server or of all, by server and name. A trusted definition comes only beside one on offer.
    pub fn pin_changes(&mut self, server: Option<&str>) -> Result<Vec<PinRow>> {
        let of_server = if server.is_some() { "server = ?1" } else { "?1 = ''" };
        let rest = format!(
            "FROM (SELECT server, name, CASE WHEN offered IS NOT NULL THEN trusted END AS trusted, offered
                   FROM pins WHERE {of_server}) AS changes ORDER BY server, name"
        );
        self.select(&rest, params![server.unwrap_or_default()])
    }

    /// Of all servers' definitions.
    pub fn pinned_bytes(&mut self) -> Result<i64> {
        Ok(self.value("SELECT CAST(COALESCE(SUM(size), 0) AS BIGINT) FROM pins", &[])?.unwrap_or(0))
    }

    pub fn set_pin(&mut self, pin: &PinRow) -> Result<()> {
        let size: usize = pin.trusted.iter().chain(&pin.offered).map(String::len).sum();
        let sql = "INSERT INTO pins VALUES (?1, ?2, ?3, ?4, ?5)
                   ON CONFLICT (server, name) DO UPDATE SET trusted = ?3, offered = ?4, size = ?5";
        self.defer(sql, params![pin.server, pin.name, pin.trusted, pin.offered, (size as i64)])
    }

    pub fn is_withheld(&mut self, server: &str, name: &str) -> Result<bool> {
        self.exists(
            "SELECT 1 FROM pins WHERE server = ?1 AND name = ?2 AND offered IS NOT NULL",
            params![server, name],
        )
    }

    pub fn trust_offers(&mut self, server: &str) -> Result<()> {
        let sql =
            "UPDATE pins SET trusted = offered, offered = NULL WHERE server = ?1 AND offered IS NOT NULL";
        self.defer(sql, params![server])
    }
}
