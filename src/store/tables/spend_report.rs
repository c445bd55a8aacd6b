//! The tables behind `tollgate spend`. They copy what they need of a run, so they outlast retention.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::lists::Bindings;
use crate::base::clock::Timestamp;
use crate::base::money::{self, Money};
use crate::store::sql::{Param, Row, ToParam, params};
use crate::store::{Result, Tx};

/// The columns of [`SpendSums`], in its order.
const SUMS: [&str; 9] = [
    "calls",
    "spent",
    "estimated",
    "notional",
    "notional_spent",
    "input_tokens",
    "cache_read_tokens",
    "cache_write_tokens",
    "output_tokens",
];
/// A server may report any usage, and `SUM` fails on an overflow. So the halves of each number are summed apart.
const HALF: i64 = 1 << 32;
const ROWS_TO_A_STATEMENT: usize = 200;
const CALLS_REMOVED_AT_A_TIME: u32 = 5000;

/// Arithmetic on these saturates, as that on [`Money`] does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SpendSums {
    pub calls: i64,
    /// What the ledger has booked.
    #[serde(with = "money::exact")]
    #[schemars(with = "Money")]
    pub spent_usd: Money,
    /// The part of it that was charged with no final usage.
    #[serde(with = "money::exact")]
    #[schemars(with = "Money")]
    pub estimated_usd: Money,
    /// What calls on a subscription would have cost.
    #[serde(with = "money::exact")]
    #[schemars(with = "Money")]
    pub notional_usd: Money,
    /// The part of `spent_usd` that is notional: a budget that was set counts such calls.
    #[serde(with = "money::exact")]
    #[schemars(with = "Money")]
    pub notional_spent_usd: Money,
    /// Whole prompts, with what was read from a cache or written to one.
    pub input_tokens: i64,
    pub cache_read_tokens: i64,
    pub cache_write_tokens: i64,
    pub output_tokens: i64,
}

impl SpendSums {
    pub fn plus(self, other: Self) -> Self {
        self.combine(other, i64::saturating_add)
    }

    pub fn minus(self, other: Self) -> Self {
        self.combine(other, |own, other| (own - other).max(0))
    }

    fn combine(self, other: Self, operation: impl Fn(i64, i64) -> i64) -> Self {
        let (own, other) = (self.columns(), other.columns());
        Self::from_columns(std::array::from_fn(|at| operation(own[at], other[at])))
    }

    fn columns(self) -> [i64; 9] {
        [
            self.calls,
            self.spent_usd.nanos(),
            self.estimated_usd.nanos(),
            self.notional_usd.nanos(),
            self.notional_spent_usd.nanos(),
            self.input_tokens,
            self.cache_read_tokens,
            self.cache_write_tokens,
            self.output_tokens,
        ]
    }

    fn from_columns(columns: [i64; 9]) -> Self {
        let [calls, spent, estimated, notional, notional_spent, input, cache_read, cache_write, output] =
            columns;
        Self {
            calls,
            spent_usd: Money::from_nanos(spent),
            estimated_usd: Money::from_nanos(estimated),
            notional_usd: Money::from_nanos(notional),
            notional_spent_usd: Money::from_nanos(notional_spent),
            input_tokens: input,
            cache_read_tokens: cache_read,
            cache_write_tokens: cache_write,
            output_tokens: output,
        }
    }

    fn from_halves(row: &mut Row) -> Result<Self> {
        let mut columns = [0; 9];
        for column in &mut columns {
            let (high, low): (i64, i64) = (row.take()?, row.take()?);
            *column = high.saturating_mul(HALF).saturating_add(low);
        }
        Ok(Self::from_columns(columns))
    }
}

/// What a report can be split by.
#[derive(Clone, Debug, PartialEq)]
pub enum SpendField {
    Owner,
    Model,
    Provider,
    Project,
    Profile,
    /// All the labels of a run together.
    Labels,
    /// The value of one label.
    Label(String),
    Run,
    Root,
    Day,
    Month,
}

