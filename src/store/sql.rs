//! The little that Tollgate asks of a database: statements with `?1` parameters over integers, text and bytes.

use super::{Result, StoreError};
use crate::base::clock::Timestamp;
use crate::base::money::Money;

pub trait Database: Send {
    /// Returns the number of rows changed.
    fn execute(&mut self, sql: &str, params: &[Param<'_>]) -> Result<u64>;
    /// As [`Self::execute`], but it may wait to share a round trip with the next call, which then reports
    /// its failure. That ends the transaction.
    fn defer(&mut self, sql: &str, params: &[Param<'_>]) -> Result<()>;
    /// While this is off, [`Self::defer`] waits for nothing, so a failure is its own and the transaction goes on.
    fn allow_deferring(&mut self, _is_allowed: bool) {}
    fn query(&mut self, sql: &str, params: &[Param<'_>]) -> Result<Vec<Row>>;
    /// Changes the schema.
    fn define(&mut self, definition: &Definition) -> Result<()>;
    /// Starts a transaction that sees one snapshot.
    fn begin_read(&mut self) -> Result<()>;
    /// Starts a transaction that excludes every other writer, in any process.
    fn begin_write(&mut self) -> Result<()>;
    fn commit(&mut self) -> Result<()>;
    fn roll_back(&mut self);
    /// Whether a commit that failed took effect all the same, because only its answer was lost.
    fn did_commit(&mut self) -> Result<bool>;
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

impl<T: ToParam> ToParam for Option<T> {
    fn to_param(&self) -> Param<'_> {
        self.as_ref().map_or(Param::Null, T::to_param)
    }
}

#[derive(Debug)]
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

impl<T: FromCell> FromCell for Option<T> {
    fn from_cell(cell: Cell) -> Option<Self> {
        if matches!(cell, Cell::Null) { Some(None) } else { T::from_cell(cell).map(Some) }
    }
}
