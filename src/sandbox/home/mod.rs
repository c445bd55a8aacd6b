//! The home directory that an agent has in place of the user's. Each project has one, in the state directory.

mod agent_settings;
mod conversations;
mod furnish;
mod merge;
mod toolchains;

use std::collections::BTreeSet;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::Result;
use rustix::fs::FileType;

pub use self::furnish::Furnisher;
use super::leftovers::{self, Leftovers};
use super::plan::Step;
use super::project::Project;
use super::view::layout::{Over, Wishes, short_hash};
use super::view::route::resolve;
use crate::base::clock::Timestamp;
use crate::base::dir::{Dir, kind_of};
use crate::base::files::make_private_directory;
use crate::config::Options;

/// For a user whose home is `/`, or who has none.
const STAND_BY: &str = "/home/agent";
const MAX_RUNS_AT_ONCE: usize = 1024;

pub struct PrivateHome {
    /// Where the agent has it.
    path: PathBuf,
    store: PathBuf,
    /// The directories that last, as the agent has them and where they really are.
    places: Vec<(PathBuf, PathBuf)>,
    /// What Tollgate or a program keeps there, and so is no output of the agent's.
    settings: BTreeSet<PathBuf>,
    /// Two overlays must not share their changes, so runs at the same time have a slot each.
    slot: (usize, fs::File),
    /// Shared by all runs that use this home.
    lock: fs::File,
}

impl PrivateHome {
    pub fn open(project: &Project) -> Result<Self> {
        let owner = project.main.as_deref().unwrap_or("no-project".as_ref());
        let label = owner.file_name().unwrap_or_default().to_string_lossy();
        let label: String = label.chars().filter(|c| c.is_alphanumeric() || *c == '-').take(40).collect();
        let store = Options::state_directory()?.join("homes").join(format!("{label}-{}", short_hash(owner)));
        make_private_directory(&store.join("layers"))?;
        let store = store.canonicalize()?;
        let lock = fs::File::create(store.join("lock"))?;
        lock.lock_shared()?;
        let take_slot = |number: usize| {
            let file = fs::File::create(store.join(format!("layers/{number}.lock"))).ok()?;
            file.try_lock().is_ok().then_some((number, file))
        };
        let slot = (0..MAX_RUNS_AT_ONCE)
            .find_map(take_slot)
            .ok_or_else(|| io::Error::other("it has too many runs"))?;
        let users =
            std::env::home_dir().filter(|home| home.is_absolute() && resolve(home).parent().is_some());
        let path = users.filter(|home| home.is_dir() || !home.exists()).unwrap_or_else(|| STAND_BY.into());
        Ok(Self { path, store, places: Vec::new(), settings: BTreeSet::new(), slot, lock })
    }

    pub fn layers(&self) -> PathBuf {
        self.store.join("layers").join(self.slot.0.to_string())
    }

    /// Gives the agent a directory of its own at this path, which lasts.
    fn adopt(&mut self, wishes: &mut Wishes, path: &Path, over: Over) -> io::Result<()> {
        let inside = resolve(path);
        let relative = match inside.strip_prefix(resolve(&self.path)) {
            Ok(rest) => Path::new("home").join(rest),
            Err(_) => Path::new("elsewhere").join(short_hash(&inside)),
        };
        Dir::open(&self.store)?.make(&relative)?;
        let real = self.store.join(relative);
        wishes.make_private(
            path,
            Step::Show { source: real.clone().into(), is_writable: true, is_required: true },
            over,
        );
        self.places.push((inside, real));
        Ok(())
    }

    fn place_of<'a>(&'a self, path: &'a Path) -> Option<(&'a Path, &'a Path)> {
        let within =
            self.places.iter().filter_map(|(inside, real)| Some((&**real, path.strip_prefix(inside).ok()?)));
        within.min_by_key(|(_, rest)| rest.as_os_str().len())
    }

    /// The directory that the agent has at this path. It is made if it is missing.
    fn directory(&self, path: &Path) -> io::Result<Dir> {
        let (real, rest) = self.place_of(path).ok_or(io::ErrorKind::NotFound)?;
        Dir::open(real)?.make(rest)?.writable()
    }

    /// Returns what the agent has written there since the run began.
    pub fn finish(self, started: Timestamp, mount_points: &BTreeSet<PathBuf>) -> Leftovers {
        // Removing a mount point would take the mount from another run.
        if self.lock.unlock().is_ok() && self.lock.try_lock().is_ok() {
            mount_points.iter().rev().for_each(|path| self.remove_mount_point(path));
        }
        let (kept_in, skipped) = (self.store.join("home"), mount_points | &self.settings);
        let files =
            Dir::open(&kept_in).map(|top| leftovers::find(&top, &resolve(&self.path), started, &skipped));
        Leftovers { files: files.unwrap_or_default(), kept_in, ..Leftovers::default() }
    }

    /// With the directories above it, as far as they are empty.
    fn remove_mount_point(&self, path: &Path) {
        let Some((real, rest)) = self.place_of(path) else { return };
        for relative in rest.ancestors().filter(|relative| relative.parent().is_some()) {
            let removed = Dir::holding(&real.join(relative)).and_then(|(parent, name)| {
                let found = parent.stat(name)?;
                let has_content = kind_of(&found) == FileType::RegularFile && found.st_size > 0;
                if has_content { Err(io::ErrorKind::AlreadyExists.into()) } else { parent.remove(name) }
            });
            if removed.is_err() {
                return;
            }
        }
    }
}
