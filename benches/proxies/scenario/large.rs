//! Whether a model request costs no more than its size explains.

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result};
use bytes::Bytes;
use tokio::sync::Barrier;

use super::interleaved;
use crate::call::{Call, paused_chat};
use crate::load::{self, SETTLING};
use crate::payload::{self, MIB};
use crate::proxy::{Kind, Proxy};
use crate::report::{Figure, Report, median};
use crate::stage::Stage;

const MEGABYTES: [usize; 2] = [1, 10];
const TIMED_CALLS: usize = 9;
const TOGETHER: usize = 16;

pub async fn run(stage: &Stage, report: &mut Report) -> Result<()> {
    let mut times = MEGABYTES.map(|mb| Figure::new(format!("Time of a {mb} MB model request"), "ms"));
    let mut peaks =
        MEGABYTES.map(|mb| Figure::new(format!("Memory added by a {mb} MB model request"), "MiB"));
    for &size in interleaved(&[0, 1], stage.options.fresh_rounds()) {
        let proxy = Proxy::start(stage, Kind::Tollgate).await?;
        let body = payload::chat(MEGABYTES[size] * 1_000_000);
        peaks[size].add(Kind::Tollgate, proxy.blame(bytes_per_request(&proxy, &body).await)? / MIB as f64);
        times[size].add(Kind::Tollgate, proxy.blame(median_ms(&proxy, &Call::Chat(body)).await)?);
        proxy.finish().await?;
    }
    for [small, large] in [times, peaks] {
        report.show(&small);
        report.show(&large);
        report.against(&large, 11.0, &small, "that of 1 MB");
    }
    Ok(())
}

/// How far each of several requests that are in memory together raises the peak. One alone may fit in
/// memory that the allocator already has, and seem to cost nothing.
async fn bytes_per_request(proxy: &Proxy, body: &Bytes) -> Result<f64> {
    let connections = load::open(&proxy.route, &Call::small_chat(), TOGETHER).await?;
    tokio::time::sleep(SETTLING).await;
    proxy.process.forget_peak()?;
    let before = proxy.process.peak_memory()?;

    let barrier = Arc::new(Barrier::new(TOGETHER));
    let send = async |mut connection| {
        let barrier = barrier.clone();
        let all_sent = async move {
            barrier.wait().await;
            tokio::time::sleep(SETTLING).await;
        };
        paused_chat(&mut connection, body.clone(), all_sent).await
    };
    load::several(connections, &send).await?;
    Ok((proxy.process.peak_memory()? - before) / TOGETHER as f64)
}

async fn median_ms(proxy: &Proxy, call: &Call) -> Result<f64> {
    let mut connection = call.first(&proxy.route).await?;
    let mut times = Vec::new();
    for _ in 0..TIMED_CALLS {
        let started = Instant::now();
        call.make(&mut connection).await?;
        times.push(started.elapsed().as_secs_f64() * 1e3);
    }
    median(times).context("nothing was timed")
}
