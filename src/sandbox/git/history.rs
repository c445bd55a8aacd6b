//! What a repository's commits hold. Paths start at the top of its work tree.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};

use super::Git;

/// A commit's or a blob's, in hex.
pub type ObjectId = String;

pub struct Branch {
    /// As in `refs/heads/main` or `refs/remotes/origin/main`.
    pub name: String,
    pub tip: ObjectId,
}

/// A path that differs between two commits, with its blob in the second. None if that has no regular file there.
pub type Change = (PathBuf, Option<ObjectId>);

impl Git {
    /// Local and remote ones.
    pub fn branches(&self, top: &Path) -> Result<Vec<Branch>> {
        let words = ["for-each-ref", "--format=%(objectname) %(refname)", "refs/heads", "refs/remotes"];
        let branch = |line: &str| {
            line.split_once(' ').map(|(tip, name)| Branch { name: name.into(), tip: tip.into() })
        };
        Ok(String::from_utf8_lossy(&self.run(top, &words, &[])?).lines().filter_map(branch).collect())
    }

    /// The commit of every ref and of every worktree's HEAD.
    pub fn tips(&self, top: &Path) -> Result<BTreeSet<ObjectId>> {
        let output = self.run(top, &["rev-list", "--no-walk=unsorted", "--all"], &[])?;
        Ok(String::from_utf8_lossy(&output).lines().map(String::from).collect())
    }

    /// The newest `limit` commits that lead to one of `tips`, and to none of `known`.
    pub fn commits_since(
        &self,
        top: &Path,
        (tips, known): (&BTreeSet<ObjectId>, &BTreeSet<ObjectId>),
        limit: usize,
    ) -> Result<Vec<String>> {
        let (tips, known) =
            (tips.iter().map(|id| format!("{id}\n")), known.iter().map(|id| format!("^{id}\n")));
        let words = ["rev-list", "--ignore-missing", &format!("--max-count={limit}"), "--stdin"];
        let output = self.run(top, &words, String::from_iter(tips.chain(known)).as_bytes())?;
        Ok(String::from_utf8_lossy(&output).lines().map(String::from).collect())
    }

    /// Each of `pairs` is a commit, followed by the one to compare it with unless that is its parent.
    pub fn changes(&self, top: &Path, pairs: &[String], pathspecs: &[OsString]) -> Result<Vec<Change>> {
        if pairs.is_empty() || pathspecs.is_empty() {
            return Ok(Vec::new());
        }
        // For a merge, `-c` lists only what no parent has. It prints more columns, and the result's still comes last.
        let words = ["diff-tree", "--stdin", "--no-commit-id", "-r", "-c", "--raw", "--root", "-z", "--"];
        let words: Vec<_> = words.iter().map(OsString::from).chain(pathspecs.iter().cloned()).collect();
        self.raw_diff(top, &words, (pairs.join("\n") + "\n").as_bytes())
    }

    /// How the index differs from HEAD.
    pub fn staged_changes(&self, top: &Path, pathspecs: &[OsString]) -> Result<Vec<Change>> {
        let words = ["diff-index", "--cached", "--raw", "-z", "HEAD", "--"].map(OsString::from);
        self.raw_diff(top, &[&words, pathspecs].concat(), &[])
    }

    fn raw_diff(&self, top: &Path, words: &[OsString], input: &[u8]) -> Result<Vec<Change>> {
        let output = self.run(top, words, input)?;
        let fields: Vec<_> = output.split(|byte| *byte == 0).collect();
        let change = |pair: &[&[u8]]| {
            // The modes, then as many ids, then a status.
            let columns: Vec<_> = str::from_utf8(pair.first()?).ok()?.split(' ').collect();
            let (modes, ids) = columns.split_last()?.1.split_at(columns.len().saturating_sub(1) / 2);
            let blob = modes.last()?.starts_with("100").then(|| ids.last().map(|id| id.to_string()));
            Some((PathBuf::from(OsStr::from_bytes(pair.get(1)?)), blob.flatten()))
        };
        Ok(fields.chunks(2).filter_map(change).collect())
    }

    /// The regular files at and below these paths, with their blobs.
    pub fn files_at(
        &self,
        top: &Path,
        commit: &str,
        paths: &[OsString],
    ) -> Result<BTreeMap<PathBuf, ObjectId>> {
        let words = ["ls-tree", "-r", "-z", commit, "--"];
        let words: Vec<_> = words.iter().map(OsString::from).chain(paths.iter().cloned()).collect();
        let file = |line: &[u8]| {
            let (columns, path) = line.split_at(memchr::memchr(b'\t', line)?);
            let id = str::from_utf8(columns).ok().filter(|it| it.starts_with("100"))?.rsplit(' ').next()?;
            Some((PathBuf::from(OsStr::from_bytes(path.get(1..)?)), id.to_owned()))
        };
        Ok(self.run(top, &words, &[])?.split(|byte| *byte == 0).filter_map(file).collect())
    }

    pub fn head(&self, top: &Path) -> Result<ObjectId> {
        Ok(String::from_utf8_lossy(&self.run(top, &["rev-parse", "--verify", "HEAD"], &[])?).trim().into())
    }
}

/// The ids that git could give to a file with this content: by either hash, and with its line ends converted.
/// They are worked out here, since an agent can make the repository answer anything for an id.
pub fn blob_ids(content: &[u8]) -> Vec<ObjectId> {
    let converted =
        str::from_utf8(content).ok().filter(|it| it.contains('\r')).map(|it| it.replace("\r\n", "\n"));
    let ids = |content: &[u8]| {
        let object = [format!("blob {}\0", content.len()).as_bytes(), content].concat();
        [&SHA1_FOR_LEGACY_USE_ONLY, &SHA256].map(|hash| hex::encode(digest(hash, &object)))
    };
    [content].into_iter().chain(converted.as_ref().map(String::as_bytes)).flat_map(ids).collect()
}

/// Whether this is the blob as it stands, with no line end converted.
pub fn is_exactly(content: &[u8], id: &ObjectId) -> bool {
    blob_ids(content).iter().take(2).any(|own| own == id)
}

/// A pathspec that means this path and nothing else.
pub fn literally(path: &Path) -> OsString {
    OsString::from_iter([":(literal)".as_ref(), path.as_os_str()])
}
