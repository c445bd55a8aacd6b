//! Writing a checkpoint's files back.

use std::io::{self, ErrorKind};
use std::path::PathBuf;

use rustix::fs::Mode;

use super::objects::Objects;
use super::tree::Node;
use crate::base::dir::{Dir, Stamp};

pub struct Restore<'a> {
    pub path: PathBuf,
    pub present: Option<&'a Node>,
    pub wanted: Option<&'a Node>,
}

/// A directory must come before what is in it. Each result says whether the step was taken. It is not if later
/// work is in the way.
pub fn restore(objects: &Objects, steps: &[Restore<'_>]) -> Vec<io::Result<bool>> {
    let mut results: Vec<_> = steps.iter().rev().map(Restore::clear).collect();
    results.reverse();
    for (step, result) in steps.iter().zip(&mut results).filter(|(_, result)| matches!(result, Ok(true))) {
        *result = step.make(objects);
    }
    // Last, since a mode may close the directory.
    for (step, result) in steps.iter().zip(&mut results).rev() {
        if let (Some(Node::Directory { mode, .. }), Ok(true)) = (step.wanted, &result) {
            *result = step.in_parent(|parent, name| parent.set_mode(name, mode_from(*mode)).map(|()| true));
        }
    }
    results
}

impl Restore<'_> {
    /// Removes what is there, unless it will be replaced in one step.
    fn clear(&self) -> io::Result<bool> {
        let Some(present) = self.present else { return Ok(true) };
        self.in_parent(|parent, name| {
            if self.wanted.is_some_and(|wanted| wanted.is_directory() == present.is_directory()) {
                Ok(true)
            } else {
                Ok(is_as_seen(parent, name, Some(present)) && parent.remove(name).map(|()| true)?)
            }
        })
    }

    fn make(&self, objects: &Objects) -> io::Result<bool> {
        let Some(wanted) = self.wanted else { return Ok(true) };
        let present = self.present.filter(|present| present.is_directory() == wanted.is_directory());
        self.in_parent(|parent, name| {
            if !is_as_seen(parent, name, present) {
                return Ok(false);
            }
            match wanted {
                Node::Directory { .. } if present.is_none() => rustix::fs::mkdirat(parent, name, Mode::RWXU)?,
                Node::Link(target) => parent.link(name, target)?,
                Node::File(file) => {
                    let content = file.content.as_ref().ok_or(ErrorKind::InvalidData)?;
                    parent.replace(name, mode_from(file.mode), |to| objects.copy(content, to))?;
                }
                _ => {}
            }
            Ok(true)
        })
    }

    fn in_parent(&self, act: impl FnOnce(&Dir, &std::ffi::OsStr) -> io::Result<bool>) -> io::Result<bool> {
        let done = Dir::holding(&self.path).and_then(|(parent, name)| act(&parent.writable()?, name));
        done.or_else(|error| match error.kind() {
            ErrorKind::NotFound | ErrorKind::NotADirectory | ErrorKind::DirectoryNotEmpty => Ok(false),
            _ => Err(error),
        })
    }
}

/// A person may have taken a while to say yes, and what they have saved since is in no checkpoint.
fn is_as_seen(parent: &Dir, name: &std::ffi::OsStr, seen: Option<&Node>) -> bool {
    match (parent.stat(name), seen) {
        // Removing one hard link changes the stamp of the others, so the time of the last write decides.
        (Ok(found), Some(Node::File(file))) => {
            let now = Stamp::of(&found);
            (now.inode, now.size, now.written) == (file.stamp.inode, file.stamp.size, file.stamp.written)
        }
        (found, seen) => found.is_ok() == seen.is_some(),
    }
}

fn mode_from(bits: u32) -> Mode {
    Mode::from_raw_mode(bits as _)
}
