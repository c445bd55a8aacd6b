//! Tollgate beside other proxies, end to end. `scripts/bench` runs this; docs/performance.md has the method.

mod call;
mod client;
mod database;
mod load;
mod machine;
mod options;
mod origin;
mod payload;
mod process;
mod proxy;
mod report;
mod scenario;
mod stage;
mod tls;

use std::env;
use std::path::Path;

use anyhow::Result;
use clap::Parser;

use options::Options;
use report::Report;
use stage::Stage;

// One thread, so that the client leaves a core to the proxy.
#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    if let Some(directory) = env::var_os(origin::DIRECTORY) {
        return origin::serve(Path::new(&directory)).await;
    }
    // `cargo test --all-targets` and a plain `cargo bench` come here too.
    let tools = env::var_os("TOLLGATE_BENCH_TOOLS").filter(|_| env::args().any(|arg| arg == "--bench"));
    let Some(tools) = tools else {
        eprintln!("The comparison of proxies is skipped: scripts/bench runs it.");
        return Ok(());
    };

    let stage = Stage::set(Options::parse(), tools.into()).await?;
    let mut report = Report::default();
    let outcome = scenario::run_chosen(&stage, &mut report).await;
    println!("{report}{}", machine::describe(&stage)?);
    outcome
}
