//! A report: spend in a span of time, split by some fields.

use std::cmp::Reverse;
use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, de};
use serde_json::value::RawValue;
use serde_json::{Map, Value};

use super::{DAY, EXACT_FOR, OTHER, before};
use crate::base::clock::Timestamp;
use crate::base::text::shorten;
use crate::store::ledger::Period;
use crate::store::tables::spend_report::SpendSelection;
pub use crate::store::tables::spend_report::{SpendField as Field, SpendSums as Sums};
use crate::store::{Result, Store};

/// Beyond these, groups are summed in [`Report::rest`].
pub const MAX_ROWS: u32 = 50_000;
const MAX_FIELDS: usize = 16;
const LABEL: &str = "label:";
const FIELDS: [(&str, Field); 10] = [
    ("owner", Field::Owner),
    ("model", Field::Model),
    ("provider", Field::Provider),
    ("project", Field::Project),
    ("profile", Field::Profile),
    ("label", Field::Labels),
    ("run", Field::Run),
    ("root", Field::Root),
    ("day", Field::Day),
    ("month", Field::Month),
];

impl FromStr for Field {
    type Err = String;
    fn from_str(text: &str) -> std::result::Result<Self, String> {
        if let Some(key) = text.strip_prefix(LABEL).filter(|key| !key.is_empty()) {
            return Ok(Self::Label(key.to_owned()));
        }
        FIELDS.into_iter().find(|(name, _)| *name == text).map(|(_, field)| field).ok_or_else(|| {
            let names = FIELDS.map(|(name, _)| name).join(", ");
            format!("{:?} is not a field; use {names} or {LABEL}KEY", shorten(text, 100))
        })
    }
}

impl fmt::Display for Field {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Label(key) => write!(f, "{LABEL}{key}"),
            _ => f.write_str(FIELDS.iter().find(|(_, field)| field == self).map_or("", |(name, _)| name)),
        }
    }
}

pub struct Query {
    pub by: Vec<Field>,
    pub since: Option<Timestamp>,
    /// The first moment that is left out.
    pub until: Option<Timestamp>,
    pub limit: u32,
}

impl Query {
    pub fn new(
        fields: Vec<Field>,
        since: Option<Timestamp>,
        until: Option<Timestamp>,
        limit: u32,
    ) -> std::result::Result<Self, String> {
        if fields.len() > MAX_FIELDS {
            return Err(format!("a report can be split by at most {MAX_FIELDS} fields"));
        }
        if let Some((since, until)) = since.zip(until).filter(|(since, until)| since > until) {
            return Err(format!("the report would end at {until}, before it begins at {since}"));
        }
        let is_first = |(at, field): &(usize, &Field)| !fields[..*at].contains(field);
        let by = fields.iter().enumerate().filter(is_first).map(|(_, field)| field.clone()).collect();
        Ok(Self { by, since, until, limit: limit.clamp(1, MAX_ROWS) })
    }
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "SpendReport")]
pub struct Report {
    /// These two are moved out to midnight where single calls are no longer kept.
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
    /// In order of time if they are split by it, and otherwise the largest first.
    pub rows: Vec<Row>,
    /// The sum of the groups beyond the limit.
    pub rest: Option<Row>,
    pub total: Row,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Spend")]
pub struct Row {
    /// Each field of the query, with its text or null.
    #[serde(flatten)]
    #[schemars(with = "std::collections::BTreeMap<String, Option<String>>")]
    pub fields: Map<String, Value>,
    #[serde(flatten)]
    pub sums: Sums,
    /// The part of the input that was read from a cache.
    pub cache_share: Option<f64>,
}

impl Row {
    fn new(fields: Map<String, Value>, sums: Sums) -> Self {
        let share = sums.cache_read_tokens as f64 / sums.input_tokens as f64;
        Self { fields, sums, cache_share: (sums.input_tokens > 0).then_some((share * 1e4).round() / 1e4) }
    }

    fn of(by: &[Field], values: Vec<String>, sums: Sums) -> Self {
        let values = values.into_iter().map(|text| if text.is_empty() { Value::Null } else { text.into() });
        Self::new(by.iter().map(Field::to_string).zip(values).collect(), sums)
    }
}

/// Not derived, since `flatten` would read the amounts as floats.
impl<'de> Deserialize<'de> for Row {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
        let raw = Box::<RawValue>::deserialize(deserializer)?;
        let mut fields: Map<_, _> = serde_json::from_str(raw.get()).map_err(de::Error::custom)?;
        fields.retain(|name, _| name.parse::<Field>().is_ok());
        Ok(Self::new(fields, serde_json::from_str(raw.get()).map_err(de::Error::custom)?))
    }
}

/// With an `owner`, only theirs.
pub async fn report(store: &Store, query: Query, owner: Option<String>) -> Result<Report> {
    crate::report::catch_up(store).await?;
    let Query { by, since, until, limit } = query;
    let is_exact = |time: &Timestamp| midnight_before(*time) > before(Timestamp::now(), EXACT_FOR);
    let since = since.map(|time| if is_exact(&time) { time } else { midnight_before(time) });
    let until = until.map(|time| if is_exact(&time) { time } else { midnight_after(time) });
    let (selection, fields) = (select(since, until, owner), by.clone());
    let reading = store.browse(move |tx| {
        let groups = tx.spend_groups(&selection, &fields, limit)?;
        let may_be_more = groups.len() == limit as usize;
        let all = may_be_more.then(|| tx.spend_groups(&selection, &[], 1)).transpose()?;
        Ok((groups, all.and_then(|mut all| all.pop()).map(|(_, sums)| sums)))
    });
    let (mut groups, total) = reading.await?;

    let shown = groups.iter().fold(Sums::default(), |all, (_, sums)| all.plus(*sums));
    let total = total.unwrap_or(shown);
    let rest = (total != shown).then(|| Row::of(&by, vec![OTHER.into(); by.len()], total.minus(shown)));
    let time = [Field::Day, Field::Month].iter().find_map(|time| by.iter().position(|field| field == time));
    groups.sort_by_cached_key(|(values, sums)| {
        (time.map(|at| values[at].clone()), Reverse((sums.spent_usd, sums.notional_usd)), values.clone())
    });
    let rows = groups.into_iter().map(|(values, sums)| Row::of(&by, values, sums)).collect();
    Ok(Report { since, until, rows, rest, total: Row::new(Map::new(), total) })
}

/// Whole days are read from their sums, and the parts of a day around them from single calls.
fn select(since: Option<Timestamp>, until: Option<Timestamp>, owner: Option<String>) -> SpendSelection {
    let never = midnight_before(Timestamp::from_millis(i64::MAX));
    let (since, until) = (since.unwrap_or_default(), until.unwrap_or(never));
    let first = midnight_after(since).min(until);
    let end = midnight_before(until).max(first);
    SpendSelection {
        owner,
        days: [first, end].map(|day| Period::Day.at(day)),
        edges: [[since, first], [end, until]],
    }
}

/// This and the next leave a midnight as it is.
fn midnight_before(time: Timestamp) -> Timestamp {
    Timestamp::from_millis(time.millis() - time.millis() % DAY.as_millis() as i64)
}

fn midnight_after(time: Timestamp) -> Timestamp {
    midnight_before(Timestamp::from_millis(time.millis() + DAY.as_millis() as i64 - 1))
}
