//! Finding runs and records.

mod console;
mod labels;
mod records;
mod runs;
