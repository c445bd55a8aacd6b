//! Telling from its pack (gitformat-pack) whether a push only adds commits. The protocol has no flag for a force.
//!
//! git writes the commits first, so only the start of a pack is read. An id is a hash of the commit, so a pack cannot
//! lie about a commit's parents.

use std::collections::{HashMap, HashSet};
use std::io::Read;

use aws_lc_rs::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};
use flate2::bufread::ZlibDecoder;

use super::git::{self, Update};

/// How much of a push is read.
pub const MAX_READ: usize = 1 << 20;
/// For all of its commits together, unpacked.
pub const MAX_UNPACKED: usize = 4 << 20;
const MAX_COMMITS: usize = 4096;
/// Each takes a walk through the commits.
const MAX_UPDATES: usize = 64;

const COMMIT: u8 = 1;
const OFFSET_DELTA: u8 = 6;
const REF_DELTA: u8 = 7;

/// The refs that the push moves, and that its pack does not show to move forward. `start` is the start of its body,
/// or all of it if `is_whole`. None if its commands cannot be read.
pub fn rewritten(start: &[u8], is_whole: bool) -> Option<Vec<String>> {
    let (push, pack) = git::split(start).ok()??;
    let moved: Vec<_> = push.updates.iter().filter(|update| !update.creates() && !update.deletes()).collect();
    // Without a pack a server changes nothing.
    if moved.is_empty() || (is_whole && start.len() < git::MAX_COMMANDS && pack.len() < 12) {
        return Some(Vec::new());
    }
    let mut commits = Commits { is_sha256: moved[0].new.len() == 64, ..Commits::default() };
    if moved.len() <= MAX_UPDATES {
        commits.read(pack);
    }
    Some(
        moved
            .into_iter()
            .filter(|update| !commits.lead_back(update))
            .map(|update| update.name.clone())
            .collect(),
    )
}

#[derive(Default)]
struct Commits {
    is_sha256: bool,
    by_id: HashMap<String, Vec<u8>>,
    id_at: HashMap<usize, String>,
    unpacked: usize,
}

impl Commits {
    /// Stops at the first object that is no commit, or that cannot be read.
    fn read(&mut self, pack: &[u8]) -> Option<()> {
        let mut rest = pack.strip_prefix(b"PACK")?.get(8..)?;
        for _ in 0..MAX_COMMITS {
            let at = pack.len() - rest.len();
            let commit = self.next(&mut rest, at)?;
            self.unpacked += commit.len();
            let mut id = Context::new(if self.is_sha256 { &SHA256 } else { &SHA1_FOR_LEGACY_USE_ONLY });
            id.update(format!("commit {}\0", commit.len()).as_bytes());
            id.update(&commit);
            let id = hex::encode(id.finish());
            self.id_at.insert(at, id.clone());
            self.by_id.insert(id, commit);
        }
        None
    }

    fn next(&self, rest: &mut &[u8], at: usize) -> Option<Vec<u8>> {
        let kind = (rest.first()? >> 4) & 7;
        skip_number(rest)?;
        let base = match kind {
            COMMIT => None,
            OFFSET_DELTA => Some(self.by_id.get(self.id_at.get(&at.checked_sub(distance(rest)?)?)?)?),
            REF_DELTA => {
                Some(self.by_id.get(&hex::encode(rest.split_off(..if self.is_sha256 { 32 } else { 20 })?))?)
            }
            _ => return None,
        };
        let (room, mut content) = (MAX_UNPACKED.checked_sub(self.unpacked)?, Vec::new());
        // A delta is smaller than a commit, and what is not kept does not count against the room.
        let most = if base.is_some() { room.min(16 << 10) } else { room };
        ZlibDecoder::new(rest)
            .take(most as u64)
            .read_to_end(&mut content)
            .ok()
            .filter(|size| *size < most)?;
        match base {
            Some(base) => patched(base, &content, room),
            None => Some(content),
        }
    }

    /// Whether the ref's old commit is an ancestor of its new one. A tag is not meant to move at all.
    fn lead_back(&self, Update { old, new, name }: &Update) -> bool {
        let (mut waiting, mut seen) = (vec![new.as_str()], HashSet::new());
        while let Some(id) = waiting.pop() {
            if id == old {
                return !name.starts_with("refs/tags/");
            }
            if let Some(commit) = self.by_id.get(id).filter(|_| seen.insert(id)) {
                // As git reads them: only the lines right after the tree.
                let lines = commit.split(|byte| *byte == b'\n').skip(1);
                waiting
                    .extend(lines.map_while(|line| std::str::from_utf8(line.strip_prefix(b"parent ")?).ok()));
            }
        }
        false
    }
}

fn skip_number(rest: &mut &[u8]) -> Option<()> {
    while rest.split_off_first()? & 0x80 != 0 {}
    Some(())
}

/// How far before a delta its base is.
fn distance(rest: &mut &[u8]) -> Option<usize> {
    let mut distance = 0usize;
    loop {
        let byte = *rest.split_off_first()?;
        distance = distance.checked_add(usize::from(byte & 0x7f))?;
        if byte & 0x80 == 0 {
            return Some(distance);
        }
        distance = distance.checked_add(1)?.checked_mul(128)?;
    }
}

fn patched(base: &[u8], mut delta: &[u8], room: usize) -> Option<Vec<u8>> {
    // The sizes of the base and of the result.
    skip_number(&mut delta)?;
    skip_number(&mut delta)?;
    let mut result = Vec::new();
    while let Some(&instruction) = delta.split_off_first() {
        let part = if instruction & 0x80 == 0 {
            delta.split_off(..usize::from(instruction))?
        } else {
            // Its bits say which bytes of an offset and a size follow.
            let mut bytes = [0; 8];
            for bit in (0..7).filter(|bit| instruction & (1 << bit) != 0) {
                bytes[bit] = *delta.split_off_first()?;
            }
            let both = u64::from_le_bytes(bytes);
            let size = if both >> 32 == 0 { 0x10000 } else { (both >> 32) as usize };
            base.get(both as u32 as usize..)?.get(..size)?
        };
        if result.len() + part.len() > room {
            return None;
        }
        result.extend_from_slice(part);
    }
    Some(result)
}
