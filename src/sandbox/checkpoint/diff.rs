//! What a run did to its project, as a unified diff that `git apply` takes.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use serde::Serialize;
use similar::TextDiff;

use super::objects::Objects;
use super::tree::{Change, Node};
use super::{Checkpoints, is_gits_scratch, repository_of};
use crate::sandbox::names::Format;

const MAX_TEXT: u64 = 8 << 20;
/// Past this, the rest of a file is shown as replaced whole.
const COMPARE_FOR: Duration = Duration::from_secs(2);

#[derive(Serialize)]
pub struct FileDiff {
    /// From the project's main directory, or absolute if it is outside that.
    pub path: String,
    pub change: &'static str,
    pub patch: String,
}

/// Gives each file to `each`. Returns what changed in repositories, apart from their objects and logs.
pub fn diff(
    checkpoints: &Checkpoints,
    id: &str,
    mut each: impl FnMut(FileDiff) -> Result<()>,
) -> Result<Vec<String>> {
    let (store, record, pairs) = checkpoints.load(id)?;
    let (main, mut in_git) = (record.project.unwrap_or_default(), Vec::new());
    for pair in &pairs {
        for change in pair.changes().iter().filter(|change| change.is_of_a_file()) {
            let path = pair.path_of(change);
            let shown = path.strip_prefix(&main).unwrap_or(&path);
            match repository_of(&path) {
                None => each(file_diff(&store.objects, shown, change)?)?,
                Some(git) if is_gits_scratch(&path, git) => {}
                Some(_) if path.iter().any(|part| part == "objects" || part == "logs") => {}
                Some(_) if path.extension().is_some_and(|end| end == "sample") => {}
                Some(_) => in_git.push(shown.display().to_string()),
            }
        }
    }
    Ok(in_git)
}

fn file_diff(objects: &Objects, path: &Path, change: &Change<'_>) -> Result<FileDiff> {
    let [old, new] = [change.old, change.new].map(|node| node.filter(|node| !node.is_directory()));
    let is_link = |node: &Node| matches!(node, Node::Link(_));
    let patch = match old.zip(new) {
        // git knows no change from one to the other.
        Some((a, b)) if is_link(a) != is_link(b) => {
            patch(objects, path, old, None)? + &patch(objects, path, None, new)?
        }
        _ => patch(objects, path, old, new)?,
    };
    let change = match (old, new) {
        (None, _) => "added",
        (_, None) => "deleted",
        _ => "changed",
    };
    Ok(FileDiff { path: path.display().to_string(), change, patch })
}

fn patch(objects: &Objects, path: &Path, old: Option<&Node>, new: Option<&Node>) -> Result<String> {
    let (a, b) = (quoted("a", path), quoted("b", path));
    let mut patch = format!("diff --git {a} {b}\n");
    patch += &match (old.map(mode_of), new.map(mode_of)) {
        (None, Some(mode)) => format!("new file mode {mode:06o}\n"),
        (Some(mode), None) => format!("deleted file mode {mode:06o}\n"),
        (Some(old), Some(new)) if old != new => format!("old mode {old:06o}\nnew mode {new:06o}\n"),
        _ => String::new(),
    };
    if let (Some(Node::File(old)), Some(Node::File(new))) = (old, new)
        && old.content.is_some()
        && old.content == new.content
    {
        return Ok(patch);
    }
    let label = |node: Option<&Node>, name: String| node.map_or_else(|| "/dev/null".to_owned(), |_| name);
    let (a, b) = (label(old, a), label(new, b));
    // What the agent has written is no secret, but what was there before may be.
    if old.is_some() && path.file_name().and_then(Format::of_secret_file).is_some() {
        return Ok(patch + &format!("Files {a} and {b} differ, and may hold secrets\n"));
    }
    let Some((old, new)) = text_of(objects, old)?.zip(text_of(objects, new)?) else {
        return Ok(patch + &format!("Binary files {a} and {b} differ\n"));
    };
    let lines = TextDiff::configure().timeout(COMPARE_FOR).diff_lines(&old, &new);
    Ok(patch + &lines.unified_diff().header(&a, &b).to_string())
}

fn mode_of(node: &Node) -> u32 {
    match node {
        Node::File(file) => 0o100_000 | file.mode,
        Node::Link(_) => 0o120_000,
        _ => 0o100_644,
    }
}

/// None if it is not text, or too large to show.
fn text_of(objects: &Objects, node: Option<&Node>) -> Result<Option<String>> {
    let bytes = match node {
        None => Some(Vec::new()),
        Some(Node::Link(target)) => Some(target.as_encoded_bytes().to_vec()),
        Some(Node::File(file)) if file.stamp.size <= MAX_TEXT => {
            file.content.as_ref().map(|content| objects.get(content)).transpose()?
        }
        Some(_) => None,
    };
    Ok(bytes.filter(|bytes| !bytes.contains(&0)).and_then(|bytes| String::from_utf8(bytes).ok()))
}

/// As git writes a name, so that none can pass for a line of the diff.
fn quoted(side: &str, path: &Path) -> String {
    let bytes = path.strip_prefix("/").unwrap_or(path).as_os_str().as_encoded_bytes();
    let is_plain = |byte: &u8| byte.is_ascii_graphic() && !b"\"\\".contains(byte);
    let escape = |byte: &u8| match byte {
        _ if is_plain(byte) || *byte == b' ' => char::from(*byte).to_string(),
        _ => format!("\\{byte:03o}"),
    };
    let name: String = bytes.iter().map(escape).collect();
    if bytes.iter().all(is_plain) { format!("{side}/{name}") } else { format!("\"{side}/{name}\"") }
}
