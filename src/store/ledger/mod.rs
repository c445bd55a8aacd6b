//! The ledger's atomic steps. Every amount is booked for a run and for each of its ancestors.
//!
//! Those that every call makes are written twice: here statement by statement, which suits SQLite, and in
//! `migrations/postgres/002_ledger.sql` as functions, which PostgreSQL runs in one round trip. Tests hold both to one
//! model.

mod budgets;
mod claim;
mod count;
mod period;
mod queue;
mod settle;
pub mod share;

pub use self::budgets::Tightest;
pub use self::claim::{Claim, Claimed};
pub use self::count::OverLimit;
pub use self::period::{Cap, Holder, Period};
pub use self::settle::{Closing, OpenReservation, Settlement};
