//! End-to-end tests of the real binary. Those that need more than Rust are ignored here, and
//! `scripts/test-all` runs them.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod support;
