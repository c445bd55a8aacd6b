//! The SQL, as typed operations on a [`Tx`](super::Tx).

pub mod lists;
pub mod report_cursor;
pub mod run_search;
