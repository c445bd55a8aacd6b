//! What is kept of one run, or of one undo: a directory named by its id, with a record of its snapshots.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::objects::Content;
use crate::base::clock::Timestamp;
use crate::base::files::make_private_directory;

/// The first byte of a record.
const FORMAT: u8 = 1;
const RUNS: &str = "runs";

#[derive(Serialize, Deserialize)]
pub struct Record {
    pub id: String,
    pub started: Timestamp,
    /// None while it runs, or if it was killed.
    pub ended: Option<Timestamp>,
    /// The main directory of the project, if the run had one.
    pub project: Option<OsString>,
    pub roots: Vec<Root>,
    /// Directories that no snapshot looks into.
    pub excluded: Vec<OsString>,
    /// Paths in the project, each with whether the agent could write there. The deepest one counts.
    pub writable: Vec<(OsString, bool)>,
    /// What the run wrote to that no snapshot holds.
    pub changed_bulk: Vec<OsString>,
}

/// A path that the agent could write to.
#[derive(Serialize, Deserialize)]
pub struct Root {
    pub path: OsString,
    pub before: Content,
    /// None until the run has ended in an orderly way.
    pub after: Option<Content>,
}

impl Record {
    pub fn directory(checkpoints: &Path, id: &str) -> PathBuf {
        checkpoints.join(RUNS).join(id)
    }

    pub fn write(&self, checkpoints: &Path) -> Result<()> {
        let directory = Self::directory(checkpoints, &self.id);
        let (draft, bytes) = (directory.join("draft"), postcard::to_extend(self, vec![FORMAT])?);
        make_private_directory(&directory)
            .and_then(|()| fs::write(&draft, bytes))
            .and_then(|()| fs::rename(&draft, directory.join("record")))
            .with_context(|| format!("cannot write in {}", directory.display()))
    }

    /// None if there is no such record.
    pub fn read(checkpoints: &Path, id: &str) -> Result<Option<Self>> {
        let is_id = id.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        let path = Self::directory(checkpoints, id).join("record");
        if !is_id || !path.exists() {
            return Ok(None);
        }
        let bytes = fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
        match bytes.split_first() {
            Some((&FORMAT, rest)) => postcard::from_bytes(rest).map(Some).map_err(anyhow::Error::from),
            Some(_) => bail!("the checkpoint of {id} is from a newer Tollgate; upgrade this one"),
            None => Err(anyhow::anyhow!("it is empty")),
        }
        .with_context(|| format!("{} is damaged", path.display()))
    }

    pub fn ids(checkpoints: &Path) -> Vec<String> {
        let entries = fs::read_dir(checkpoints.join(RUNS)).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().into_string().ok()).collect()
    }

    /// Those that can be read, the newest first.
    pub fn all(checkpoints: &Path) -> Vec<Self> {
        let read = |id: String| Self::read(checkpoints, &id).ok().flatten();
        let mut all: Vec<_> = Self::ids(checkpoints).into_iter().filter_map(read).collect();
        all.sort_by_key(|record| std::cmp::Reverse(record.started));
        all
    }

    /// Held for as long as the run lasts.
    pub fn lock(checkpoints: &Path, id: &str) -> Result<fs::File> {
        let directory = Self::directory(checkpoints, id);
        make_private_directory(&directory)?;
        let file = fs::File::create(directory.join("lock"))?;
        ensure!(
            file.try_lock().is_ok(),
            "{id} is still running; let it end, or use `tollgate runs stop {id}`"
        );
        Ok(file)
    }

    /// The other runs that could write to the same files at the same time.
    pub fn rivals(&self, checkpoints: &Path) -> Vec<Self> {
        let is_over_by = |run: &Self, time: Timestamp| match run.ended {
            Some(ended) => ended <= time,
            None => run.id != self.id && Self::lock(checkpoints, &run.id).is_ok(),
        };
        let meet = |a: &Root, b: &Root| {
            Path::new(&a.path).starts_with(&b.path) || Path::new(&b.path).starts_with(&a.path)
        };
        let mut all = Self::all(checkpoints);
        all.retain(|other| {
            other.id != self.id
                && other.roots.iter().any(|theirs| self.roots.iter().any(|ours| meet(ours, theirs)))
                && !is_over_by(other, self.started)
                && !is_over_by(self, other.started)
        });
        all
    }

    pub fn excluded(&self) -> Vec<PathBuf> {
        self.excluded.iter().map(PathBuf::from).collect()
    }

    pub fn agent_could_write(&self, path: &Path) -> bool {
        let nearest = self.writable.iter().rfind(|(above, _)| path.starts_with(above));
        nearest.is_none_or(|(_, is_writable)| *is_writable)
    }
}