/// Here and in [`SpendKey`], text is empty where there is no value.
#[derive(Clone, Default)]
pub struct SpendingRun {
    pub id: String,
    pub root: String,
    pub owner: String,
    /// That of its root, as in the ledger.
    pub profile: String,
    pub project: String,
    /// Sorted by key.
    pub labels: Vec<(String, String)>,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct SpendKey {
    pub day: String,
    pub root: String,
    pub run: String,
    pub provider: String,
    pub model: String,
}

impl SpendKey {
    fn params(&self) -> [Param<'_>; 5] {
        [&self.day, &self.root, &self.run, &self.provider, &self.model].map(|text| Param::Text(text))
    }
}

/// What the ledger had for a day when the store was upgraded, less what records have accounted for since.
pub struct CarriedSpend {
    /// `owner NAME` or `profile NAME`.
    pub account: String,
    pub day: String,
    pub spent: Money,
}

pub struct SpendSelection {
    pub owner: Option<String>,
    /// The first whole day, and the day after the last.
    pub days: [String; 2],
    /// The parts of a day before and after those, each without its end.
    pub edges: [[Timestamp; 2]; 2],
}

impl Tx<'_> {
    /// Those of these runs that retention has left.
    pub fn spending_runs(&mut self, ids: &[&str]) -> Result<Vec<SpendingRun>> {
        let mut values = Bindings::default();
        let ids = values.list(texts(ids));
        let sql = format!("SELECT run, key, value FROM run_labels WHERE run IN {ids} ORDER BY run, key");
        let labels: Vec<(String, String, String)> =
            self.all(&sql, &values.0, |row| Ok((row.take()?, row.take()?, row.take()?)))?;
        let sql = format!(
            "SELECT runs.id, top.id, top.owner, top.profile, COALESCE(top.project, '')
             FROM runs JOIN runs AS top ON top.id = runs.root WHERE runs.id IN {ids}"
        );
        self.all(&sql, &values.0, |row| {
            let id: String = row.take()?;
            let own = labels.iter().filter(|(run, ..)| *run == id);
            Ok(SpendingRun {
                labels: own.map(|(_, key, value)| (key.clone(), value.clone())).collect(),
                id,
                root: row.take()?,
                owner: row.take()?,
                profile: row.take()?,
                project: row.take()?,
            })
        })
    }

    /// A run that is there already stays as it is.
    pub fn add_spending_runs(&mut self, runs: &[&SpendingRun]) -> Result<()> {
        let join = |run: &&SpendingRun| {
            run.labels.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(", ")
        };
        let joined: Vec<String> = runs.iter().map(join).collect();
        let rows = runs
            .iter()
            .zip(&joined)
            .map(|(run, labels)| texts(&[run.id.as_str(), &run.owner, &run.profile, &run.project, labels]));
        self.insert_spend_rows("spend_runs", rows, "ON CONFLICT DO NOTHING")?;
        let rows = runs
            .iter()
            .flat_map(|run| run.labels.iter().map(|(key, value)| texts(&[run.id.as_str(), key, value])));
        self.insert_spend_rows("spend_labels", rows, "ON CONFLICT DO NOTHING")
    }

    /// The providers and models that these trees of runs have used on these days. `run` is left empty.
    pub fn spend_names(&mut self, days: &[&str], roots: &[&str]) -> Result<Vec<SpendKey>> {
        let mut values = Bindings::default();
        let [days, roots] = [days, roots].map(|list| values.list(texts(list)));
        let sql = format!(
            "SELECT DISTINCT day, root, provider, model FROM spend_days WHERE day IN {days} AND root IN {roots}"
        );
        self.all(&sql, &values.0, |row| {
            let (day, root) = (row.take()?, row.take()?);
            Ok(SpendKey { day, root, run: String::new(), provider: row.take()?, model: row.take()? })
        })
    }

    /// No key may be given twice.
    pub fn add_spend_days(&mut self, days: &[(&SpendKey, SpendSums)]) -> Result<()> {
        let add = SUMS.map(|sum| {
            let (old, new, most) = (format!("spend_days.{sum}"), format!("excluded.{sum}"), i64::MAX);
            format!("{sum} = CASE WHEN {old} < {most} - {new} THEN {old} + {new} ELSE {most} END")
        });
        let rows =
            days.iter().map(|(key, sums)| [&key.params()[..], &sums.columns().map(Param::Int)].concat());
        let conflict =
            format!("ON CONFLICT (day, root, run, provider, model) DO UPDATE SET {}", add.join(", "));
        self.insert_spend_rows("spend_days", rows, &conflict)
    }

    /// Also removes some of the calls that are older than `kept_from`.
    pub fn add_spend_calls(
        &mut self,
        calls: &[(Timestamp, &SpendKey, SpendSums)],
        kept_from: Timestamp,
    ) -> Result<()> {
        let sql = "DELETE FROM spend_calls WHERE at <=
                   (SELECT MAX(at) FROM (SELECT at FROM spend_calls WHERE at < ?1 ORDER BY at LIMIT ?2) AS oldest)";
        self.defer(sql, params![kept_from, CALLS_REMOVED_AT_A_TIME])?;
        let rows = calls.iter().filter(|(at, ..)| *at >= kept_from).map(|(at, key, sums)| {
            [&[at.to_param()][..], &key.params(), &sums.columns().map(Param::Int)].concat()
        });
        self.insert_spend_rows("spend_calls", rows, "")
    }

    /// The oldest day first.
    pub fn carried_spend(&mut self, accounts: &[&str]) -> Result<Vec<CarriedSpend>> {
        let mut values = Bindings::default();
        let accounts = values.list(texts(accounts));
        let sql =
            format!("SELECT account, day, spent FROM spend_carried WHERE account IN {accounts} ORDER BY day");
        self.all(&sql, &values.0, |row| {
            Ok(CarriedSpend { account: row.take()?, day: row.take()?, spent: row.take()? })
        })
    }

