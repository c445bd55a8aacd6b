//! Letting git switch the protected files that it tracks. A read-only mount would stop a checkout or a rebase halfway.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::layout::Layout;
use crate::base::dir::{self, Dir};
use crate::base::files::own_binary;
use crate::sandbox::git::Git;
use crate::sandbox::git::config::{Entry, MAX_CONFIG};
use crate::sandbox::git::private_config::PrivateConfig;
use crate::sandbox::guard::{Baseline, Content, Mirror, Scope, filter, held};
use crate::sandbox::names::before_it_was_set_aside;
use crate::sandbox::plan::Step;
use crate::sandbox::project::Project;

/// Notes the versions that earlier runs have left held, for the agent's git to find again.
pub fn find_held(
    repository: (&Project, &Git),
    protected: &[PathBuf],
    layout: &Layout,
    baseline: &mut Baseline,
) -> Result<()> {
    let mut held = held::find_earlier(repository, protected, &baseline.tracked)?;
    // A conflict comes from a file that was set aside, which may have secrets. All else comes from git.
    let is_covered_beside = |path: &Path| {
        let original = |other: &Path| {
            other.with_file_name(before_it_was_set_aside(other.file_name().unwrap_or_default()))
        };
        layout.steps().any(|(other, step)| is_cover(step) && original(other) == path)
    };
    held.retain(|path, content| {
        let is_conflict = matches!(content, Content::File(bytes, _) if filter::has_conflict(bytes));
        layout.may_cover(path) && !(is_conflict && is_covered_beside(path))
    });
    baseline.tracked.differing.extend(held.keys().cloned());
    baseline.tracked.held = held;
    Ok(())
}

/// Puts the filter into the config of the project's repository. `users_config` is that of the home directory.
pub fn add_filter(
    (project, git): (&Project, &Git),
    (configs, users_config): (&mut [PrivateConfig], &[Entry]),
    guarded: (&Scope, &Baseline),
    layout: &Layout,
    scratch: &Dir,
) -> Result<()> {
    let (own, binary) = (project.git_directories.last().map(|shared| shared.join("config")), own_binary()?);
    let config = configs.iter_mut().find(|config| Some(config.real()) == own.as_deref());
    let is_in_view = !layout.is_closed(&binary) && !layout.is_free(&binary);
    let (Some(config), Some(top), Some(binary)) =
        (config, &project.main, binary.to_str().filter(|_| is_in_view))
    else {
        return Ok(());
    };
    let names_a_file = config.text().to_ascii_lowercase().contains("attributesfile");
    let own_config =
        names_a_file.then(|| git.parse(config.text().as_bytes()).ok()).flatten().unwrap_or_default();
    let named = users_config.iter().chain(&own_config).rfind(|entry| entry.key == "core.attributesfile");
    let usual = || {
        let moved = std::env::var_os("XDG_CONFIG_HOME").filter(|it| !it.is_empty()).map(PathBuf::from);
        Some(moved.or_else(|| Some(std::env::home_dir()?.join(".config")))?.join("git/attributes"))
    };
    let is_shown = |real: &PathBuf| {
        layout.may_cover(real) && !layout.steps().any(|(path, step)| is_cover(step) && real.starts_with(path))
    };
    let file =
        named.map(|entry| entry.path_from(top)).or_else(usual).and_then(|path| path.canonicalize().ok());
    let attributes =
        file.filter(is_shown).and_then(|real| dir::read(&real, MAX_CONFIG).ok()).unwrap_or_default();
    Ok(config.append(&filter::install(scratch, guarded, project, (binary, &attributes))?, scratch)?)
}

fn is_cover(step: &Step) -> bool {
    matches!(step, Step::Replace(_) | Step::Empty | Step::Forbid)
}

/// `protected` has the paths that are read-only only because they run outside. It comes after all covers are known.
pub fn open_to_git(protected: &[PathBuf], layout: &mut Layout, baseline: &mut Baseline, scratch: &Dir) {
    for top in protected {
        let own: Vec<_> = layout.steps().filter(|(path, _)| path == top).map(|(_, step)| step).collect();
        if !own.contains(&&Step::ReadOnly)
            || own.iter().any(|step| !matches!(step, Step::ReadOnly | Step::Pin))
        {
            continue;
        }
        let tracked = &baseline.tracked;
        let is_tracked = tracked.at_head.keys().chain(&tracked.differing).any(|path| path.starts_with(top));
        let Ok(kind) = top.symlink_metadata().map(|found| found.file_type()) else { continue };
        if kind.is_dir() && is_tracked {
            // Claude Code would else make a worktree in the copy, which ends with the run.
            let closed = Some(top.join("worktrees")).filter(|it| top.ends_with(".claude") && !it.exists());
            let mirror = mounted_in(top, layout).and_then(|mut skipped| {
                skipped.extend(closed.as_ref().map(|_| "worktrees".into()));
                Mirror::new(top, scratch.make(top).ok()?, skipped, tracked).ok()
            });
            if let Some(mirror) = mirror.filter(|_| baseline.add_mounted(top).is_ok()) {
                closed.inspect(|path| layout.step(path, Step::Empty));
                layout.replace_read_only(top, Some(Step::Scratch));
                baseline.mirrors.push(mirror);
            }
        } else if kind.is_file() && is_tracked && baseline.watch(top).is_ok() {
            // A file cannot be mirrored: git replaces it, and a mount on it is in the way of that.
            layout.replace_read_only(top, None);
        }
    }
}

/// The paths in `top` on which the agent gets something else. None if a step there needs the real file.
fn mounted_in(top: &Path, layout: &Layout) -> Option<BTreeSet<PathBuf>> {
    let mut mounted = BTreeSet::<PathBuf>::new();
    for (path, step) in layout.steps().filter(|(path, _)| path != top) {
        match path.strip_prefix(top) {
            Err(_) => {}
            Ok(rest) if mounted.iter().any(|above| rest.starts_with(above)) => {}
            Ok(_) if matches!(step, Step::ReadOnly | Step::Pin) => return None,
            Ok(rest) => drop(mounted.insert(rest.to_owned())),
        }
    }
    Some(mounted)
}
