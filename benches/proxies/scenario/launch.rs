//! The time to start and end an isolated agent, against that of an earlier release, of Anthropic's sandbox-runtime
//! and of bare namespaces, and what a large project adds to it.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result};

use crate::payload::API_HOST;
use crate::process::output_of;
use crate::proxy::Kind;
use crate::proxy::tollgate::{Install, RULES};
use crate::report::{Figure, Report, counted, median};
use crate::stage::Stage;

const STARTS_PER_ROUND: usize = 9;
const LARGE: usize = 100_000;
const FILES_PER_DIRECTORY: usize = 20;

pub fn run(stage: &Stage, report: &mut Report) -> Result<()> {
    let arguments = ["run", "--isolation", "required", "--", "true"];
    let ready = |install: Install| -> Result<Command> {
        let mut command = install.command(&arguments);
        // The first run makes the store and the CA.
        output_of(command.current_dir(stage.subdirectory()?))?;
        Ok(command)
    };
    let mut isolated = ready(Install::new(stage, RULES, 0)?)?;
    let earlier = stage.earlier_tollgate.as_ref();
    let mut earlier = earlier.map(|binary| ready(Install::new(stage, RULES, 0)?.of(binary))).transpose()?;
    let mut peer = sandbox_runtime(stage)?;
    let mut bare = Command::new("unshare");
    bare.args(["-Urnmpf", "true"]);

    let mut figure = Figure::new("`tollgate run -- true`, isolated", "ms");
    let mut base = Figure::new("The same with the earlier release", "ms");
    let mut other = Figure::new("The same with sandbox-runtime", "ms");
    let mut floor = Figure::new("`unshare -Urnmpf true`, for comparison", "ms");
    for _ in 0..stage.options.rounds.get() {
        figure.add(Kind::Tollgate, median_ms(&mut isolated)?);
        if let Some(earlier) = &mut earlier {
            base.add(Kind::Tollgate, median_ms(earlier)?);
        }
        other.add(Kind::Tollgate, median_ms(&mut peer)?);
        floor.add(Kind::Tollgate, median_ms(&mut bare)?);
    }
    [&figure, &base, &other, &floor].into_iter().for_each(|it| report.show(it));
    if earlier.is_none() {
        eprintln!("  set TOLLGATE_EARLIER_BIN to compare that with an earlier release");
    }
    report.against(&figure, 2.0, &base, "the earlier release");
    report.against(&figure, 0.2, &other, "sandbox-runtime");
    in_a_large_project(stage, &mut isolated, report)
}

/// With one host allowed and the working directory writable. It makes no checkpoint and no record.
fn sandbox_runtime(stage: &Stage) -> Result<Command> {
    let settings = stage.directory().join("sandbox-runtime.json");
    let content = serde_json::json!({
        "network": { "allowedDomains": [API_HOST], "deniedDomains": [] },
        "filesystem": { "denyRead": [], "allowWrite": ["."], "denyWrite": [] },
    });
    std::fs::write(&settings, content.to_string())?;
    let own = ["runtimes/bin", "sandbox-programs/usr/bin"].map(|directory| stage.tools.join(directory));
    let path = std::env::join_paths(own.into_iter().chain(["/usr/bin".into(), "/bin".into()]))?;
    let mut command = stage.tool("sandbox-programs", "../sandbox-runtime/bin/srt");
    command.env("PATH", path).current_dir(stage.subdirectory()?).arg("--settings").arg(settings).arg("true");
    output_of(&mut command)?;
    Ok(command)
}

fn in_a_large_project(stage: &Stage, isolated: &mut Command, report: &mut Report) -> Result<()> {
    let (small, large) = (repository(stage, 10)?, repository(stage, LARGE)?);
    let mut status = git(&large, "status --porcelain");
    // The first run copies the project.
    output_of(isolated.current_dir(&large))?;
    output_of(&mut status)?;

    let mut added = Figure::new(format!("What an unchanged project of {} files adds", counted(LARGE)), "ms");
    let mut base = Figure::new("`git status` there, for comparison", "ms");
    for _ in 0..stage.options.rounds.get() {
        let usual = median_ms(isolated.current_dir(&small))?;
        added.add(Kind::Tollgate, median_ms(isolated.current_dir(&large))? - usual);
        base.add(Kind::Tollgate, median_ms(&mut status)?);
    }
    report.show(&added);
    report.show(&base);
    report.against(&added, 2.0, &base, "`git status`");
    Ok(())
}

/// With its objects in one pack, as after a clone.
fn repository(stage: &Stage, files: usize) -> Result<PathBuf> {
    let top = stage.subdirectory()?;
    for number in 0..files {
        let directory =
            top.join(format!("package-{}/module-{}", number / 1000, number / FILES_PER_DIRECTORY));
        std::fs::create_dir_all(&directory)?;
        std::fs::write(directory.join(format!("file-{number}.py")), format!("VALUE = {number}\n"))?;
    }
    for words in ["init -q", "-c core.bigFileThreshold=1 add -A", "-c gc.auto=0 commit -qm first", "gc -q"] {
        output_of(&mut git(&top, words))?;
    }
    Ok(top)
}

fn git(directory: &Path, words: &str) -> Command {
    let mut command = Command::new("git");
    command.args(["-c", "user.name=Bench", "-c", "user.email=bench@example.test"]).args(words.split(' '));
    command.current_dir(directory).env("GIT_CONFIG_GLOBAL", "/dev/null");
    command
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
