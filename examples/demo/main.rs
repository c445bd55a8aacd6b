//! `cargo run --example demo`: a scripted agent meets each of Tollgate's four controls.
//!
//! It needs no network and no key. This one program plays every part, by starting itself again: the
//! operator, with a mock GitHub and OpenAI on loopback; `tollgate`; and the agent. Under
//! `docker compose up`, the mocks and the agent each have a container.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod agent;
mod mocks;
#[allow(dead_code, unused_imports)]
#[path = "../../tests/e2e/support/net/mod.rs"]
mod net;
mod operator;

use std::process::ExitCode;

fn main() -> ExitCode {
    match std::env::args().nth(1).as_deref() {
        None => operator::main(),
        Some("agent") => agent::main(),
        Some("mocks") => mocks::main(),
        Some(_) => return tollgate::cli::main(),
    }
    ExitCode::SUCCESS
}
