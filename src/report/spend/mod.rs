//! Who spent what. Every amount that the ledger books has one audit record, and these reports are sums of those.

pub mod budgets;
pub mod csv;
pub mod query;
pub(super) mod rollup;
pub mod warning;

use std::time::Duration;

use crate::base::clock::Timestamp;

/// Stands for the names that did not fit in a table or a report.
pub const OTHER: &str = "(other)";

const DAY: Duration = Duration::from_secs(24 * 3600);
/// A report can begin or end within a day that began less than this long ago.
const EXACT_FOR: Duration = Duration::from_secs(8 * 24 * 3600);

fn before(time: Timestamp, span: Duration) -> Timestamp {
    Timestamp::from_millis(time.millis() - span.as_millis() as i64)
}
