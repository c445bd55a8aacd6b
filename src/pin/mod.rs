//! Pinning what a server says about its tools. A description is a prompt, so a changed one is withheld from the
//! agent until a person has seen the change.

mod meaning;

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::audit::{Kind, Record};
use crate::base::clock::Timestamp;
use crate::base::crypto::hash;
use crate::base::refusal::{Reason, Refusal};
use crate::store::sql::{Row, params};
use crate::store::{Result, Tx};

/// The signal that a tool was withheld or trusted.
pub const PINS_CHANGED: &str = "pins";
/// The name under which a whole document is pinned.
pub const DOCUMENT: &str = "(document)";
/// Later pages of a server's first tool list are trusted on first use for at most this long.
const FIRST_USE_WINDOW: Duration = Duration::from_secs(60);
const MAX_PER_SERVER: i64 = 5000;
/// The size of all definitions together.
const MAX_BYTES: i64 = 1 << 30;
const DIFF_WITHIN: Duration = Duration::from_secs(2);

pub struct Sighting {
    pub server: String,
    /// Each tool's name and definition.
    pub tools: Vec<(String, String)>,
    pub is_last_page: bool,
    /// The run that saw it, and its ancestors.
    pub runs: Arc<[String]>,
}

/// Pins what is seen for the first time, and returns the names to withhold.
pub fn observe(tx: &mut Tx<'_>, sighting: &Sighting) -> Result<HashSet<String>> {
    let (server, now) = (&sighting.server, Timestamp::now());
    let sql = "INSERT INTO pinned_servers VALUES (?1, ?2) ON CONFLICT DO NOTHING";
    tx.execute(sql, params![server, now.after(FIRST_USE_WINDOW)])?;
    let sql = "SELECT first_sight_until FROM pinned_servers WHERE server = ?1";
    let is_first_sight = tx.value::<Timestamp>(sql, params![server])?.is_some_and(|until| until > now);
    let mut count: i64 =
        tx.value("SELECT COUNT(*) FROM pins WHERE server = ?1", params![server])?.unwrap_or(0);
    let mut bytes: i64 =
        tx.value("SELECT CAST(COALESCE(SUM(size), 0) AS BIGINT) FROM pins", &[])?.unwrap_or(0);
    let mut withheld = HashSet::new();
    for (name, definition) in &sighting.tools {
        let sql = "SELECT trusted, offered FROM pins WHERE server = ?1 AND name = ?2";
        let known = tx.first(sql, params![server, name], |row| {
            Ok((row.take::<Option<String>>()?, row.take::<Option<String>>()?))
        })?;
        count += i64::from(known.is_none());
        let has_room = known.is_some() || count <= MAX_PER_SERVER;
        let before = known.clone().unwrap_or_default();
        let trusted = known.map_or(is_first_sight.then(|| definition.clone()), |(trusted, _)| trusted);
        // A list that names one tool twice stays withheld, even if the second definition is the trusted one.
        let is_same = |known: &String| meaning::is_same(name, known, definition);
        let offered = if !trusted.as_ref().is_some_and(is_same) {
            // A new spelling of a change is no new change, so the digest that a person has seen stays good.
            before.1.clone().filter(is_same).or_else(|| Some(definition.clone()))
        } else {
            before.1.clone().filter(|_| withheld.contains(name))
        };
        if (&trusted, &offered) != (&before.0, &before.1) {
            bytes += definition.len() as i64;
            if !has_room || bytes > MAX_BYTES {
                withheld.insert(name.clone());
                continue;
            }
            store(tx, sighting, name, trusted, offered.clone())?;
        }
        withheld.extend(offered.map(|_| name.clone()));
    }
    if sighting.is_last_page && is_first_sight {
        tx.execute("UPDATE pinned_servers SET first_sight_until = 0 WHERE server = ?1", params![server])?;
    }
    Ok(withheld)
}

fn store(
    tx: &mut Tx<'_>,
    sighting: &Sighting,
    name: &str,
    trusted: Option<String>,
    offered: Option<String>,
) -> Result<()> {
    let size: usize = trusted.iter().chain(&offered).map(String::len).sum();
    let sql = "INSERT INTO pins VALUES (?1, ?2, ?3, ?4, ?5)
               ON CONFLICT (server, name) DO UPDATE SET trusted = ?3, offered = ?4, size = ?5";
    tx.execute(sql, params![sighting.server, name, trusted, offered, (size as i64)])?;
    if offered.is_some() {
        let action = Some(format!("{} of {}", crate::base::text::shorten(name, 200), sighting.server));
        tx.log(Record { action, ..Record::new(Kind::ToolWithheld) }.entry(sighting.runs.clone()));
        tx.signal(PINS_CHANGED)?;
    }
    Ok(())
}

