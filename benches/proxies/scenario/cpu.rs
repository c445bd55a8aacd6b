//! CPU time under load, beside the peers.

use std::time::Duration;

use anyhow::Result;

use super::interleaved;
use crate::call::Call;
use crate::load::{CONNECTIONS, cpu_per_call};
use crate::proxy::{Kind, Proxy, tollgate};
use crate::report::{Figure, Report};
use crate::stage::Stage;

pub const WARM_UP: Duration = Duration::from_millis(300);
const FILE_MIB: usize = 32;

pub async fn allowed(stage: &Stage, report: &mut Report) -> Result<()> {
    let mut figure = Figure::new("CPU per allowed request", "µs");
    compare(stage, Kind::GENERAL, &Call::Item, CONNECTIONS, |kind, cpu| figure.add(kind, cpu * 1e6)).await?;
    report.show(&figure);
    report.against_peer(&figure, 1.3, Kind::Nginx);
    report.against_peer(&figure, 1.0, Kind::Earlier);
    report.against_peer(&figure, 0.5, Kind::Squid);
    Ok(())
}

pub async fn metered(stage: &Stage, report: &mut Report) -> Result<()> {
    let mut figure = Figure::new("CPU per metered call", "µs");
    let kinds = [Kind::Tollgate, Kind::Earlier, Kind::Nginx, Kind::Litellm];
    compare(stage, &kinds, &Call::small_chat(), CONNECTIONS, |kind, cpu| figure.add(kind, cpu * 1e6)).await?;
    report.show(&figure);
    report.against_peer(&figure, 4.0, Kind::Nginx);
    report.against_peer(&figure, 1.0, Kind::Earlier);
    report.against_peer(&figure, 0.05, Kind::Litellm);
    Ok(())
}

pub async fn download(stage: &Stage, report: &mut Report) -> Result<()> {
    let mut binary = Figure::new("CPU per GiB downloaded", "ms");
    let mut text = Figure::new("CPU per GiB of text downloaded", "ms");

    let call = Call::Download { mib: FILE_MIB, text: false };
    compare(stage, Kind::GENERAL, &call, 1, |kind, cpu| binary.add(kind, ms_per_gib(cpu))).await?;
    // Only a proxy that searches for keys can tell the difference.
    let call = Call::Download { mib: FILE_MIB, text: true };
    compare(stage, &[Kind::Tollgate, Kind::Nginx], &call, 1, |kind, cpu| text.add(kind, ms_per_gib(cpu)))
        .await?;

    for figure in [binary, text] {
        report.show(&figure);
        report.against_peer(&figure, 1.0, Kind::Nginx);
    }
    Ok(())
}

/// With more than a few keys, the search for them takes another way.
pub async fn keys(stage: &Stage, report: &mut Report) -> Result<()> {
    let mut proxies = vec![tollgate::start_with_keys(stage, 20).await?];
    proxies.extend(Proxy::start_chosen(stage, &[Kind::Nginx]).await?);
    let file = |text| Call::Download { mib: FILE_MIB, text };
    for (name, unit, call, connections, scale) in [
        ("allowed request", "µs", Call::Item, CONNECTIONS, 1e6),
        ("GiB downloaded", "ms", file(false), 1, ms_per_gib(1.0)),
        ("GiB of text downloaded", "ms", file(true), 1, ms_per_gib(1.0)),
    ] {
        let mut figure = Figure::new(format!("CPU per {name} with 20 keys"), unit);
        for proxy in interleaved(&proxies, stage.options.rounds.get()) {
            let cpu = cpu_per_call(proxy, &call, connections, stage.options.seconds / 2).await;
            figure.add(proxy.kind, proxy.blame(cpu)? * scale);
        }
        report.show(&figure);
        if matches!(call, Call::Download { .. }) {
            report.against_peer(&figure, 1.3, Kind::Nginx);
        }
    }
    Proxy::finish_all(proxies).await
}

fn ms_per_gib(seconds_per_file: f64) -> f64 {
    seconds_per_file * 1e3 * 1024.0 / FILE_MIB as f64
}

/// Hands each round's CPU seconds per call to `record`.
async fn compare(
    stage: &Stage,
    kinds: &[Kind],
    call: &Call,
    connections: usize,
    mut record: impl FnMut(Kind, f64),
) -> Result<()> {
    let proxies = Proxy::start_chosen(stage, kinds).await?;
    for proxy in &proxies {
        proxy.blame(cpu_per_call(proxy, call, connections, WARM_UP).await)?;
    }
    for proxy in interleaved(&proxies, stage.options.rounds.get()) {
        record(proxy.kind, proxy.blame(cpu_per_call(proxy, call, connections, stage.options.seconds).await)?);
    }
    Proxy::finish_all(proxies).await
}
