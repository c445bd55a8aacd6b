//! Resident memory. Each sample needs a fresh process, as one that has freed memory would reuse it.

use std::time::Duration;

use anyhow::{Result, ensure};

use super::interleaved;
use crate::call::{Call, EventStream, get};
use crate::client::Connection;
use crate::load::{self, CONNECTIONS, SETTLING};
use crate::payload::{self, HELD, MIB};
use crate::proxy::{Kind, Proxy};
use crate::report::{Figure, Report, counted};
use crate::stage::Stage;

/// How long connections are left alone before they count as idle.
const IDLE: Duration = Duration::from_secs(1);

pub async fn idle(stage: &Stage, report: &mut Report) -> Result<()> {
    let mut figure = Figure::new("Memory per idle connection", "KiB");
    for &kind in interleaved(&stage.options.chosen(Kind::GENERAL), stage.options.fresh_rounds()) {
        // Fewer where a connection is large and slow to open.
        let count = stage.options.shrunk(match kind {
            Kind::Mitmproxy => 300,
            Kind::Squid => 1000,
            _ => 2000,
        });
        let proxy = Proxy::start(stage, kind).await?;
        figure.add(kind, proxy.blame(bytes_per_idle_connection(&proxy, count).await)? / 1024.0);
        proxy.finish().await?;
    }
    report.show(&figure);
    report.at_most(&figure, 32.0);
    Ok(())
}

async fn bytes_per_idle_connection(proxy: &Proxy, count: usize) -> Result<f64> {
    // What is allocated only once, such as the pool upstream, belongs to no connection.
    let _first = load::open(&proxy.route, &Call::Item, 2 * CONNECTIONS).await?;
    tokio::time::sleep(IDLE).await;
    let before = proxy.process.memory()?;
    let connections = load::open(&proxy.route, &Call::Item, count).await?;
    tokio::time::sleep(IDLE).await;
    let after = proxy.process.memory()?;
    ensure!(connections.iter().all(Connection::is_open), "idle connections were closed");
    Ok((after - before) / count as f64)
}

pub async fn streams(stage: &Stage, report: &mut Report) -> Result<()> {
    let count = stage.options.shrunk(5000);
    let mut figure = Figure::new(format!("Peak memory with {} open streams", counted(count)), "MiB");
    let kinds = stage.options.chosen(&[Kind::Tollgate, Kind::Nginx]);
    for &kind in interleaved(&kinds, stage.options.fresh_rounds()) {
        let proxy = Proxy::start(stage, kind).await?;
        proxy.blame(hold_streams(stage, &proxy, count).await)?;
        figure.add(kind, proxy.process.peak_memory()? / MIB as f64);
        proxy.finish().await?;
    }
    report.show(&figure);
    report.at_most(&figure, 400.0);
    Ok(())
}

/// No stream ends before all have had an event.
async fn hold_streams(stage: &Stage, proxy: &Proxy, count: usize) -> Result<()> {
    let request = payload::streamed_chat();
    let open = async |_| {
        let mut stream = EventStream::open(&proxy.route, request.clone(), HELD).await?;
        stream.next_delay().await?;
        Ok(stream)
    };
    let streams = load::several(0..count, &open).await?;
    let direct = stage.direct()?;
    get(&mut direct.connect(&direct.api).await?, "/v1/release").await?;
    load::several(streams, EventStream::finish).await?;
    tokio::time::sleep(SETTLING).await;
    Ok(())
}

/// Flat memory: a transfer twenty times as long may raise the peak by a fifth.
pub async fn transfer(stage: &Stage, report: &mut Report) -> Result<()> {
    let (short, long) = (stage.options.shrunk(256), stage.options.shrunk(5 * 1024));
    let download: fn(usize) -> Call = |mib| Call::Download { mib, text: false };
    for (direction, call) in [("download", download), ("upload", |mib| Call::Upload { mib })] {
        let proxy = Proxy::start(stage, Kind::Tollgate).await?;
        let peak_after = async |mib| {
            proxy.blame(call(mib).first(&proxy.route).await)?;
            let mut figure = Figure::new(format!("Peak memory in a {} MiB {direction}", counted(mib)), "MiB");
            figure.add(Kind::Tollgate, proxy.process.peak_memory()? / MIB as f64);
            anyhow::Ok(figure)
        };
        // The start may have needed more than a transfer does.
        proxy.process.forget_peak()?;
        let (base, figure) = (peak_after(short).await?, peak_after(long).await?);
        proxy.finish().await?;
        report.show(&base);
        report.show(&figure);
        report.against(&figure, 1.2, &base, &format!("that of {short} MiB"));
    }
    Ok(())
}
