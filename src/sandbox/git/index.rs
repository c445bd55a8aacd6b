//! Changing what git's index remembers of a file on disk. The format is that of `gitformat-index(5)`.
//!
//! git itself is not asked to do it: to write an index it runs filters on files that the agent controls, and it has no
//! command that sets an entry's times.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};
use rustix::fs::{Mode, OFlags, Stat};

use super::history::ObjectId;
use crate::base::dir::{Dir, Stamp};

const MAX_INDEX: u64 = 128 << 20;
/// Of the entries that were asked for.
const MAX_CHOSEN: usize = 10_000;
const MAX_PATH: usize = 8192;
const HEADER: usize = 12;
const ASSUME_UNCHANGED: u16 = 0x8000;
const HAS_MORE_FLAGS: u16 = 0x4000;
const STAGE: u16 = 0x3000;
const NAME_LENGTH: u16 = 0x0fff;
/// Among the further flags.
const SKIP_WORKTREE: u16 = 0x4000;
/// In place of the device of a held version's entry, which git does not compare.
const HELD: u32 = u32::from_be_bytes(*b"held");
/// Caches that go by an entry's offset or state. git makes them again.
const OUTDATED_EXTENSIONS: [&[u8]; 3] = [b"EOIE", b"IEOT", b"FSMN"];

pub struct Index {
    found: Stat,
    parsed: Parsed,
}

/// The bytes of an index, and where its parts are.
pub struct Parsed {
    bytes: Vec<u8>,
    /// Whether most of its entries are in another file.
    is_split: bool,
    version: u32,
    id_length: usize,
    pub entries: Vec<Entry>,
    entries_end: usize,
    extensions: Vec<Range<usize>>,
}

pub struct Entry {
    /// From the top of the work tree.
    pub path: PathBuf,
    pub id: ObjectId,
    pub has_conflict: bool,
    pub is_executable: bool,
    pub is_link: bool,
    pub memory: Memory,
    flags: (u16, u16),
    whole: Range<usize>,
    name: Range<usize>,
}

/// What decides whether git looks into a file.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Memory {
    /// The two times, device, inode, mode, owner, group and size.
    stat: [u32; 10],
    pub flag: Option<Flag>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Flag {
    AssumeUnchanged,
    SkipWorktree,
}

impl Memory {
    /// With this, git takes that file for the entry's blob until the file changes.
    #[allow(clippy::unnecessary_cast, reason = "the types differ between systems")]
    pub fn of_file(self, found: &Stat) -> Self {
        let Stamp { size, inode, written, changed } = Stamp::of(found);
        let (device, owner, group) = (found.st_dev as u32, found.st_uid as u32, found.st_gid as u32);
        #[rustfmt::skip]
        let stat = [
            changed.0 as u32, changed.1, written.0 as u32, written.1, device, inode as u32, self.stat[6], owner, group, size as u32,
        ];
        Self { stat, ..self }
    }

    pub fn with(self, flag: Option<Flag>) -> Self {
        Self { flag, ..self }
    }

    pub fn has_size_of(self, found: &Stat) -> bool {
        self.stat[9] == self.of_file(found).stat[9]
    }

    /// With this, git reads the file to tell whether it has changed.
    pub fn forgotten(self) -> Self {
        Self { stat: [0, 0, 0, 0, 0, 0, self.stat[6], 0, 0, 0], flag: None }
    }

    /// With this, git overlooks the file on disk and refuses to overwrite it.
    pub fn held(self, flag: Flag) -> Self {
        Self { stat: [0, 0, 0, 0, HELD, 0, self.stat[6], 0, 0, 0], flag: Some(flag) }
    }

    pub fn is_held(self) -> bool {
        self.flag.is_some_and(|flag| self == self.held(flag))
    }
}

