//! The command line.

use std::num::NonZeroUsize;
use std::time::Duration;

use clap::Parser;

use crate::proxy::Kind;
use crate::scenario::Scenario;

/// Measures Tollgate beside other proxies, and prints Markdown tables.
#[derive(Parser)]
#[command(bin_name = "scripts/bench")]
pub struct Options {
    /// What to measure; everything, if none is named
    pub scenarios: Vec<Scenario>,
    /// Leave out the other proxies
    #[arg(long, value_delimiter = ',', value_name = "PROXY,..")]
    pub only: Vec<Kind>,
    /// How often each figure is taken; at most 3 times where that needs a fresh process
    #[arg(long, default_value = "5")]
    pub rounds: NonZeroUsize,
    /// How long a round of load lasts; half as long in `latency`, `events` and `scale`
    #[arg(long, default_value = "1.5", value_parser = seconds)]
    pub seconds: Duration,
    /// Divide the counts and sizes of `idle`, `streams`, `transfer` and `scale` by this, for a quick try
    #[arg(long, default_value = "1", value_name = "N")]
    pub shrink: NonZeroUsize,
    /// Cargo passes this.
    #[arg(long, hide = true)]
    bench: bool,
}

impl Options {
    pub fn chosen(&self, kinds: &[Kind]) -> Vec<Kind> {
        let is_usual = |kind: &Kind| *kind != Kind::Earlier || earlier_binary().is_some();
        let is_chosen =
            |kind: &Kind| if self.only.is_empty() { is_usual(kind) } else { self.only.contains(kind) };
        kinds.iter().copied().filter(is_chosen).collect()
    }

    pub fn fresh_rounds(&self) -> usize {
        self.rounds.get().min(3)
    }

    pub fn shrunk(&self, count: usize) -> usize {
        count.div_ceil(self.shrink.get())
    }
}

pub fn earlier_binary() -> Option<std::ffi::OsString> {
    std::env::var_os("TOLLGATE_EARLIER_BIN").filter(|path| !path.is_empty())
}

fn seconds(text: &str) -> anyhow::Result<Duration> {
    Ok(Duration::try_from_secs_f64(text.parse()?)?)
}
