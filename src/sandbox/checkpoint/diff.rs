//! What a run did to its project, as a unified diff in git's format.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use serde::Serialize;
use similar::TextDiff;

use super::objects::{Content, Objects};
use super::tree::{Change, Node};
use super::{Checkpoints, is_gits_scratch, repository_of};
use crate::sandbox::names::{self, Format};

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

/// What has changed besides.
pub struct NotShown {
    /// In repositories, apart from their objects and logs.
    pub in_git: Vec<String>,
    pub bulk: Vec<String>,
}

/// Gives each file to `each`.
pub fn diff(
    checkpoints: &Checkpoints,
    id: &str,
    mut each: impl FnMut(FileDiff) -> Result<()>,
) -> Result<NotShown> {
    let (store, record, pairs) = checkpoints.load(id)?;
    let (main, mut in_git) = (record.project.clone().unwrap_or_default(), Vec::new());
    for pair in &pairs {
        let changes = pair.changes();
        // What the agent has written is no secret, but what was there before may be, also under a new name.
        let secret: HashSet<_> = changes
            .iter()
            .filter(|it| may_hold_secrets(&it.path))
            .filter_map(|it| content_of(it.old))
            .collect();
        for change in changes.iter().filter(|change| change.is_of_a_file()) {
            let is_secret =
                [change.old, change.new].into_iter().filter_map(content_of).any(|it| secret.contains(it))
                    || (may_hold_secrets(&change.path)
                        && !record.agent_could_write(&as_before(&pair.path_of(change))));
            let path = pair.path_of(change);
            let shown = path.strip_prefix(&main).unwrap_or(&path);
            match repository_of(&path) {
                None => each(file_diff(&store.objects, shown, change, is_secret)?)?,
                Some(git) if is_gits_scratch(&path, git) => {}
                Some(_) if path.iter().any(|part| part == "objects" || part == "logs") => {}
                Some(_) if path.extension().is_some_and(|end| end == "sample") => {}
                Some(_) => in_git.push(shown.display().to_string()),
            }
        }
    }
    let bulk =
        record.changed_bulk.iter().map(|path| Path::new(path).strip_prefix(&main).unwrap_or(path.as_ref()));
    Ok(NotShown { in_git, bulk: bulk.map(|path| path.display().to_string()).collect() })
}

fn may_hold_secrets(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default();
    let is_settings = path.iter().any(names::is_autorun) && Format::of_settings(name) == Format::Settings;
    Format::of_secret_file(name).is_some() || is_settings || name == "config"
}

fn as_before(path: &Path) -> PathBuf {
    path.with_file_name(names::before_it_was_set_aside(path.file_name().unwrap_or_default()))
}

fn content_of(node: Option<&Node>) -> Option<&Content> {
    let Some(Node::File(file)) = node else { return None };
    file.content.as_ref().filter(|content| !content.0.is_empty())
}

fn file_diff(objects: &Objects, path: &Path, change: &Change<'_>, is_secret: bool) -> Result<FileDiff> {
    let patch = |old, new| patch(objects, path, (old, new), is_secret);
    let [old, new] = [change.old, change.new].map(|node| node.filter(|node| !node.is_directory()));
    let is_link = |node: &Node| matches!(node, Node::Link(_));
    let patch = match old.zip(new) {
        // git knows no change from one to the other.
        Some((a, b)) if is_link(a) != is_link(b) => patch(old, None)? + &patch(None, new)?,
        _ => patch(old, new)?,
    };
    let change = match (old, new) {
        (None, _) => "added",
        (_, None) => "deleted",
        _ => "changed",
    };
    Ok(FileDiff { path: path.display().to_string(), change, patch })
}

fn patch(
    objects: &Objects,
    path: &Path,
    (old, new): (Option<&Node>, Option<&Node>),
    is_secret: bool,
) -> Result<String> {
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
    if is_secret {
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
