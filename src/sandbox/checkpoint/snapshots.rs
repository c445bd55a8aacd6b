//! Taking and loading snapshots: a tree, with the contents of its files in the object store.

use std::fs;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result, bail, ensure};
use rayon::prelude::*;

use super::objects::{Content, Objects, PutError};
use super::scan::{MAX_ENTRIES, Scan, Scope};
use super::tree::Node;
use crate::base::crypto::hash;
use crate::base::dir::Dir;
use crate::base::files::make_private_directory;
use crate::sandbox::parallel::in_parallel;

const MAX_BYTES: u64 = 4 << 30;
/// A checkpoint leaves this much of the disk free.
const SPARE_BYTES: u64 = 256 << 20;
/// From here on the wait is long enough to be explained.
const SLOW: Totals = Totals { files: 10_000, bytes: 256 << 20 };

#[derive(Clone)]
pub struct Snapshot {
    /// None if the root does not exist.
    pub tree: Option<Node>,
    pub id: Content,
}

/// The store of snapshots. While one is open, nothing is pruned.
pub struct Snapshots {
    pub objects: Objects,
    pub directory: PathBuf,
    added: AtomicU64,
    _lock: fs::File,
}

#[derive(Clone, Copy, Default)]
struct Totals {
    files: u64,
    bytes: u64,
}

impl Snapshots {
    pub fn open(directory: &Path) -> Result<Self> {
        let lock = Self::lock_file(directory)?;
        lock.lock_shared()?;
        Self::with_lock(directory, lock)
    }

    /// None while another process has the store open.
    pub fn open_alone(directory: &Path) -> Result<Option<Self>> {
        let lock = Self::lock_file(directory)?;
        lock.try_lock().is_ok().then(|| Self::with_lock(directory, lock)).transpose()
    }

    fn lock_file(directory: &Path) -> io::Result<fs::File> {
        make_private_directory(&directory.join("latest"))?;
        fs::File::create(directory.join("lock"))
    }

    fn with_lock(directory: &Path, lock: fs::File) -> Result<Self> {
        let objects = Objects::open(directory)?;
        Ok(Self { objects, directory: directory.to_owned(), added: AtomicU64::new(0), _lock: lock })
    }

    /// The bytes that this handle has added to the store.
    pub fn added(&self) -> u64 {
        self.added.load(Ordering::Relaxed)
    }

    pub fn load(&self, id: &Content) -> Result<Snapshot> {
        let tree = postcard::from_bytes(&self.objects.get(id)?).context("the checkpoint is damaged")?;
        Ok(Snapshot { tree, id: id.clone() })
    }

    /// A whole snapshot, or the reason why there is none.
    pub fn first(&self, root: &Path, excluded: &[PathBuf]) -> Result<Snapshot> {
        let latest = fs::read(self.latest(root)).ok().and_then(|id| postcard::from_bytes(&id).ok());
        let latest = latest.and_then(|id| self.load(&id).ok());
        // After the user has had git ignore what made it too large, only a fresh look finds that out.
        let afresh = |why| if latest.is_some() { self.whole(root, excluded, None) } else { Err(why) };
        self.whole(root, excluded, latest.as_ref()).or_else(afresh)
    }

    fn whole(&self, root: &Path, excluded: &[PathBuf], latest: Option<&Snapshot>) -> Result<Snapshot> {
        let scan = Scan::new(excluded, Scope::Fresh);
        let tree = in_parallel(|| scan.root(root, latest.and_then(|it| it.tree.as_ref())))??;
        ensure!(!scan.is_over_limit(), "it has over {MAX_ENTRIES} files that git does not ignore");
        let all = totals(tree.as_ref(), |_| true);
        ensure!(all.bytes <= MAX_BYTES, "it has over {} GiB that git does not ignore", MAX_BYTES >> 30);
        let new = totals(tree.as_ref(), |node| !node.is_saved());
        if new.bytes > self.room() {
            bail!("the disk that holds {} is nearly full", self.directory.display());
        }
        if new.files > SLOW.files || new.bytes > SLOW.bytes {
            tracing::info!(
                "taking a checkpoint of {} files; the next copies only what has changed",
                new.files
            );
        }
        self.save(root, tree, latest, u64::MAX)
    }

