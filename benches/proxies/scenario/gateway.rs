//! Replicas on a PostgreSQL that is 10 ms away: whether runs wait for each other, or for an operator.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures_util::future::try_join_all;
use serde_json::{Value, json};
use tokio::task::JoinSet;

use crate::call::{Call, EventStream};
use crate::client::Route;
use crate::database::Database;
use crate::payload::{self, HELD};
use crate::proxy::Kind;
use crate::proxy::replicas::Replicas;
use crate::report::{Figure, Report, counted, median};
use crate::stage::Stage;

const ROUND_TRIP: Duration = Duration::from_millis(10);
const RUNS: usize = 24;
const WAITERS: usize = 300;
const CONSOLES: usize = 4;

struct Gateway<'a> {
    stage: &'a Stage,
    database: &'a Database,
    replicas: Replicas,
}

/// Of runs that each make their next call as soon as the last is answered.
struct Load {
    per_second: Figure,
    latency: Figure,
    round_trips: Figure,
}

pub async fn run(stage: &Stage, report: &mut Report) -> Result<()> {
    let database = &Database::start(stage, ROUND_TRIP).await?;
    for (count, on) in [(3, "on three replicas"), (1, "on one replica")] {
        let gateway = Gateway { stage, database, replicas: Replicas::start(stage, database, count).await? };
        let alone = gateway.routes(1, json!({})).await?;
        let lone = gateway.load(&alone, &format!("one run {on}")).await?;
        let many =
            gateway.load(&gateway.routes(RUNS, json!({})).await?, &format!("{RUNS} runs {on}")).await?;
        let sharing = gateway.routes(RUNS, json!({"by": "shared"})).await?;
        let shared = gateway.load(&sharing, &format!("{RUNS} runs under one monthly budget {on}")).await?;
        [&lone.latency, &many.latency, &many.per_second, &shared.per_second]
            .into_iter()
            .for_each(|it| report.show(it));
        report.at_least(&many.per_second, 150.0, None);
        report.against(&many.latency, 3.0, &lone.latency, "a lone call");
        report.at_least(&shared.per_second, 0.5, Some((&many.per_second, "without it")));
        if count == 1 {
            gateway.round_trips(report, &lone, &many).await?;
            gateway.neighbours(report, &alone, &lone.latency).await?;
        }
    }
    Ok(())
}

impl Gateway<'_> {
    async fn routes(&self, count: usize, request: Value) -> Result<Vec<Route>> {
        let runs =
            try_join_all((0..count).map(|index| self.replicas.create_run(index, request.clone()))).await?;
        Ok(runs.into_iter().map(|(_, route)| route).collect())
    }

    async fn load(&self, routes: &[Route], of: &str) -> Result<Load> {
        let mut load = Load {
            per_second: Figure::new(format!("Metered calls, {of}"), "a second"),
            latency: Figure::new(format!("Median metered call, {of}"), "ms"),
            round_trips: Figure::new(format!("Round trips for a metered call, {of}"), "trips"),
        };
        let (call, options) = (Call::small_chat(), &self.stage.options);
        let mut connections = try_join_all(routes.iter().map(|route| call.first(route))).await?;
        for _ in 0..options.rounds.get() {
            let (began, trips) = (Instant::now(), self.database.round_trips());
            let calling = connections.iter_mut().map(async |connection| {
                let mut times = Vec::new();
                while began.elapsed() < options.seconds {
                    let at = Instant::now();
                    call.make(connection).await?;
                    times.push(at.elapsed().as_secs_f64() * 1e3);
                }
                anyhow::Ok(times)
            });
            let times = try_join_all(calling).await?.concat();
            let calls = times.len() as f64;
            load.per_second.add(Kind::Tollgate, calls / began.elapsed().as_secs_f64());
            load.round_trips.add(Kind::Tollgate, (self.database.round_trips() - trips) as f64 / calls);
            load.latency.add(Kind::Tollgate, median(times).context("no call was made")?);
        }
        Ok(load)
    }

    /// They include all that the replica does in the background.
    async fn round_trips(&self, report: &mut Report, lone: &Load, many: &Load) -> Result<()> {
        let mut children = Vec::new();
        for _ in 0..RUNS {
            let (parent, _) =
                self.replicas.create_run(0, json!({"profile": "limited", "by": "shared"})).await?;
            let child = json!({"profile": "limited", "parent": parent, "budget_usd": 1000});
            children.push(self.replicas.create_run(0, child).await?.1);
        }
        let with_all = "with period budgets and a rate limit";
        let lone_child = self.load(&children[..1], &format!("one child run {with_all}")).await?;
        let children = self.load(&children, &format!("{RUNS} child runs {with_all}")).await?;
        for load in [lone, many, &lone_child, &children] {
            report.show(&load.round_trips);
            report.at_most(&load.round_trips, 4.0);
        }
        Ok(())
    }

    async fn neighbours(&self, report: &mut Report, alone: &[Route], quiet: &Figure) -> Result<()> {
        let records = self.stage.options.shrunk(1_000_000);
        let beside = [
            self.beside_waiters(alone).await?,
            {
                self.routes(self.stage.options.shrunk(500), json!({})).await?;
                self.beside_reads(
                    alone,
                    "/v1/runs?limit=500",
                    &format!("{CONSOLES} consoles that list 500 runs"),
                )
                .await?
            },
            {
                // Copies of real records, numbered before the log's start so that its end stays as it was signed.
                let sql = format!(
                    "INSERT INTO audit_log SELECT -n, run, record, hash FROM generate_series(1, {records}) AS n,
                     (SELECT * FROM audit_log WHERE record LIKE '%cost_usd%' LIMIT 1) AS one; ANALYZE audit_log"
                );
                self.database.execute(self.stage, &sql)?;
                self.database.execute(self.stage, "CHECKPOINT")?;
                let what = format!("{CONSOLES} searches of {} records", counted(records));
                self.beside_reads(alone, "/v1/audit?search=in-no-record", &what).await?
            },
        ];
        for latency in &beside {
            report.show(latency);
            report.against(latency, 3.0, quiet, "a lone call");
        }
        Ok(())
    }

    async fn beside_waiters(&self, alone: &[Route]) -> Result<Figure> {
        // One call that stays open holds most of this budget.
        let (id, route) = self.replicas.create_run(0, json!({"budget_usd": 0.003})).await?;
        let _open = EventStream::open(&route, payload::streamed_chat(), HELD).await?;
        let (call, mut waiters) = (Call::small_chat(), JoinSet::new());
        for _ in 0..WAITERS {
            let (call, mut connection) = (call.clone(), call.connect(&route).await?);
            waiters.spawn(async move { call.make(&mut connection).await });
        }
        let load = self.load(alone, &format!("one run beside {WAITERS} calls that wait for money")).await?;
        let ended = waiters.try_join_next();
        ensure!(ended.is_none(), "a call did not wait: {ended:?}");
        self.replicas.at(0).admin(&format!("/v1/runs/{id}/stop"), Some(json!({}))).await?;
        Ok(load.latency)
    }

    /// Each reader asks again as soon as it has its answer.
    async fn beside_reads(&self, alone: &[Route], path: &str, what: &str) -> Result<Figure> {
        let read = async |_| -> Result<()> {
            loop {
                self.replicas.at(0).admin(path, None).await?;
            }
        };
        let of = format!("one run beside {what}");
        tokio::select! {
            load = self.load(alone, &of) => Ok(load?.latency),
            ended = try_join_all((0..CONSOLES).map(read)) => Err(ended.err().context("the readers have stopped")?),
        }
    }
}