impl Index {
    /// Keeps the entries at and below `chosen`, which start at the top of the work tree. `join` turns the bytes of a
    /// split index into those of a whole one.
    pub fn read<'a>(
        git_directory: &Dir,
        chosen: impl IntoIterator<Item = &'a Path>,
        join: impl FnOnce(&[u8]) -> io::Result<Vec<u8>>,
    ) -> io::Result<Self> {
        let (file, mut bytes) = (git_directory.open_file("index".as_ref())?, Vec::new());
        let (found, chosen) = (rustix::fs::fstat(&file)?, Vec::from_iter(chosen));
        bytes.reserve(Stamp::of(&found).size.min(MAX_INDEX) as usize);
        file.take(MAX_INDEX).read_to_end(&mut bytes)?;
        let parsed = match Parsed::new(bytes, &chosen) {
            Some(split) if split.is_split => Parsed::new(join(&split.bytes)?, &chosen),
            parsed => parsed,
        };
        Ok(Self { parsed: parsed.filter(|it| !it.is_split).ok_or(ErrorKind::InvalidData)?, found })
    }

    pub fn entries(&self) -> &[Entry] {
        &self.parsed.entries
    }

    /// git looks into a file that was written in this second or later, whatever it remembers.
    pub fn written_at(&self) -> i64 {
        Stamp::of(&self.found).written.0
    }

    /// `changes` is in the order of the entries. It fails if git is using the index, or has since it was read.
    pub fn write(&self, git_directory: &Dir, changes: &[(&Entry, Memory)]) -> io::Result<()> {
        let bytes = self.parsed.changed(changes).ok_or_else(|| io::Error::other("its checksum is wrong"))?;
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let mode = Mode::from_raw_mode(self.found.st_mode & 0o666);
        let mut lock = File::from(rustix::fs::openat(git_directory, "index.lock", flags, mode)?);
        let mut commit = || {
            if Stamp::of(&git_directory.stat("index".as_ref())?) != Stamp::of(&self.found) {
                return Err(ErrorKind::ResourceBusy.into());
            }
            lock.write_all(&bytes)?;
            rustix::fs::fchmod(&lock, mode)?;
            // With a later time, git would overlook a file that changed just after the index was written.
            set_written_at(&lock, self.written_at())?;
            Ok(rustix::fs::renameat(git_directory, "index.lock", git_directory, "index")?)
        };
        commit().inspect_err(|_| git_directory.remove("index.lock".as_ref()).unwrap_or_default())
    }
}

impl Parsed {
    /// `chosen` is as for [`Index::read`].
    pub fn new(bytes: Vec<u8>, chosen: &[&Path]) -> Option<Self> {
        let mut starts = Vec::from_iter(chosen.iter().map(|it| [it.as_os_str().as_bytes(), b"/"].concat()));
        starts.sort();
        starts.dedup_by(|inner, outer| inner.starts_with(outer));
        // The file does not say which hash its repository uses.
        let parsed = [20, 32].into_iter().find_map(|id_length| parse(&bytes, id_length, &starts))?;
        Some(Self { bytes, ..parsed })
    }

    /// None if the index is damaged, which a new checksum would hide from git.
    pub fn changed(&self, changes: &[(&Entry, Memory)]) -> Option<Vec<u8>> {
        let Self { bytes, version, id_length, entries_end, extensions, .. } = self;
        let hash = if *id_length == 20 { &SHA1_FOR_LEGACY_USE_ONLY } else { &SHA256 };
        let (old, old_sum) = bytes.split_at(bytes.len() - id_length);
        // With `index.skipHash` it is all zeros.
        if old_sum.iter().any(|byte| *byte != 0) && digest(hash, old).as_ref() != old_sum {
            return None;
        }
        let skips = changes.iter().any(|(_, memory)| memory.flag == Some(Flag::SkipWorktree));
        let mut new = [&old[..4], &(*version).max(if skips { 3 } else { 2 }).to_be_bytes()].concat();
        let mut copied = new.len();
        for (entry, memory) in changes {
            new.extend(&old[copied..entry.whole.start]);
            let bit = |flag, bit| if memory.flag == Some(flag) { bit } else { 0 };
            let more = (entry.flags.1 & !SKIP_WORKTREE) | bit(Flag::SkipWorktree, SKIP_WORKTREE);
            let flags = (entry.flags.0 & !(ASSUME_UNCHANGED | HAS_MORE_FLAGS))
                | bit(Flag::AssumeUnchanged, ASSUME_UNCHANGED)
                | if more == 0 { 0 } else { HAS_MORE_FLAGS };
            let start = new.len();
            new.extend(memory.stat.iter().flat_map(|field| field.to_be_bytes()));
            new.extend(&old[entry.whole.start + 40..][..*id_length]);
            new.extend(flags.to_be_bytes());
            new.extend(more.to_be_bytes().into_iter().filter(|_| more != 0));
            new.extend(&old[entry.name.clone()]);
            new.resize(start + padded(new.len() - start, *version), 0);
            copied = entry.whole.end;
        }
        new.extend(&old[copied..*entries_end]);
        extensions.iter().for_each(|extension| new.extend(&old[extension.clone()]));
        let sum = digest(hash, &new);
        new.extend(sum.as_ref());
        Some(new)
    }
}

