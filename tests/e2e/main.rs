//! End-to-end tests of the real binary. Those that need more than Rust are ignored here, and
//! `scripts/test-all` runs them.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod support;

mod access;
mod account;
mod admin_access;
mod admin_api;
mod approvals;
mod asking_less;
mod audit;
mod aws;
mod bad_input;
mod budget;
#[cfg(target_os = "linux")]
mod buffers;
mod ca;
mod cards;
mod clients;
mod compressed;
mod console;
mod containers;
mod credentials;
mod evasion;
mod faults;
mod finding;
mod frameworks;
mod fuzz_seeds;
mod grants;
mod guard;
mod install;
mod isolation;
mod keys;
mod layout;
mod leaks;
mod learning;
#[cfg(target_os = "linux")]
mod limits;
mod listener_tls;
mod manual;
mod marks;
mod mcp;
mod model_tools;
mod onboarding;
mod operations;
mod policy;
mod races;
mod readings;
mod reload;
mod remote_run;
mod replicas;
mod resends;
mod run;
mod runs;
mod scrubbing;
mod sdks;
mod secrecy;
mod shares;
mod shell_scripts;
mod sidecar;
mod slack;
mod spend;
mod spend_report;
mod stale;
mod streaming;
mod tcp;
mod terminal;
mod terminal_overlay;
mod tool_servers;
mod traffic;
mod tunnels;
mod undo;
mod upgrade;
mod upstream;
mod watched;
mod webhook;
