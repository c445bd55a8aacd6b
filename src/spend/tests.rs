use std::collections::BTreeMap;

use proptest::prelude::*;

use super::ledger;
use crate::base::money::Money;
use crate::config::Config;
use crate::run::create::{NewRun, create};
use crate::run::status;
use crate::store::ledger::share::{Need, Room, Share, WaitPhase, share};
use crate::store::ledger::{Claim, Claimed};
use crate::store::{Lock, Result, Store, Tx};

fn nanos(amount: i64) -> Money {
    Money::from_nanos(amount)
}

#[test]
fn a_call_is_counted_lowered_or_made_to_wait() {
    use WaitPhase::{Early, Late, TimedOut};
    let grant = |amount| Share::Grant(nanos(amount));
    for (count_saves, free, unspent, phase, expected) in [
        (Some(9), 500, 500, Early, grant(500)),
        // Beside other calls it takes a part at once, even where all would fit.
        (None, 810, 900, Early, grant(110)),
        (None, 50, 900, Early, grant(50)),
        (None, 410, 410, Early, grant(110)),
        (Some(9), 410, 410, Early, grant(110)),
        (Some(30), 410, 410, Early, Share::Count),
        (Some(0), 49, 49, Early, Share::Count),
        (None, 49, 49, Early, grant(49)),
        // With half of the budget unspent, it never takes less than a comfortable limit beside other calls.
        (None, 30, 500, Late, Share::Wait),
        (None, 30, 500, TimedOut, Share::Refuse),
        (None, 30, 499, Early, Share::Wait),
        (None, 30, 499, Late, grant(20)),
        (None, 9, 20, Late, Share::Wait),
        (None, 9, 20, TimedOut, Share::Refuse),
        (None, 9, 9, Early, Share::Refuse),
    ] {
        let count_saves = count_saves.map(nanos);
        let need = Need { least: nanos(10), comfortable: nanos(50), full: nanos(500), count_saves };
        let room = Room { free: nanos(free), unspent: nanos(unspent) };
        assert_eq!(share(need, room, nanos(1000), phase), expected, "{count_saves:?} {room:?} {phase:?}");
    }
}

#[derive(Clone, Debug)]
enum Step {
    Claim {
        run: usize,
        least: i64,
        extra: i64,
        phase: WaitPhase,
    },
    /// Bills this share of the reservation, in percent; settling twice must change nothing.
    Settle {
        which: usize,
        percent: Option<i64>,
    },
    Crash,
}

fn step() -> impl Strategy<Value = Step> {
    let phase = prop::sample::select(vec![WaitPhase::Early, WaitPhase::Late, WaitPhase::TimedOut]);
    prop_oneof![
        8 => (0..3usize, 0..150i64, 0..600i64, phase).prop_map(|(run, least, extra, phase)| Step::Claim { run, least, extra, phase }),
        6 => (0..64usize, prop::option::weighted(0.9, 0..=100i64)).prop_map(|(which, percent)| Step::Settle { which, percent }),
        1 => Just(Step::Crash),
    ]
}

/// Plays the steps on a root, its child and its grandchild, against a plain model of the books.
fn play(tx: &mut Tx<'_>, steps: &[Step]) -> Result<Vec<String>> {
    const BUDGETS: [i64; 3] = [1000, 600, 300];
    let (config, mut runs) = (Config::from_text("").unwrap(), Vec::new());
    for budget in BUDGETS {
        let parent = runs.last().map(|run: &crate::run::Run| run.id.clone());
        let new = NewRun {
            budget: Some(nanos(budget)),
            ..NewRun::under(config.profile("default").unwrap(), "me".into(), parent)
        };
        runs.push(create(tx, new)?.unwrap());
    }
    let (mut open, mut granted, mut spent) = (BTreeMap::new(), Vec::new(), [0; 3]);
    let mut faults = Vec::new();
    for (index, step) in steps.iter().enumerate() {
        let mut charge = |run: usize, cost: i64| spent[..=run].iter_mut().for_each(|total| *total += cost);
        match *step {
            Step::Claim { run, least, extra, phase } => {
                let need = Need {
                    least: nanos(least),
                    comfortable: nanos(least + extra / 4),
                    full: nanos(least + extra),
                    count_saves: None,
                };
                let id = format!("{}-{index}", runs[0].id);
                let (lineage, caps, record) = (runs[run].lineage.clone(), [].into(), "{}".into());
                match tx.claim(Claim {
                    id: id.clone(),
                    lineage,
                    caps,
                    need,
                    phase,
                    has_waited: false,
                    record,
                })? {
                    Claimed::Granted(amount) => {
                        faults.extend(
                            (amount < need.least || amount > need.full)
                                .then(|| format!("granted {amount} for {need:?}")),
                        );
                        open.insert(id.clone(), (run, amount.nanos()));
                        granted.push(id);
                    }
                    _ => tx.leave_queue(&id)?,
                }
            }
            Step::Settle { which, percent } if !granted.is_empty() => {
                let id = &granted[which % granted.len()];
                let (run, amount) = open.remove(id).unwrap_or_default();
                let cost = percent.map(|percent| amount * percent / 100);
                ledger::settle_late(tx, id, cost.map(nanos), None)?;
                charge(run, cost.unwrap_or(amount));
            }
            Step::Settle { .. } => {}
            Step::Crash => {
                open.keys().try_for_each(|id| ledger::settle_late(tx, id, None, None))?;
                std::mem::take(&mut open).into_values().for_each(|(run, amount)| charge(run, amount));
            }
        }
        for (depth, run) in runs.iter().enumerate() {
            let books = status::show(tx, &run.id)?.unwrap();
            let reserved: i64 =
                open.values().filter(|(run, _)| *run >= depth).map(|(_, amount)| amount).sum();
            let agrees = (books.spent_usd, books.reserved_usd) == (nanos(spent[depth]), nanos(reserved));
            faults.extend(
                (!agrees || spent[depth] + reserved > BUDGETS[depth])
                    .then(|| format!("after step {index}: {books:?}")),
            );
        }
    }
    Ok(faults)
}

#[test]
fn no_order_of_calls_settlements_and_crashes_passes_a_budget() {
    let (state, runtime) = (tempfile::tempdir().unwrap(), tokio::runtime::Runtime::new().unwrap());
    let store = Store::open(state.path(), None).unwrap();
    proptest!(crate::seeded(100), |(steps in prop::collection::vec(step(), 1..60))| {
        let faults = runtime.block_on(store.write(Lock::Nothing, move |tx| play(tx, &steps))).unwrap();
        prop_assert_eq!(faults, Vec::<String>::new());
    });
}
