//! The typed operations on each group of tables, as methods of [`super::Tx`].

pub mod account;
pub mod approvals;
pub mod arguments;
pub mod audit_index;
pub mod audit_pages;
pub mod budget_warnings;
mod exports;
pub mod grants;
pub mod lists;
mod mcp;
pub mod notices;
pub mod overdue;
pub mod pins;
mod policy;
pub mod report_cursor;
pub mod run_search;
pub mod runs;
mod secrets;
pub mod sessions;
pub mod spend_report;
pub mod tokens;
