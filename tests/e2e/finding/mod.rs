//! Finding runs and records.

mod labels;
mod runs;