    pub fn set_carried_spend(&mut self, changed: &[&CarriedSpend]) -> Result<()> {
        let rows =
            changed.iter().map(|it| vec![it.account.to_param(), it.day.to_param(), it.spent.to_param()]);
        let conflict = "ON CONFLICT (account, day) DO UPDATE SET spent = excluded.spent";
        self.insert_spend_rows("spend_carried", rows, conflict)?;
        self.defer("DELETE FROM spend_carried WHERE spent = 0", &[])
    }

    /// The `limit` largest groups, each with its values of `by`. With no field there is always one.
    pub fn spend_groups(
        &mut self,
        selection: &SpendSelection,
        by: &[SpendField],
        limit: u32,
    ) -> Result<Vec<(Vec<String>, SpendSums)>> {
        let SpendSelection { owner, days, edges: [early, late] } = selection;
        let mut params = vec![days[0].to_param(), days[1].to_param()];
        params.extend(early.iter().chain(late).map(ToParam::to_param));
        params.extend([Param::Text(owner.as_deref().unwrap_or_default()), limit.to_param()]);
        let (mut keys, mut joins) = (Vec::new(), String::new());
        for field in by {
            keys.push(match field {
                SpendField::Owner => "owner".to_owned(),
                SpendField::Model => "model".into(),
                SpendField::Provider => "provider".into(),
                SpendField::Project => "project".into(),
                SpendField::Profile => "profile".into(),
                SpendField::Labels => "labels".into(),
                SpendField::Run => "spend.run".into(),
                SpendField::Root => "root".into(),
                SpendField::Day => "day".into(),
                SpendField::Month => "SUBSTR(day, 1, 7)".into(),
                SpendField::Label(key) => {
                    params.push(Param::Text(key));
                    let n = params.len();
                    joins += &format!(
                        " LEFT JOIN spend_labels AS l{n} ON l{n}.run = spend.run AND l{n}.key = ?{n}"
                    );
                    format!("COALESCE(l{n}.value, '')")
                }
            });
        }
        let halves = SUMS.iter().flat_map(|sum| {
            ['/', '%'].map(|part| format!("CAST(COALESCE(SUM({sum} {part} {HALF}), 0) AS BIGINT)"))
        });
        let columns: Vec<_> = keys.iter().cloned().chain(halves).collect();
        let grouping = match keys.join(", ") {
            keys if keys.is_empty() => keys,
            // Floats only choose which groups are given.
            keys => format!(
                "GROUP BY {keys} ORDER BY SUM(CAST(spent AS DOUBLE PRECISION)) DESC,
                                          SUM(CAST(notional AS DOUBLE PRECISION)) DESC, {keys}"
            ),
        };
        // The ledger knows a day's spend for each owner and for each profile, and not for the two together.
        let knows_profiles =
            owner.is_none() && by.contains(&SpendField::Profile) && !by.contains(&SpendField::Owner);
        let sql = format!(
            "SELECT {} FROM ({}) AS spend{joins} WHERE ?7 = '' OR owner = ?7 {grouping} LIMIT ?8",
            columns.join(", "),
            selected_spend(knows_profiles)
        );
        self.all(&sql, &params, |row| {
            Ok((by.iter().map(|_| row.take()).collect::<Result<_>>()?, SpendSums::from_halves(row)?))
        })
    }

    fn insert_spend_rows<'a>(
        &mut self,
        table: &str,
        rows: impl Iterator<Item = Vec<Param<'a>>>,
        conflict: &str,
    ) -> Result<()> {
        for rows in rows.collect::<Vec<_>>().chunks(ROWS_TO_A_STATEMENT) {
            let mut values = Bindings::default();
            let rows: Vec<_> = rows.iter().map(|row| values.row(row.iter().copied())).collect();
            self.defer(&format!("INSERT INTO {table} VALUES {} {conflict}", rows.join(", ")), &values.0)?;
        }
        Ok(())
    }
}

/// The rows of a [`SpendSelection`], whose days are `?1` and `?2` and whose edges are `?3` to `?6`.
fn selected_spend(knows_profiles: bool) -> String {
    let columns =
        format!("day, root, run, provider, model, owner, profile, project, labels, {}", SUMS.join(", "));
    let (account, names) = match knows_profiles {
        true => ("profile", "'', SUBSTR(account, 9)"),
        false => ("owner", "SUBSTR(account, 7), ''"),
    };
    format!(
        "SELECT {columns} FROM spend_days JOIN spend_runs USING (run) WHERE day >= ?1 AND day < ?2
         UNION ALL SELECT {columns} FROM spend_calls JOIN spend_runs USING (run) WHERE at >= ?3 AND at < ?4
         UNION ALL SELECT {columns} FROM spend_calls JOIN spend_runs USING (run) WHERE at >= ?5 AND at < ?6
         UNION ALL SELECT day, '', '', '', '', {names}, '', '', 0, spent, 0, 0, 0, 0, 0, 0, 0
                   FROM spend_carried WHERE account LIKE '{account} %' AND day >= ?1 AND day < ?2"
    )
}

fn texts<'a>(texts: &[&'a str]) -> Vec<Param<'a>> {
    texts.iter().map(|text| Param::Text(text)).collect()
}
