//! Letting git switch the protected files that it tracks. A read-only mount would stop a checkout or a rebase halfway.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::layout::Layout;
use crate::base::dir::Dir;
use crate::sandbox::guard::{Baseline, Mirror};
use crate::sandbox::plan::Step;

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
        let differs = tracked.differing.iter().any(|path| path.starts_with(top));
        let may_be_fetched = tracked.has_remote && tracked.at_head.keys().any(|path| path.starts_with(top));
        let Ok(kind) = top.symlink_metadata().map(|found| found.file_type()) else { continue };
        if kind.is_dir() && (differs || may_be_fetched) {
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
        } else if kind.is_file() && differs && baseline.watch(top).is_ok() {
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
