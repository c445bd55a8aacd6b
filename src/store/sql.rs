//! The little that Tollgate asks of a database: statements with `?1` parameters over integers, text and bytes.

use super::{Lock, Result, StoreError};
use crate::base::clock::Timestamp;
use crate::base::money::Money;

/// A transaction that is open, or a connection that only reads.
pub trait Database {
    fn dialect(&self) -> Dialect;
    /// Returns the number of rows changed.
    fn execute(&mut self, sql: &str, params: &[Param<'_>]) -> Result<u64>;
    /// As [`Self::execute`], but it may wait to share a round trip with the next call or the commit, which then
    /// reports its failure.
    fn defer(&mut self, sql: &str, params: &[Param<'_>]) -> Result<()>;
    fn query(&mut self, sql: &str, params: &[Param<'_>]) -> Result<Vec<Row>>;
    /// Changes the schema.
    fn define(&mut self, definition: &Definition) -> Result<()>;
    /// The statements after it see all that earlier holders of the lock have committed.
    fn lock(&mut self, lock: &Lock) -> Result<()>;
    fn signal(&mut self, topic: &str) -> Result<()>;
}

#[derive(Clone, Copy, PartialEq)]
pub enum Dialect {
    Sqlite,
    Postgres,
}

/// Defers `INSERT INTO {table} VALUES (..), (..) {on_conflict}`.
pub fn insert_rows<const N: usize>(
    database: &mut dyn Database,
    table: &str,
    rows: &[[Param<'_>; N]],
    on_conflict: &str,
) -> Result<()> {
    // SQLite keeps its statements compiled, so it gets only two sizes of each. PostgreSQL has round trips to save.
    let (most, of_the_rest) = if database.dialect() == Dialect::Sqlite { (16, 1) } else { (500, 500) };
    let (whole, rest) = rows.split_at(rows.len() - rows.len() % most);
    let (mut sql, mut rows_in_sql) = (String::new(), 0);
    for rows in whole.chunks(most).chain(rest.chunks(of_the_rest)) {
        if rows.len() != rows_in_sql {
            let values: Vec<_> = (0..rows.len()).map(|row| placeholders(row * N, N)).collect();
            sql = format!("INSERT INTO {table} VALUES ({}) {on_conflict}", values.join("), ("));
            rows_in_sql = rows.len();
        }
        database.defer(&sql, rows.as_flattened())?;
    }
    Ok(())
}

/// `?3, ?4` for two parameters after the first two.
pub fn placeholders(after: usize, count: usize) -> String {
    (after + 1..=after + count).map(|number| format!("?{number}")).collect::<Vec<_>>().join(", ")
}

/// Defines a struct whose fields are named as a table's columns.
macro_rules! columns {
    ($(#[$doc:meta])* pub struct $name:ident { $($(#[$field_doc:meta])* pub $field:ident: $type:ty,)* }) => {
        $(#[$doc])*
        pub struct $name { $($(#[$field_doc])* pub $field: $type,)* }

        impl $crate::store::sql::Columns for $name {
            const NAMES: &str = stringify!($($field),*);

            fn read(row: &mut $crate::store::sql::Row) -> $crate::store::Result<Self> {
                Ok(Self { $($field: row.take()?,)* })
            }

            fn values(&self) -> Vec<$crate::store::sql::Param<'_>> {
                vec![$($crate::store::sql::ToParam::to_param(&self.$field)),*]
            }
        }
    };
}
pub(crate) use columns;

pub trait Columns: Sized {
    const NAMES: &str;
    fn read(row: &mut Row) -> Result<Self>;
    fn values(&self) -> Vec<Param<'_>>;
}

/// The same change of the schema, written out for each database.
pub struct Definition {
    pub sqlite: &'static str,
    pub postgres: &'static str,
}

#[derive(Clone, Copy)]
pub enum Param<'a> {
    Null,
    Int(i64),
    Text(&'a str),
    Bytes(&'a [u8]),
}

pub trait ToParam {
    fn to_param(&self) -> Param<'_>;
}

macro_rules! params {
    ($($value:expr),* $(,)?) => { &[$($crate::store::sql::ToParam::to_param(&$value)),*] };
}
pub(crate) use params;

macro_rules! to_param {
    ($($type:ty: |$value:ident| $param:expr),* $(,)?) => {$(
        impl ToParam for $type {
            fn to_param(&self) -> Param<'_> {
                let $value = self;
                $param
            }
        }
    )*};
}

to_param! {
    i64: |value| Param::Int(*value),
    u32: |value| Param::Int((*value).into()),
    bool: |value| Param::Int((*value).into()),
    Money: |value| Param::Int(value.nanos()),
    Timestamp: |value| Param::Int(value.millis()),
    &str: |value| Param::Text(value),
    String: |value| Param::Text(value),
    &String: |value| Param::Text(value),
    &[u8]: |value| Param::Bytes(value),
    [u8; 32]: |value| Param::Bytes(value),
    Vec<u8>: |value| Param::Bytes(value),
}

impl ToParam for Cell {
    fn to_param(&self) -> Param<'_> {
        match self {
            Self::Null => Param::Null,
            Self::Int(value) => Param::Int(*value),
            Self::Text(text) => Param::Text(text),
            Self::Bytes(bytes) => Param::Bytes(bytes),
        }
    }
}

impl<T: ToParam> ToParam for Option<T> {
    fn to_param(&self) -> Param<'_> {
        self.as_ref().map_or(Param::Null, T::to_param)
    }
}

#[derive(Clone, Debug)]
pub enum Cell {
    Null,
    Int(i64),
    Text(String),
    Bytes(Vec<u8>),
}

/// Its columns are taken in the order in which they were selected.
pub struct Row(pub std::vec::IntoIter<Cell>);

impl Row {
    pub fn take<T: FromCell>(&mut self) -> Result<T> {
        let wrong = || StoreError::new(format!("a stored value is not a {}", std::any::type_name::<T>()));
        self.0.next().and_then(T::from_cell).ok_or_else(wrong)
    }
}

pub trait FromCell: Sized {
    fn from_cell(cell: Cell) -> Option<Self>;
}

macro_rules! from_cell {
    ($($type:ty: $pattern:pat => $value:expr),* $(,)?) => {$(
        impl FromCell for $type {
            fn from_cell(cell: Cell) -> Option<Self> {
                if let $pattern = cell { Some($value) } else { None }
            }
        }
    )*};
}

from_cell! {
    i64: Cell::Int(value) => value,
    u32: Cell::Int(value) => value.try_into().ok()?,
    u64: Cell::Int(value) => value.try_into().ok()?,
    bool: Cell::Int(value) => value != 0,
    Money: Cell::Int(value) => Money::from_nanos(value),
    Timestamp: Cell::Int(value) => Timestamp::from_millis(value),
    String: Cell::Text(value) => value,
    Vec<u8>: Cell::Bytes(value) => value,
}

impl FromCell for Cell {
    fn from_cell(cell: Cell) -> Option<Self> {
        Some(cell)
    }
}

impl<T: FromCell> FromCell for Option<T> {
    fn from_cell(cell: Cell) -> Option<Self> {
        if matches!(cell, Cell::Null) { Some(None) } else { T::from_cell(cell).map(Some) }
    }
}
