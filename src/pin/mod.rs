//! Pinning what a server says about its tools. A description is a prompt, so a changed one is withheld from the
//! agent until a person has seen the change.

mod meaning;
mod words;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::audit::{Kind, Record};
use crate::base::clock::Timestamp;
use crate::base::crypto::hash;
use crate::base::refusal::{Reason, Refusal};
use crate::store::tables::pins::{self, PinRow};
use crate::store::{Result, Store, Tx};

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
pub async fn observe(store: &Store, sighting: Sighting) -> Result<HashSet<String>> {
    store.write(pins::lock(&sighting.server), move |tx| compare(tx, &sighting)).await
}

fn compare(tx: &mut Tx<'_>, sighting: &Sighting) -> Result<HashSet<String>> {
    let (server, now) = (&sighting.server, Timestamp::now());
    let is_first_sight = tx.first_sight_until(server, now.after(FIRST_USE_WINDOW))? > now;
    let mut pinned: HashMap<_, _> =
        tx.pins_of(server)?.into_iter().map(|pin| (pin.name, (pin.trusted, pin.offered))).collect();
    let (mut count, mut bytes) = (pinned.len() as i64, tx.pinned_bytes()?);
    let mut withheld = HashSet::new();
    for (name, definition) in &sighting.tools {
        let known = pinned.get(name).cloned();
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
            let pin =
                PinRow { server: server.clone(), name: name.clone(), trusted, offered: offered.clone() };
            store(tx, sighting, &pin)?;
            pinned.insert(pin.name, (pin.trusted, pin.offered));
        }
        withheld.extend(offered.map(|_| name.clone()));
    }
    if sighting.is_last_page && is_first_sight {
        tx.end_first_sight(server)?;
    }
    Ok(withheld)
}

fn store(tx: &mut Tx<'_>, sighting: &Sighting, pin: &PinRow) -> Result<()> {
    tx.set_pin(pin)?;
    if pin.offered.is_some() {
        let action = Some(format!("{} of {}", crate::base::text::shorten(&pin.name, 200), sighting.server));
        tx.log(Record { action, ..Record::new(Kind::ToolWithheld) }.entry(sighting.runs.clone()));
        tx.signal(PINS_CHANGED)?;
    }
    Ok(())
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "PinnedServer")]
pub struct Server {
    pub server: String,
    pub tools: Vec<Tool>,
    /// Identifies the current changes, so that a person trusts exactly what they saw. None if there are none.
    pub change: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "PinnedTool")]
pub struct Tool {
    pub name: String,
    pub state: State,
    /// From the trusted definition to the one on offer, as a unified diff.
    pub diff: Option<String>,
    /// The words of `diff` that have changed.
    #[serde(default, skip_serializing_if = "words::Marked::is_empty")]
    pub marked: words::Marked,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(rename = "PinState")]
pub enum State {
    Trusted,
    Changed,
    Added,
}

pub fn list(tx: &mut Tx<'_>) -> Result<Vec<Server>> {
    let all = tx.pin_changes(None)?;
    Ok(all.chunk_by(|one, next| one.server == next.server).filter_map(shown).collect())
}

/// The pins of one server. None if it has none.
fn shown(pins: &[PinRow]) -> Option<Server> {
    let server = pins.first()?.server.clone();
    let rows: Vec<_> = pins.iter().cloned().map(|pin| (pin.name, pin.offered, pin.trusted)).collect();
    let offers: Vec<&[u8]> = rows
        .iter()
        .filter_map(|(name, offered, _)| Some([name.as_bytes(), offered.as_ref()?.as_bytes()]))
        .flatten()
        .collect();
    let change = (!offers.is_empty()).then(|| hex::encode(&hash(offers)[..12]));
    let tool = |(name, offered, trusted): (String, Option<String>, Option<String>)| match offered {
        None => Tool { name, state: State::Trusted, diff: None, marked: words::Marked::new() },
        Some(offered) => {
            let state = if trusted.is_some() { State::Changed } else { State::Added };
            let diff = diff(&trusted.unwrap_or_default(), &offered);
            Tool { name, state, marked: words::mark(&diff), diff: Some(diff) }
        }
    };
    Some(Server { server, tools: rows.into_iter().map(tool).collect(), change })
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
    let Some(shown) = shown(&tx.pin_changes(Some(server))?) else {
        return Ok(Err(TrustError::Unknown(server.to_owned())));
    };
    if change.is_some_and(|change| shown.change.as_deref() != Some(change)) {
        return Ok(Err(TrustError::ChangedAgain(shown.server)));
    }
    if shown.change.is_some() {
        tx.trust_offers(server)?;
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
