//! The store under test: SQLite, or a schema of its own on the server that `TOLLGATE_TEST_POSTGRES` names.

use std::fs;
use std::process::Command;

use tollgate::base::crypto::new_id;

use super::{Tollgate, tool};

/// A committed record reaches the log a moment later. A killed process may have left some behind, so it gives up.
const UNTIL_CHAINED: &str = "DO $$ BEGIN
    IF to_regclass('audit_staged') IS NULL THEN RETURN; END IF;
    FOR try IN 1..500 LOOP EXIT WHEN NOT EXISTS (SELECT FROM audit_staged); PERFORM pg_sleep(0.02); END LOOP;
END $$";

impl Tollgate {
    /// Makes a schema, and returns the URL that leads to it.
    pub(super) fn new_schema() -> Option<String> {
        let (server, schema) = (std::env::var("TOLLGATE_TEST_POSTGRES").ok()?, new_id("test"));
        psql(&server, &format!("CREATE SCHEMA {schema}"));
        Some(format!(
            "{server}{}options=-csearch_path%3D{schema}",
            if server.contains('?') { '&' } else { '?' }
        ))
    }

    /// Changes the store behind Tollgate's back.
    pub fn tamper(&self, sql: &str) {
        let has_changed = if let Some(url) = &self.postgres {
            if sql.contains("audit_log") {
                psql(url, UNTIL_CHAINED);
            }
            psql(url, sql).lines().any(|tag| !tag.ends_with(" 0"))
        } else {
            let store = self.sqlite();
            store.execute_batch(sql).unwrap();
            store.total_changes() > 0
        };
        assert!(has_changed, "the statement changed nothing");
    }

    /// For what no command shows.
    pub fn rows_in(&self, table: &str) -> i64 {
        let sql = format!("SELECT COUNT(*) FROM {table}");
        match &self.postgres {
            Some(url) => psql(url, &sql).trim().parse().unwrap(),
            None => self.sqlite().query_row(&sql, [], |row| row.get(0)).unwrap(),
        }
    }

    /// Everything in the state directory and the database, to search for what must not be stored.
    pub fn stored_text(&self) -> String {
        let files = fs::read_dir(self.path("state")).into_iter().flatten();
        let bytes: Vec<u8> = files.filter_map(|file| fs::read(file.unwrap().path()).ok()).flatten().collect();
        let tables = self.postgres.as_ref().map(|url| dump(url).unwrap()).unwrap_or_default();
        String::from_utf8_lossy(&bytes).into_owned() + &tables
    }

    /// What is in PostgreSQL as a test ends. A server of the test's own may have been stopped by then.
    pub(super) fn last_tables(&self) -> String {
        // Without the tools, no server can have been started.
        let has_tools = std::env::var_os("TOLLGATE_TEST_TOOLS").is_some();
        let Some(url) = self.postgres.as_ref().filter(|_| has_tools) else { return String::new() };
        let is_shared = std::env::var("TOLLGATE_TEST_POSTGRES").is_ok_and(|server| url.starts_with(&server));
        if is_shared { dump(url).unwrap() } else { dump(url).unwrap_or_default() }
    }

    fn sqlite(&self) -> rusqlite::Connection {
        rusqlite::Connection::open(self.path("state/tollgate.db")).unwrap()
    }
}

/// Every row, and then each binary value decoded.
fn dump(url: &str) -> Result<String, String> {
    let sql = "SET lock_timeout = '20s'; SET xmlbinary = hex; SELECT schema_to_xml(current_schema(), false, true, '')";
    let tables = try_psql(url, sql)?;
    let blobs: Vec<u8> =
        tables.split(['<', '>']).filter_map(|value| hex::decode(value).ok()).flatten().collect();
    Ok(tables + &String::from_utf8_lossy(&blobs))
}

pub fn psql(url: &str, sql: &str) -> String {
    try_psql(url, sql).unwrap()
}

fn try_psql(url: &str, sql: &str) -> Result<String, String> {
    let mut command = Command::new(tool("postgres", "psql"));
    let output = command.args(["-XAt", "-c", sql, url]).env("PGCONNECT_TIMEOUT", "20").output().unwrap();
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
}