    /// A later state of the same root. However large that has grown, the earlier one can still be restored:
    /// the files that do not fit are noted without their content.
    pub fn next(&self, root: &Path, excluded: &[PathBuf], earlier: &Snapshot) -> Result<Snapshot> {
        let tree = in_parallel(|| Scan::new(excluded, Scope::AsEarlier).root(root, earlier.tree.as_ref()))??;
        let (new, room) = (totals(tree.as_ref(), |node| !node.is_saved()), self.room().min(MAX_BYTES));
        let largest = if new.bytes <= room { u64::MAX } else { room / new.files.max(1) };
        self.save(root, tree, Some(earlier), largest)
    }

    fn room(&self) -> u64 {
        self.objects.free_space().saturating_sub(SPARE_BYTES)
    }

    fn save(
        &self,
        root: &Path,
        mut tree: Option<Node>,
        earlier: Option<&Snapshot>,
        largest: u64,
    ) -> Result<Snapshot> {
        if let Some(node) = tree.as_mut().filter(|node| lacks_content(node)) {
            let (parent, name) = Dir::holding(root)?;
            in_parallel(|| self.fill(&parent, name, node, largest))?.context("cannot store a file")?;
        }
        if let Some(earlier) = earlier.filter(|earlier| earlier.tree == tree) {
            return Ok(Snapshot { tree, id: earlier.id.clone() });
        }
        let id = self.put(&postcard::to_stdvec(&tree)?[..])?.context("cannot store the list of files")?;
        fs::write(self.latest(root), postcard::to_stdvec(&id)?)?;
        Ok(Snapshot { tree, id })
    }

    fn fill(&self, parent: &Dir, name: &std::ffi::OsStr, node: &mut Node, largest: u64) -> io::Result<()> {
        match node {
            Node::File(file) if file.stamp.size <= largest => {
                // One that has gone, or that is another user's, stays without content.
                if let Ok(source) = parent.open_file(name) {
                    file.content = self.put(source.take(file.stamp.size))?;
                }
                Ok(())
            }
            Node::Directory { entries, .. } => {
                let Ok(directory) = parent.child(name) else { return Ok(()) };
                let lacking: Vec<_> = entries.iter_mut().filter(|(_, node)| lacks_content(node)).collect();
                lacking
                    .into_par_iter()
                    .try_for_each(|(name, node)| self.fill(&directory, name, node, largest))
            }
            _ => Ok(()),
        }
    }

    fn put(&self, source: impl Read) -> io::Result<Option<Content>> {
        match self.objects.put(source) {
            Ok((content, added)) => {
                self.added.fetch_add(added, Ordering::Relaxed);
                Ok(Some(content))
            }
            Err(PutError::Source) => Ok(None),
            Err(PutError::Store(error)) => Err(error),
        }
    }

    /// Names the newest snapshot of a root, whose stamps save reading the files again.
    fn latest(&self, root: &Path) -> PathBuf {
        self.directory.join("latest").join(hex::encode(hash([root.as_os_str().as_encoded_bytes()])))
    }
}

fn lacks_content(node: &Node) -> bool {
    match node {
        Node::File(file) => file.content.is_none(),
        Node::Directory { entries, .. } => entries.nodes().any(lacks_content),
        _ => false,
    }
}

fn totals(node: Option<&Node>, counts: fn(&Node) -> bool) -> Totals {
    match node {
        Some(node @ Node::File(file)) if counts(node) => Totals { files: 1, bytes: file.stamp.size },
        Some(Node::Directory { entries, .. }) => {
            entries.nodes().map(|node| totals(Some(node), counts)).fold(Totals::default(), |a, b| Totals {
                files: a.files + b.files,
                bytes: a.bytes.saturating_add(b.bytes),
            })
        }
        _ => Totals::default(),
    }
}
