//! Whether a model request costs no more than its size explains.

use std::time::Instant;

use anyhow::{Context, Result};

use super::interleaved;
use crate::call::Call;
use crate::load::SETTLING;
use crate::payload::{self, MIB};
use crate::proxy::{Kind, Proxy};
use crate::report::{Figure, Report, median};
use crate::stage::Stage;

const MEGABYTES: [usize; 2] = [1, 10];
const TIMED_CALLS: usize = 9;

pub async fn run(stage: &Stage, report: &mut Report) -> Result<()> {
    let mut times = MEGABYTES.map(|mb| Figure::new(format!("Time of a {mb} MB model request"), "ms"));
    let mut peaks =
        MEGABYTES.map(|mb| Figure::new(format!("Memory added by a {mb} MB model request"), "MiB"));
    for &size in interleaved(&[0, 1], stage.options.fresh_rounds()) {
        let proxy = Proxy::start(stage, Kind::Tollgate).await?;
        let call = Call::Chat(payload::chat(MEGABYTES[size] * 1_000_000));
        let (seconds, bytes) = proxy.blame(measure(&proxy, &call).await)?;
        times[size].add(Kind::Tollgate, seconds * 1e3);
        peaks[size].add(Kind::Tollgate, bytes / MIB as f64);
        proxy.finish().await?;
    }
    for [small, large] in [times, peaks] {
        report.show(&small);
        report.show(&large);
        report.against(&large, 11.0, &small, "that of 1 MB");
    }
    Ok(())
}

/// The median time of the call, and how far the first one raises memory at its peak.
async fn measure(proxy: &Proxy, call: &Call) -> Result<(f64, f64)> {
    let mut connection = Call::small_chat().first(&proxy.route).await?;
    tokio::time::sleep(SETTLING).await;
    proxy.process.forget_peak()?;
    let before = proxy.process.peak_memory()?;
    call.make(&mut connection).await?;
    let added = proxy.process.peak_memory()? - before;

    let mut times = Vec::new();
    for _ in 0..TIMED_CALLS {
        let started = Instant::now();
        call.make(&mut connection).await?;
        times.push(started.elapsed().as_secs_f64());
    }
    Ok((median(times).context("nothing was timed")?, added))
}
