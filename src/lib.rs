//! The binary is the product. This library exists for its tests and benchmarks and promises nothing.
#![doc(hidden)]

pub mod account;
pub mod admin;
pub mod analysis;
pub mod approval;
pub mod audit;
pub mod base;
pub mod cli;
pub mod config;
pub mod control;
pub mod credential;
pub mod launch;
pub mod lifecycle;
pub mod matcher;
pub mod notify;
pub mod pin;
pub mod policy;
pub mod provider;
pub mod proxy;
pub mod quota;
pub mod report;
pub mod run;
pub mod sandbox;
pub mod spend;
pub mod store;
pub mod tls;
pub mod tool;
pub mod upstream;

/// Property tests try the same cases on every run.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(0x7011_6a7e);
    proptest::test_runner::Config { cases, rng_seed, failure_persistence: None, ..Default::default() }
}
