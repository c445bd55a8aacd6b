//! Whether a call costs more in a Tollgate that has much to keep.

use anyhow::Result;

use super::cpu::WARM_UP;
use super::interleaved;
use crate::call::Call;
use crate::load::{self, CONNECTIONS, Until, cpu_per_call};
use crate::proxy::tollgate::{self, RULES};
use crate::proxy::{Kind, Proxy};
use crate::report::{Figure, Report, counted};
use crate::stage::Stage;

pub async fn run(stage: &Stage, report: &mut Report) -> Result<()> {
    let (runs, records) = (stage.options.shrunk(10_000), stage.options.shrunk(1_000_000));
    let cases = [
        ("in the small case".to_owned(), tollgate::start(stage, RULES).await?),
        ("with 1,000 rules".to_owned(), tollgate::start(stage, 1000).await?),
        (format!("with {} audit records", counted(records)), with_records(stage, records).await?),
        // Last, so that no run has long been unused when the rounds begin.
        (format!("with {} live runs", counted(runs)), with_runs(stage, runs).await?),
    ];
    let allowed = measure(stage, &cases, "CPU per allowed request", &Call::Item).await?;
    let metered = measure(stage, &cases, "CPU per metered call", &Call::small_chat()).await?;
    Proxy::finish_all(cases.map(|(_, proxy)| proxy).into()).await?;

    for [small, others @ ..] in [allowed, metered] {
        report.show(&small);
        for figure in others {
            report.show(&figure);
            report.against(&figure, 1.2, &small, "the small case");
        }
    }
    Ok(())
}

async fn with_runs(stage: &Stage, count: usize) -> Result<Proxy> {
    let mut proxy = tollgate::start(stage, RULES).await?;
    let tls = proxy.route.tls.clone();
    let added = proxy.tollgate()?.add_runs(&tls, count).await;
    proxy.blame(added)?;
    Ok(proxy)
}

/// Real requests write the records, so that the store is as use would leave it.
async fn with_records(stage: &Stage, count: usize) -> Result<Proxy> {
    let proxy = tollgate::start(stage, RULES).await?;
    let connections = proxy.blame(load::open(&proxy.route, &Call::Ping, CONNECTIONS).await)?;
    proxy.blame(load::repeat(connections, &Call::Ping, Until::CallsEach(count / CONNECTIONS)).await)?;
    Ok(proxy)
}

async fn measure(
    stage: &Stage,
    cases: &[(String, Proxy); 4],
    name: &str,
    call: &Call,
) -> Result<[Figure; 4]> {
    let mut figures = cases.each_ref().map(|(case, _)| Figure::new(format!("{name} {case}"), "µs"));
    for (_, proxy) in cases {
        proxy.blame(cpu_per_call(proxy, call, CONNECTIONS, WARM_UP).await)?;
    }
    for &case in interleaved(&[0, 1, 2, 3], stage.options.rounds.get()) {
        let (_, proxy) = &cases[case];
        let cpu = proxy.blame(cpu_per_call(proxy, call, CONNECTIONS, stage.options.seconds / 2).await)?;
        figures[case].add(Kind::Tollgate, cpu * 1e6);
    }
    Ok(figures)
}