pub fn is_withheld(tx: &mut Tx<'_>, server: &str, name: &str) -> Result<bool> {
    let sql = "SELECT 1 FROM pins WHERE server = ?1 AND name = ?2 AND offered IS NOT NULL";
    Ok(tx.value::<i64>(sql, params![server, name])?.is_some())
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Server {
    pub server: String,
    pub tools: Vec<Tool>,
    /// Identifies the current changes, so that a person trusts exactly what they saw. None if there are none.
    pub change: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Tool {
    pub name: String,
    pub state: State,
    /// From the trusted definition to the one on offer, as a unified diff.
    pub diff: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Trusted,
    Changed,
    Added,
}

pub fn list(tx: &mut Tx<'_>) -> Result<Vec<Server>> {
    let names: Vec<String> = tx.all("SELECT DISTINCT server FROM pins ORDER BY server", &[], Row::take)?;
    names.into_iter().map(|name| show(tx, name)).collect()
}

fn show(tx: &mut Tx<'_>, server: String) -> Result<Server> {
    let sql = "SELECT name, offered, CASE WHEN offered IS NOT NULL THEN trusted END FROM pins WHERE server = ?1 ORDER BY name";
    let rows: Vec<(String, Option<String>, Option<String>)> =
        tx.all(sql, params![server], |row| Ok((row.take()?, row.take()?, row.take()?)))?;
    let offers: Vec<&[u8]> = rows
        .iter()
        .filter_map(|(name, offered, _)| Some([name.as_bytes(), offered.as_ref()?.as_bytes()]))
        .flatten()
        .collect();
    let change = (!offers.is_empty()).then(|| hex::encode(&hash(offers)[..12]));
    let tool = |(name, offered, trusted): (String, Option<String>, Option<String>)| match offered {
        None => Tool { name, state: State::Trusted, diff: None },
        Some(offered) => {
            let state = if trusted.is_some() { State::Changed } else { State::Added };
            Tool { name, state, diff: Some(diff(&trusted.unwrap_or_default(), &offered)) }
        }
    };
    Ok(Server { server, tools: rows.into_iter().map(tool).collect(), change })
}

fn diff(old: &str, new: &str) -> String {
    let lines = similar::TextDiff::configure().timeout(DIFF_WITHIN).diff_lines(old, new);
    lines.unified_diff().context_radius(5).missing_newline_hint(false).to_string()
}

#[derive(Debug, thiserror::Error)]
pub enum TrustError {
    #[error("no tools of {0:?} are pinned; `tollgate tools list` names the servers")]
    Unknown(String),
    #[error("{0:?} has changed again since that diff; look at the new one")]
    ChangedAgain(String),
}

/// Trusts what a server offers now, and returns what that was. With `change`, only if it is still that one.
pub fn trust(
    tx: &mut Tx<'_>,
    server: &str,
    change: Option<&str>,
    by: &str,
) -> Result<std::result::Result<Server, TrustError>> {
    let shown = show(tx, server.to_owned())?;
    if shown.tools.is_empty() {
        return Ok(Err(TrustError::Unknown(shown.server)));
    }
    if change.is_some_and(|change| shown.change.as_deref() != Some(change)) {
        return Ok(Err(TrustError::ChangedAgain(shown.server)));
    }
    if tx.execute(
        "UPDATE pins SET trusted = offered, offered = NULL WHERE server = ?1 AND offered IS NOT NULL",
        params![server],
    )? > 0
    {
        let (action, approver) = (Some(server.to_owned()), Some(by.to_owned()));
        tx.log(
            Record { action, approver, message: shown.change.clone(), ..Record::new(Kind::ToolsTrusted) }
                .entry(Arc::default()),
        );
        tx.signal(PINS_CHANGED)?;
    }
    Ok(Ok(shown))
}

/// The refusal of a tool or a document that is withheld.
pub fn changed(what: &str, server: &str) -> Refusal {
    Reason::ToolChanged
        .because(format!(
            "{what} since {server} was first seen, and is withheld until a person has trusted it."
        ))
        .remedy(
            "To allow it, read the change in `tollgate tools list`, then run `tollgate tools trust SERVER`.",
        )
}
