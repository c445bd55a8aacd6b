//! Keeping what the agent writes from running outside.
//!
//! Hooks, editor tasks and the like that exist are mounted read-only. A mount cannot forbid a name that is not there
//! yet, and a placeholder would show in `git status`. So a new one is renamed as soon as it is seen.
//!
//! git must still be able to switch the ones that it tracks between the user's own [`versions`]. For that the agent gets
//! a [`mirror`] of such a directory, and such a file is watched in place of being mounted. Any other version is [`held`]:
//! git has it, and the disk does not. A [`filter`] lets the agent's git work with that. After the run, the user
//! accepts or drops each such version in a [`review`].

mod baseline;
mod check;
#[cfg_attr(not(target_os = "linux"), path = "no_events.rs")]
mod events;
pub mod filter;
pub mod held;
mod mirror;
pub mod review;
mod scope;
mod unreviewed;
mod version_log;
mod versions;
mod work_tree;

use std::io::{PipeReader, PipeWriter};
use std::path::PathBuf;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use rustix::process::{Pid, Signal, kill_process};
use tokio_util::sync::CancellationToken;

pub use self::baseline::Baseline;
use self::check::Checker;
pub use self::check::Findings;
use self::events::Events;
use self::held::HeldVersions;
pub use self::mirror::{Content, Mirror};
pub use self::scope::Scope;
pub use self::version_log::VersionLog;
use super::git::Git;
use super::project::Project;
use super::survey::Survey;

/// A sweep finds what no event told of. In a large project they come less often, to use 2% of a core.
const SWEEP_EVERY: Duration = Duration::from_millis(250);
const REST_PER_WORK: u32 = 50;

pub struct Guard {
    thread: JoinHandle<(Checker, Result<()>)>,
    held: JoinHandle<HeldVersions>,
    /// Closing it ends the thread.
    stop: PipeWriter,
}

impl Guard {
    /// `init` is told when a covered file may have been replaced. `alarm` is set off if the run must end.
    pub fn start(
        (project, git): (Arc<Project>, Git),
        (survey, baseline, held): (Survey, Baseline, HeldVersions),
        init: Pid,
        alarm: CancellationToken,
    ) -> Result<Self> {
        let (stopped, stop) = std::io::pipe()?;
        let (tell, set_aside) = std::sync::mpsc::channel();
        let held = std::thread::Builder::new().name("held".into()).spawn(move || held.follow(&set_aside))?;
        let mut checker = Checker::new(project, git, survey, baseline, tell);
        let thread = std::thread::Builder::new().name("guard".into()).spawn(move || {
            let _alarm = alarm.drop_guard();
            let outcome = watch(&mut checker, &stopped, init);
            (checker, outcome)
        })?;
        Ok(Self { thread, held, stop })
    }

    /// Looks once more, now that the agent has gone. The error says why the guard could not do its work.
    pub fn finish(self) -> (Findings, Result<()>) {
        drop(self.stop);
        let Ok((mut checker, watched)) = self.thread.join() else {
            return (Findings::default(), Err(anyhow!("the guard has crashed")));
        };
        checker.agent_has_ended();
        let swept = checker.sweep().map(drop);
        checker.stop_telling();
        let Ok(mut held) = self.held.join() else {
            return (checker.into_findings(), Err(anyhow!("the guard has crashed")));
        };
        let kept = checker.keep_mirrored_changes(&held);
        checker.put_back_removed(&held);
        let mut findings = checker.into_findings();
        held.finish(&mut findings);
        (findings, watched.and(swept).and(kept))
    }
}

fn watch(checker: &mut Checker, stopped: &PipeReader, init: Pid) -> Result<()> {
    let mut events = Events::new();
    let mut listed: Vec<PathBuf> = checker.survey.directories().map(|(path, _)| path.clone()).collect();
    let mut next_sweep = Instant::now() + SWEEP_EVERY;
    loop {
        // What happened between listing a directory and watching it gave no event.
        let mut changed = events.watch(listed, &checker.survey);
        let patience =
            if changed.is_empty() { next_sweep.duration_since(Instant::now()) } else { Duration::ZERO };
        let Some(batch) = events.wait(stopped, patience)? else { return Ok(()) };
        if batch.iter().any(|event| checker.may_be_covered(event)) {
            kill_process(init, Signal::URG).ok();
        }
        for event in batch {
            if event.is_directory {
                checker.survey.forget(event.directory.join(&event.name));
            }
            if event.is_directory || checker.survey.cares_about(&event.directory, &event.name) {
                changed.push(event.directory);
            }
        }
        changed.sort();
        changed.dedup();
        listed = checker.look_at(changed)?;
        if Instant::now() >= next_sweep {
            let started = Instant::now();
            listed.extend(checker.sweep()?);
            next_sweep =
                Instant::now() + SWEEP_EVERY.max(started.elapsed() * REST_PER_WORK).min(SWEEP_EVERY * 40);
        }
    }
}

/// Something has happened to a name in a directory.
struct Event {
    directory: PathBuf,
    name: std::ffi::OsString,
    is_directory: bool,
}
