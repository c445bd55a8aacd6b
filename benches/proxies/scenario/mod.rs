//! What is measured. Each scenario states its own targets.

mod cpu;
mod gateway;
mod large;
mod latency;
mod launch;
mod memory;
mod scale;

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;

use crate::proxy::Kind;
use crate::report::Report;
use crate::stage::Stage;

/// Beyond its rounds of load, a scenario that takes this long has hung.
const PATIENCE: Duration = Duration::from_secs(900);

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Scenario {
    /// CPU per allowed request
    Allowed,
    /// CPU per metered call
    Metered,
    /// Latency added to a request and to a metered call, at one connection
    Latency,
    /// Latency added to an event of a model's stream
    Events,
    /// CPU per GiB downloaded
    Download,
    /// Memory per idle connection
    Idle,
    /// Memory with 5,000 open streams
    Streams,
    /// Memory during a transfer of 5 GiB
    Transfer,
    /// CPU with 1,000 rules, 10,000 live runs or a million audit records
    Scale,
    /// CPU with 20 keys to search for
    Keys,
    /// A model request of 10 MB against one of 1 MB
    Large,
    /// The time of `tollgate run -- true`
    Launch,
    /// Replicas on a PostgreSQL that is 10 ms away
    Gateway,
}

/// A scenario that fails reports nothing, and the others still run.
pub async fn run_chosen(stage: &Stage, report: &mut Report) -> Result<()> {
    let options = &stage.options;
    let chosen = if options.scenarios.is_empty() { Scenario::value_variants() } else { &options.scenarios };
    let patience = PATIENCE + options.seconds.mul_f64(10.0 * options.rounds.get() as f64);
    let mut failed = Vec::new();
    for scenario in chosen {
        eprintln!("{scenario:?}");
        let started = Instant::now();
        let outcome = tokio::time::timeout(patience, scenario.run(stage, report)).await;
        match outcome.context("it hung").flatten() {
            Ok(()) => eprintln!("  took {:.0?}", started.elapsed()),
            Err(error) => {
                eprintln!("  FAILED: {error:#}");
                failed.push(scenario);
            }
        }
    }
    ensure!(failed.is_empty(), "these scenarios failed: {failed:?}");
    Ok(())
}

impl Scenario {
    async fn run(self, stage: &Stage, report: &mut Report) -> Result<()> {
        match self {
            Self::Allowed => cpu::allowed(stage, report).await,
            Self::Metered => cpu::metered(stage, report).await,
            Self::Latency => latency::requests(stage, report).await,
            Self::Events => latency::events(stage, report).await,
            Self::Download => cpu::download(stage, report).await,
            Self::Idle => memory::idle(stage, report).await,
            Self::Streams => memory::streams(stage, report).await,
            // The rest are about Tollgate alone.
            _ if stage.options.chosen(&[Kind::Tollgate]).is_empty() => Ok(()),
            Self::Transfer => memory::transfer(stage, report).await,
            Self::Scale => scale::run(stage, report).await,
            Self::Keys => cpu::keys(stage, report).await,
            Self::Large => large::run(stage, report).await,
            Self::Gateway => gateway::run(stage, report).await,
            Self::Launch => launch::run(stage, report),
        }
    }
}

/// Every item once in each round. Each round starts one further on, so that none is always first.
fn interleaved<T>(items: &[T], rounds: usize) -> impl Iterator<Item = &T> {
    (0..rounds).flat_map(|round| items.iter().cycle().skip(round).take(items.len()))
}
