//! The time that a proxy adds, at one connection.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::cpu::WARM_UP;
use super::interleaved;
use crate::call::{Call, EventStream};
use crate::client::Route;
use crate::payload;
use crate::proxy::{Kind, Proxy};
use crate::report::{Figure, Report, median};
use crate::stage::Stage;

/// About the rate at which the origin sends them.
const EVENTS_PER_SECOND: f64 = 300.0;

pub async fn requests(stage: &Stage, report: &mut Report) -> Result<()> {
    compare(stage, report, "Latency added to a request", time_requests).await
}

pub async fn events(stage: &Stage, report: &mut Report) -> Result<()> {
    compare(stage, report, "Latency added to an SSE event", time_events).await
}

/// A sample is the median through the proxy, less the median with no proxy just before.
async fn compare(
    stage: &Stage,
    report: &mut Report,
    name: &str,
    time: impl AsyncFn(&Route, Duration) -> Result<Vec<f64>>,
) -> Result<()> {
    let typical = async |route, duration| median(time(route, duration).await?).context("nothing was timed");
    let (direct, proxies) = (stage.direct()?, Proxy::start_chosen(stage, Kind::GENERAL).await?);
    for proxy in &proxies {
        proxy.blame(time(&proxy.route, WARM_UP).await)?;
    }
    let mut figure = Figure::new(name, "µs");
    for proxy in interleaved(&proxies, stage.options.rounds.get()) {
        let without = typical(&direct, stage.options.seconds / 4).await?;
        let with = proxy.blame(typical(&proxy.route, stage.options.seconds / 2).await)?;
        figure.add(proxy.kind, with - without);
    }
    Proxy::finish_all(proxies).await?;
    report.show(&figure);
    report.against_peer(&figure, 1.5, Kind::Nginx);
    Ok(())
}

async fn time_requests(route: &Route, duration: Duration) -> Result<Vec<f64>> {
    let mut connection = Call::Item.first(route).await?;
    let (end, mut times) = (Instant::now() + duration, Vec::new());
    while Instant::now() < end {
        let started = Instant::now();
        Call::Item.make(&mut connection).await?;
        times.push(started.elapsed().as_secs_f64() * 1e6);
    }
    Ok(times)
}

async fn time_events(route: &Route, duration: Duration) -> Result<Vec<f64>> {
    let count = (duration.as_secs_f64() * EVENTS_PER_SECOND) as usize;
    let mut stream = EventStream::open(route, payload::streamed_chat(), &count.to_string()).await?;
    let mut delays = Vec::new();
    for _ in 0..count {
        delays.push(stream.next_delay().await?);
    }
    stream.finish().await?;
    Ok(delays)
}
