//! Keeping the checkpoints within their age and size.

use std::collections::HashSet;
use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;

use super::objects::Content;
use super::record::Record;
use super::snapshots::Snapshots;
use super::tree::Node;
use crate::base::crypto::Hash;

pub const KEPT_FOR_DAYS: u64 = 14;
const DAY: Duration = Duration::from_secs(24 * 3600);
const MAX_RECORDS: usize = 500;
const MAX_BYTES: u64 = 10 << 30;
/// Pruning reads every snapshot, so it waits for this many new bytes, or for a day.
const DUE_AFTER_BYTES: u64 = 512 << 20;

/// Notes how much has been added, and prunes if that is due and no other process has the store open.
pub fn after_adding(checkpoints: &Path, added: u64) -> Result<()> {
    let (counter, pruned) = (checkpoints.join("added"), checkpoints.join("pruned"));
    let earlier = fs::read_to_string(&counter).ok().and_then(|text| text.parse().ok());
    let total = added.saturating_add(earlier.unwrap_or(0));
    if added > 0 {
        fs::write(&counter, total.to_string())?;
    }
    let age = pruned.metadata().and_then(|found| found.modified()).ok().and_then(|at| at.elapsed().ok());
    if (total > DUE_AFTER_BYTES || age.is_none_or(|age| age > DAY))
        && let Some(store) = Snapshots::open_alone(checkpoints)?
    {
        prune(&store, MAX_BYTES)?;
        fs::write(counter, "0").and_then(|()| fs::write(pruned, ""))?;
    }
    Ok(())
}

/// The oldest go first. The newest record and those of runs that go on always stay.
pub(super) fn prune(store: &Snapshots, max_bytes: u64) -> Result<()> {
    let checkpoints = &store.directory;
    // A record that cannot be read may be a newer version's, and may need any object.
    Record::ids(checkpoints).iter().try_for_each(|id| Record::read(checkpoints, id).map(drop))?;
    let (mut kept, mut snapshots, mut bytes) = (HashSet::new(), HashSet::new(), 0);
    for (index, record) in Record::all(checkpoints).into_iter().enumerate() {
        let directory = Record::directory(checkpoints, &record.id);
        let must_stay = index == 0 || Record::lock(checkpoints, &record.id).is_err();
        let is_young = !record.started.after(DAY * KEPT_FOR_DAYS as u32).has_passed() && index < MAX_RECORDS;
        if must_stay || (is_young && bytes <= max_bytes) {
            let own = record.roots.iter().flat_map(|root| root.after.iter().chain([&root.before]));
            let own: Vec<_> = own.filter(|id| !snapshots.contains(*id)).cloned().collect();
            let mut needed = HashSet::new();
            for id in &own {
                needed.extend(&id.0);
                collect(store.load(id).ok().and_then(|it| it.tree).as_ref(), &mut needed);
            }
            bytes += size_below(&directory);
            bytes += needed.difference(&kept).map(|id| store.objects.size_of(id)).sum::<u64>();
            if must_stay || bytes <= max_bytes {
                kept.extend(needed);
                snapshots.extend(own);
                continue;
            }
        }
        fs::remove_dir_all(directory)?;
    }
    // A snapshot that names missing contents must not be built on.
    for entry in fs::read_dir(checkpoints.join("latest"))? {
        let path = entry?.path();
        if !postcard::from_bytes(&fs::read(&path)?).is_ok_and(|id: Content| snapshots.contains(&id)) {
            fs::remove_file(path)?;
        }
    }
    Ok(store.objects.keep_only(&kept)?)
}

fn collect(node: Option<&Node>, chunks: &mut HashSet<Hash>) {
    match node {
        Some(Node::File(file)) => chunks.extend(file.content.iter().flat_map(|content| &content.0)),
        Some(Node::Directory { entries, .. }) => entries.nodes().for_each(|it| collect(Some(it), chunks)),
        _ => {}
    }
}

fn size_below(directory: &Path) -> u64 {
    let size = |entry: fs::DirEntry| match entry.metadata() {
        Ok(found) if found.is_dir() => size_below(&entry.path()),
        found => found.map_or(0, |found| found.len()),
    };
    fs::read_dir(directory).into_iter().flatten().flatten().map(size).sum()
}
