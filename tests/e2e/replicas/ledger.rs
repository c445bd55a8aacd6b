//! The ledger's functions in PostgreSQL, against the same steps in Rust on SQLite.

use std::sync::Arc;

use tollgate::base::money::Money;
use tollgate::config::Options;
use tollgate::run::Run;
use tollgate::run::create::{NewRun, create};
use tollgate::spend::ledger::top_up;
use tollgate::store::Store;
use tollgate::store::key::StoreKey;
use tollgate::store::ledger::share::{Need, WaitPhase};
use tollgate::store::ledger::{Cap, Claim, Claimed, Holder, Period, Settlement};
use tollgate::store::postgres::Address;

use super::model::Dice;
use super::*;

/// Two families of three under one owner. The child has a budget of its own, and the grandchild shares it.
async fn families(store: &Store, files: &Tollgate, owner: &str) -> Vec<Arc<Run>> {
    let config = Options { path: Some(files.path("tollgate.toml")), ..Options::default() }.load().unwrap();
    let mut runs: Vec<Arc<Run>> = Vec::new();
    for (index, budget) in [Some(3000), Some(1000), None].repeat(2).into_iter().enumerate() {
        let parent = runs.last().filter(|_| index % 3 > 0).map(|run| run.id.clone());
        let new = NewRun {
            budget: budget.map(Money::from_nanos),
            max_requests: Some(4 - index as u32 % 3),
            profile: owner.into(),
            ..NewRun::under(config.profile("default").unwrap(), owner.into(), parent)
        };
        runs.push(store.write(new.lock(), move |tx| create(tx, new)).await.unwrap().unwrap().into());
    }
    runs
}

/// Every answer of the ledger to a seeded sequence of steps, and the books after each, without the runs' ids.
async fn transcript(store: &Store, files: &Tollgate, seed: u64) -> Vec<String> {
    let (mut dice, owner) = (Dice(seed), format!("owner{seed}"));
    let runs = families(store, files, &owner).await;
    let cap = |holder, period, amount| Cap {
        holder,
        name: owner.clone(),
        period,
        amount: Money::from_nanos(amount),
    };
    let all = [cap(Holder::Owner, Period::Month, 4000), cap(Holder::Profile, Period::Month, 3500)];
    let caps: Arc<[Cap]> = all.into_iter().filter(|_| dice.below(2) == 0).collect();
    let (mut open, mut waiting, mut lines) = (Vec::new(), Vec::<Claim>::new(), Vec::new());
    for step in 0..120 {
        let run = runs[dice.below(6)].clone();
        let line = match dice.below(12) {
            0 => format!("{:?}", store.count_request(run.lineage.clone()).await.unwrap()),
            1 => {
                let id = run.id.clone();
                store
                    .write(run.lock(), move |tx| top_up(tx, &id, Money::from_nanos(200), "test"))
                    .await
                    .unwrap()
            }
            2..=4 if !open.is_empty() => {
                let (Claim { id, lineage, .. }, reserved): (_, Money) = open.remove(dice.below(open.len()));
                let cost = Money::from_nanos(reserved.nanos() * dice.below(110) as i64 / 100);
                store.settle(Settlement { id, lineage, reserved, cost, record: None });
                store.flush().await.unwrap();
                String::new()
            }
            choice => {
                let least = dice.below(120) as i64;
                let comfortable = least + (dice.below(3) * dice.below(150)) as i64;
                let [least, comfortable, full] =
                    [least, comfortable, comfortable + (dice.below(3) * dice.below(700)) as i64]
                        .map(Money::from_nanos);
                let count_saves = (dice.below(6) == 0).then(|| Money::from_nanos(dice.below(100) as i64));
                let fresh = Claim {
                    id: format!("call-{seed}-{step}"),
                    lineage: run.lineage.clone(),
                    caps: caps.clone(),
                    need: Need { least, comfortable, full, count_saves },
                    phase: WaitPhase::Early,
                    has_waited: false,
                    record: "{}".into(),
                };
                let mut claim = if choice < 8 && !waiting.is_empty() {
                    waiting.remove(dice.below(waiting.len()))
                } else {
                    fresh
                };
                claim.phase = [WaitPhase::Early, WaitPhase::Late, WaitPhase::TimedOut][dice.below(3)];
                let claimed = store.claim(claim.clone()).await.unwrap();
                match claimed {
                    Claimed::Granted(amount) => open.push((claim, amount)),
                    Claimed::Wait => waiting.push(claim),
                    _ => {}
                }
                format!("{claimed:?}")
            }
        };
        let caps = caps.clone();
        let books = store.read(move |tx| tx.budgets(&run.lineage, &caps)).await.unwrap();
        let named =
            |line: String, (index, run): (usize, &Arc<Run>)| line.replace(&run.id, &format!("run{index}"));
        lines.push(runs.iter().enumerate().fold(format!("{line}; {books:?}"), named));
    }
    lines
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn both_databases_give_the_same_answers_to_the_same_steps() {
    let (server, files) = (Postgres::new().await, Tollgate::on_sqlite(""));
    let key = StoreKey::read_or_make(&files.path("postgres.key")).unwrap();
    let postgres = Store::connect(Address::parse(&server.url()).unwrap(), key).await.unwrap();
    let (sqlite, mut all) = (Store::open(&files.path("state"), None).unwrap(), String::new());

    for seed in 1..=8 {
        let (expected, found) =
            tokio::join!(transcript(&sqlite, &files, seed), transcript(&postgres, &files, seed));
        for (step, (expected, found)) in expected.iter().zip(&found).enumerate() {
            assert_eq!(found, expected, "step {step} of seed {seed}");
        }
        all += &found.concat();
    }

    ["Granted", "Wait", "Count", "Refused", "Some(Requests"]
        .iter()
        .for_each(|answer| assert_contains(&all, answer));
}
