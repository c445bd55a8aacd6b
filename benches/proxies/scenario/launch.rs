//! The time to start and end an isolated agent, against that of bare namespaces.

use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result};

use crate::process::output_of;
use crate::proxy::Kind;
use crate::proxy::tollgate::{Install, RULES};
use crate::report::{Figure, Report, median};
use crate::stage::Stage;

const STARTS_PER_ROUND: usize = 9;

pub fn run(stage: &Stage, report: &mut Report) -> Result<()> {
    let mut isolated =
        Install::new(stage, RULES, 0)?.command(&["run", "--isolation", "required", "--", "true"]);
    isolated.current_dir(stage.subdirectory()?);
    let mut bare = Command::new("unshare");
    bare.args(["-Urnmpf", "true"]);
    // The first run makes the store and the CA.
    output_of(&mut isolated)?;

    let mut figure = Figure::new("`tollgate run -- true`, isolated", "ms");
    let mut base = Figure::new("`unshare -Urnmpf true`, for comparison", "ms");
    for _ in 0..stage.options.rounds.get() {
        figure.add(Kind::Tollgate, median_ms(&mut isolated)?);
        base.add(Kind::Tollgate, median_ms(&mut bare)?);
    }
    report.show(&figure);
    report.show(&base);
    // Ten times `unshare`, or 50 ms if that is more.
    if base.median(Kind::Tollgate).is_some_and(|ms| 10.0 * ms > 50.0) {
        report.against(&figure, 10.0, &base, "`unshare`");
    } else {
        report.at_most(&figure, 50.0);
    }
    Ok(())
}

fn median_ms(command: &mut Command) -> Result<f64> {
    let mut times = Vec::new();
    for _ in 0..STARTS_PER_ROUND {
        let started = Instant::now();
        output_of(command)?;
        times.push(started.elapsed().as_secs_f64() * 1e3);
    }
    median(times).context("nothing was timed")
}