pub fn set_written_at(file: &File, seconds: i64) -> io::Result<()> {
    let since = std::time::Duration::from_secs(seconds.clamp(0, u32::MAX.into()).unsigned_abs());
    file.set_modified(std::time::UNIX_EPOCH + since)
}

/// An entry's length with the zeros that end its name.
fn padded(length: usize, version: u32) -> usize {
    if version == 4 { length + 1 } else { (length + 8) & !7 }
}

/// `starts` is sorted, and each of them ends with a slash. The caller adds the bytes to the result.
fn parse(bytes: &[u8], id_length: usize, starts: &[Vec<u8>]) -> Option<Parsed> {
    let bytes = bytes.get(..bytes.len().checked_sub(id_length)?).filter(|it| it.starts_with(b"DIRC"))?;
    let word = |at: usize| Some(u32::from_be_bytes(*bytes.get(at..)?.first_chunk()?));
    let half = |at: usize| Some(u16::from_be_bytes(*bytes.get(at..)?.first_chunk()?));
    let version = word(4).filter(|version| (2..=4).contains(version))?;
    let (mut entries, mut path, mut at) = (Vec::new(), Vec::new(), HEADER);
    for _ in 0..word(8)? {
        let flags = half(at + 40 + id_length)?;
        let has_more = flags & HAS_MORE_FLAGS != 0;
        let name = at + 42 + id_length + if has_more { 2 } else { 0 };
        // Version 4 starts a name with how much to drop from the end of the one before.
        let (dropped, text) = if version == 4 { variable_number(bytes, name)? } else { (path.len(), name) };
        let end = text + memchr::memchr(0, bytes.get(text..)?)?;
        path.truncate(path.len().checked_sub(dropped)?);
        path.extend_from_slice(&bytes[text..end]);
        if path.len() > MAX_PATH || path.len().min(NAME_LENGTH.into()) != usize::from(flags & NAME_LENGTH) {
            return None;
        }
        let whole = at..at + padded(end - at, version);
        path.push(b'/');
        let is_chosen = starts[..starts.partition_point(|start| *start <= path)]
            .last()
            .is_some_and(|it| path.starts_with(it));
        path.pop();
        let is_plain =
            || path.split(|byte| *byte == b'/').all(|part| !matches!(part, b"" | b"." | b".." | b".git"));
        if is_chosen && entries.len() < MAX_CHOSEN && is_plain() {
            let more = if has_more { half(name - 2)? } else { 0 };
            let stat: [u32; 10] = std::array::from_fn(|field| word(at + 4 * field).unwrap_or_default());
            let skip = (more & SKIP_WORKTREE != 0).then_some(Flag::SkipWorktree);
            let flag = skip.or((flags & ASSUME_UNCHANGED != 0).then_some(Flag::AssumeUnchanged));
            entries.push(Entry {
                path: OsStr::from_bytes(&path).into(),
                id: hex::encode(&bytes[at + 40..][..id_length]),
                has_conflict: flags & STAGE != 0,
                is_executable: stat[6] & 0o100 != 0,
                is_link: stat[6] & 0o170_000 == 0o120_000,
                memory: Memory { stat, flag },
                flags: (flags, more),
                whole: whole.clone(),
                name: name..end,
            });
        }
        at = whole.end;
    }
    let (entries_end, mut extensions, mut is_split) = (at, Vec::new(), false);
    while at < bytes.len() {
        let name = bytes.get(at..at + 4)?;
        is_split |= name == b"link";
        let end = (at + 8).checked_add(word(at + 4)? as usize)?;
        extensions.extend((!OUTDATED_EXTENSIONS.contains(&name)).then_some(at..end));
        at = end;
    }
    (at == bytes.len()).then_some(Parsed {
        bytes: Vec::new(),
        is_split,
        version,
        id_length,
        entries,
        entries_end,
        extensions,
    })
}

/// With where it ends.
fn variable_number(bytes: &[u8], start: usize) -> Option<(usize, usize)> {
    let mut number = 0;
    for (index, byte) in bytes.get(start..)?.iter().take(3).enumerate() {
        number += usize::from(byte & 0x7f);
        if byte & 0x80 == 0 {
            return Some((number, start + index + 1));
        }
        number = (number + 1) << 7;
    }
    None
}
