//! The sources of keys, other than variables and files.

pub mod command;
pub mod vault;
