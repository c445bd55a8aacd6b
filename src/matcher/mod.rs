//! Matching requests against what rules and credentials name: host, path and name globs, and CEL conditions.

pub mod condition;
pub mod pattern;
pub mod scope;
