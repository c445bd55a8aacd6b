//! From the store's SQL and values to PostgreSQL's, and back.

use std::borrow::Cow;

use bytes::BytesMut;
use tokio_postgres::types::{IsNull, ToSql, Type, to_sql_checked};

use crate::store::sql::{Cell, Param, Row};
use crate::store::{Result, StoreError};

/// PostgreSQL's text cannot hold NUL, but an agent's can. NUL is stored as this non-character followed by `0`, and the
/// non-character itself is doubled.
const ESCAPE: char = '\u{ffff}';

#[derive(Clone)]
pub enum Statement {
    /// Any number of them, with no parameters and no result.
    Script(Cow<'static, str>),
    /// It is sent unnamed, since a pooler may give the next transaction another connection.
    Single { sql: String, values: Vec<(Cell, Type)> },
}

impl Statement {
    pub fn new(sql: &str, params: &[Param<'_>]) -> Self {
        Self::Single { sql: with_dollars(sql), values: params.iter().map(value).collect() }
    }
}

/// A call of one of the functions that the migrations define. Its answer is JSON.
pub struct Call {
    expression: String,
    values: Vec<(Cell, Type)>,
    /// Whether it adds to the audit log, so that earlier records must go first.
    pub logs: bool,
    /// The root run that it logs for.
    pub root: Option<String>,
    /// Whether it is likely to signal, so that the signals are worth reading in the same round trip.
    pub signals: bool,
}

impl Call {
    pub fn new(expression: &str, params: &[Param<'_>]) -> Self {
        let (expression, values) = (with_dollars(expression), params.iter().map(value).collect());
        Self { expression, values, logs: false, root: None, signals: false }
    }

    /// For a transaction that needs only a receipt.
    pub(super) fn nothing() -> Self {
        Self::new("'null'", &[])
    }

    /// Makes the call, and keeps its answer in case the connection is lost before that arrives.
    pub(super) fn with_receipt(&self, process: &str, number: i64) -> Statement {
        let (mut values, next) = (self.values.clone(), self.values.len() + 1);
        values.extend([Param::Text(process), Param::Int(number)].iter().map(value));
        let sql = format!(
            "INSERT INTO receipts VALUES (${next}, ${}, CAST({} AS TEXT)) RETURNING answer",
            next + 1,
            self.expression
        );
        Statement::Single { sql, values }
    }
}

/// `?1` becomes `$1`.
fn with_dollars(sql: &str) -> String {
    let parts = sql.split('\'').enumerate();
    let parts = parts.map(|(index, part)| if index % 2 == 0 { part.replace('?', "$") } else { part.into() });
    parts.collect::<Vec<_>>().join("'")
}

fn value(param: &Param<'_>) -> (Cell, Type) {
    match *param {
        Param::Null => (Cell::Null, Type::UNKNOWN),
        Param::Int(value) => (Cell::Int(value), Type::INT8),
        Param::Text(text) => (Cell::Text(escape(text).into_owned()), Type::TEXT),
        Param::Bytes(bytes) => (Cell::Bytes(bytes.to_vec()), Type::BYTEA),
    }
}

impl ToSql for Cell {
    fn to_sql(
        &self,
        kind: &Type,
        out: &mut BytesMut,
    ) -> std::result::Result<IsNull, Box<dyn std::error::Error + Sync + Send>> {
        match self {
            Self::Null => Ok(IsNull::Yes),
            Self::Int(value) => value.to_sql_checked(kind, out),
            Self::Text(text) => text.to_sql_checked(kind, out),
            Self::Bytes(bytes) => bytes.to_sql_checked(kind, out),
        }
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    to_sql_checked!();
}

pub fn row(row: &tokio_postgres::Row) -> Result<Row> {
    let cells = row.columns().iter().enumerate().map(|(index, column)| {
        let cell = match *column.type_() {
            Type::INT8 => row.try_get::<_, Option<i64>>(index)?.map(Cell::Int),
            Type::INT4 => row.try_get::<_, Option<i32>>(index)?.map(|value| Cell::Int(value.into())),
            Type::BOOL => row.try_get::<_, Option<bool>>(index)?.map(|value| Cell::Int(value.into())),
            Type::TEXT => row.try_get::<_, Option<&str>>(index)?.map(|text| Cell::Text(unescape(text))),
            Type::BYTEA => row.try_get::<_, Option<Vec<u8>>>(index)?.map(Cell::Bytes),
            ref other => return Err(StoreError::new(format!("a column has the type {other}"))),
        };
        Ok(cell.unwrap_or(Cell::Null))
    });
    Ok(Row(cells.collect::<Result<Vec<_>>>()?.into_iter()))
}

fn escape(text: &str) -> Cow<'_, str> {
    if !text.contains(['\0', ESCAPE]) {
        return text.into();
    }
    text.replace(ESCAPE, &format!("{ESCAPE}{ESCAPE}")).replace('\0', &format!("{ESCAPE}0")).into()
}

fn unescape(text: &str) -> String {
    let (mut plain, mut rest) = (String::with_capacity(text.len()), text);
    while let Some((before, after)) = rest.split_once(ESCAPE) {
        let mut after = after.chars();
        plain += before;
        plain.extend(after.next().map(|escaped| if escaped == '0' { '\0' } else { escaped }));
        rest = after.as_str();
    }
    plain + rest
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn any_text_comes_back_as_it_went_in() {
        proptest!(crate::seeded(500), |(text in "[\\x00\u{ffff}0aé]{0,8}")| {
            prop_assert!(!escape(&text).contains('\0'));
            prop_assert_eq!(unescape(&escape(&text)), text);
        });
    }

    #[test]
    fn a_question_mark_in_quotes_is_no_parameter() {
        assert_eq!(with_dollars("SELECT ?1, 'why?', '', ?12"), "SELECT $1, 'why?', '', $12");
    }
}
