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
    let (item, chat) = (Call::Item, Call::small_chat());
    let time = async |route: &Route, duration| time_calls(&item, route, duration).await;
    let allowed = compare(stage, report, "Latency added to a request", Kind::GENERAL, time).await?;
    report.against_peer(&allowed, 1.3, Kind::Nginx);
    let time = async |route: &Route, duration| time_calls(&chat, route, duration).await;
    let metering = &[Kind::Tollgate, Kind::Nginx, Kind::Litellm];
    compare(stage, report, "Latency added to a metered call", metering, time).await.map(drop)
}

pub async fn events(stage: &Stage, report: &mut Report) -> Result<()> {
    let figure = compare(stage, report, "Latency added to an SSE event", Kind::GENERAL, time_events).await?;
    report.against_peer(&figure, 1.5, Kind::Nginx);
    Ok(())
}

/// A sample is the median through the proxy, less the median with no proxy just before.
async fn compare(
    stage: &Stage,
    report: &mut Report,
    name: &str,
    kinds: &[Kind],
    time: impl AsyncFn(&Route, Duration) -> Result<Vec<f64>>,
) -> Result<Figure> {
    let typical = async |route, duration| median(time(route, duration).await?).context("nothing was timed");
    let (direct, proxies) = (stage.direct()?, Proxy::start_chosen(stage, kinds).await?);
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
    Ok(figure)
}

async fn time_calls(call: &Call, route: &Route, duration: Duration) -> Result<Vec<f64>> {
    let mut connection = call.first(route).await?;
    let (end, mut times) = (Instant::now() + duration, Vec::new());
    while Instant::now() < end {
        let started = Instant::now();
        call.make(&mut connection).await?;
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
