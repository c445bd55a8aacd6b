use std::collections::BTreeMap;

use proptest::prelude::*;

use super::caps;
use crate::base::clock::Timestamp;
use crate::base::money::Money;
use crate::config::Config;
use crate::run::Run;
use crate::run::create::{NewRun, create};
use crate::spend::ledger;
use crate::store::ledger::share::{Need, WaitPhase};
use crate::store::ledger::{Claim, Claimed, Period};
use crate::store::{Lock, Result, Store, Tx};

const CONFIG: &str = "
    profile = { capped = {}, free = {} }
    budget = [
        { owner = 'KIM', daily_usd = 30 },
        { owner = '*', daily_usd = 20, monthly_usd = 45 },
        { profile = 'capped', daily_usd = 25, monthly_usd = 60 },
    ]";
/// The same, for the model: the account, whether it is daily, and the dollars.
const CAPS: [(&str, bool, i64); 5] =
    [("kim", true, 30), ("lee", true, 20), ("lee", false, 45), ("capped", true, 25), ("capped", false, 60)];

#[derive(Clone, Debug)]
enum Step {
    /// By a new run, or by a new child of one that names the other profile.
    Claim {
        accounts: [&'static str; 2],
        is_child: bool,
        usd: i64,
    },
    Settle {
        which: usize,
        percent: Option<i64>,
    },
    Crash,
    Midnight {
        is_new_month: bool,
    },
}

fn step() -> impl Strategy<Value = Step> {
    let (owner, profile) =
        (prop::sample::select(&["kim", "lee"][..]), prop::sample::select(&["capped", "free"][..]));
    let claim = |(owner, profile, is_child, usd)| Step::Claim { accounts: [owner, profile], is_child, usd };
    let settle = |(which, percent)| Step::Settle { which, percent };
    prop_oneof![
        10 => (owner, profile, any::<bool>(), 1..12i64).prop_map(claim),
        8 => (0..64usize, prop::option::weighted(0.8, 0..=100i64)).prop_map(settle),
        1 => Just(Step::Crash),
        2 => prop::bool::weighted(0.2).prop_map(|is_new_month| Step::Midnight { is_new_month }),
    ]
}

fn start(
    tx: &mut Tx<'_>,
    config: &Config,
    owner: &str,
    profile: &str,
    parent: Option<String>,
) -> Result<Run> {
    let new = NewRun::under(config.profile(profile).unwrap(), owner.into(), parent);
    Ok(create(tx, NewRun { budget: Some(Money::from_usd(1000.0)), ..new })?.unwrap())
}

fn put_back(tx: &mut Tx<'_>, period: Period) -> Result<()> {
    tx.rename_period(&period.at(Timestamp::now()), &crate::base::crypto::new_id("past"))
}

/// Plays the steps against a plain model of the books, which must admit exactly the same calls.
fn play(tx: &mut Tx<'_>, config: &Config, steps: &[Step]) -> Result<Vec<String>> {
    const USD: i64 = 1_000_000_000;
    let (mut open, mut faults) = (Vec::<(String, [&str; 2], i64)>::new(), Vec::new());
    let mut spent = BTreeMap::<(&str, bool), i64>::new();
    for (index, step) in steps.iter().enumerate() {
        let mut charge = |accounts: [&'static str; 2], cost: i64| {
            for key in accounts.into_iter().flat_map(|account| [(account, true), (account, false)]) {
                *spent.entry(key).or_default() += cost;
            }
        };
        match *step {
            Step::Claim { accounts: accounts @ [owner, profile], is_child, usd } => {
                let mut run = start(tx, config, owner, profile, None)?;
                if is_child {
                    run = start(
                        tx,
                        config,
                        "other",
                        if profile == "free" { "capped" } else { "free" },
                        Some(run.id),
                    )?;
                }
                let fits = CAPS.iter().filter(|(account, ..)| accounts.contains(account)).all(
                    |&(account, daily, most)| {
                        let held: i64 = open
                            .iter()
                            .filter(|(_, of, _)| of.contains(&account))
                            .map(|(.., held)| held)
                            .sum();
                        spent.get(&(account, daily)).unwrap_or(&0) + held + usd * USD <= most * USD
                    },
                );
                let (need, caps) = (Need::exactly(Money::from_nanos(usd * USD)), caps(&config.budgets, &run));
                let (id, lineage, phase) = (run.id.clone(), run.lineage.clone(), WaitPhase::TimedOut);
                let (caps, record) = (caps.into(), "{}".into());
                match tx.claim(Claim { id, lineage, caps, need, phase, has_waited: false, record })? {
                    Claimed::Granted(amount) if fits && amount == need.full => {}
                    Claimed::Refused(_) if !fits => {}
                    other => faults.push(format!("step {index}: {other:?}, though `fits` is {fits}")),
                }
                open.extend(fits.then(|| (run.id.clone(), accounts, usd * USD)));
            }
            Step::Settle { which, percent } if !open.is_empty() => {
                let (id, accounts, held) = open.remove(which % open.len());
                let cost = percent.map(|percent| held * percent / 100);
                ledger::settle_late(tx, &id, cost.map(Money::from_nanos), None)?;
                charge(accounts, cost.unwrap_or(held));
            }
            Step::Settle { .. } => {}
            Step::Crash => {
                open.iter().try_for_each(|(id, ..)| ledger::settle_late(tx, id, None, None))?;
                open.drain(..).for_each(|(_, accounts, held)| charge(accounts, held));
            }
            Step::Midnight { is_new_month } => {
                for period in [Period::Day].into_iter().chain(is_new_month.then_some(Period::Month)) {
                    put_back(tx, period)?;
                }
                spent.retain(|(_, daily), _| !daily && !is_new_month);
            }
        }
    }
    open.iter().try_for_each(|(id, ..)| ledger::settle_late(tx, id, None, None))?;
    [Period::Day, Period::Month].into_iter().try_for_each(|period| put_back(tx, period))?;
    Ok(faults)
}

#[test]
fn a_call_is_admitted_exactly_if_it_fits_every_daily_and_monthly_budget() {
    let (state, runtime) = (tempfile::tempdir().unwrap(), tokio::runtime::Runtime::new().unwrap());
    let store = Store::open(state.path(), None).unwrap();
    let config = std::sync::Arc::new(Config::from_text(CONFIG).unwrap());
    proptest!(crate::seeded(60), |(steps in prop::collection::vec(step(), 1..80))| {
        let (config, day) = (config.clone(), Period::Day.at(Timestamp::now()));
        let faults = runtime.block_on(store.write(Lock::Nothing, move |tx| play(tx, &config, &steps))).unwrap();
        prop_assume!(day == Period::Day.at(Timestamp::now()));
        prop_assert_eq!(faults, Vec::<String>::new());
    });
}

#[test]
fn periods_turn_at_midnight_utc() {
    let names = |millis| [Period::Day, Period::Month].map(|period| period.at(Timestamp::from_millis(millis)));
    assert_eq!(names(1_709_251_199_999), ["2024-02-29", "2024-02"]);
    assert_eq!(names(1_709_251_200_000), ["2024-03-01", "2024-03"]);
}
