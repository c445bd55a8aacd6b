//! The scripts that Python and Node load before the agent's own code, for what no variable can do.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use anyhow::{Context, Result};
use regex::Regex;

use super::environment::OsVariables;
use crate::base::dir;
use crate::config::dotenv::pattern;
use crate::config::source::read_text;
use crate::tls::{self, PYTHON_HOOK};

/// Node 22 warns that its support for the proxy variables is experimental, in every process. `--disable-warning`
/// would keep Node 18 from starting.
const NODE_HOOK: (&str, &str) = (
    "quiet-proxy.cjs",
    r#"const emit = process.emit;
process.emit = function (name, warning) {
  return name === "warning" && warning && warning.code === "UNDICI-EHPA" ? false : emit.apply(this, arguments);
};
"#,
);

/// Of a directory that is searched for scripts.
const MAX_ENTRIES: usize = 256;
const MAX_SCRIPT: u64 = 256 << 10;

/// Each script's name and text. They go beside the CA's files.
pub const SCRIPTS: [(&str, &str); 2] = [PYTHON_HOOK, NODE_HOOK];

/// For an agent that is not isolated.
pub fn publish(directory: &Path) -> Result<()> {
    let written = SCRIPTS.iter().try_for_each(|(name, text)| tls::replace(&directory.join(name), text));
    written.with_context(|| format!("cannot write in {}", directory.display()))
}

pub fn add_variables(variables: &mut OsVariables, directory: &Path, command: &[OsString], is_isolated: bool) {
    // An isolated Python also runs the hook when it imports `ssl`, which is enough for nearly every library.
    let stays_unset =
        is_isolated && !variables.contains_key(OsStr::new("PYTHONPATH")) && has_default_python_path();
    if !stays_unset && let Ok(entry) = std::env::join_paths([directory]) {
        prepend(variables, "PYTHONPATH", entry, ":");
    }
    // Not always: some programs with Node packed into them fail on `--require`.
    if nodes(variables, command).any(|node| may_warn(&node)) {
        let script = directory.join(NODE_HOOK.0).to_string_lossy().replace('\\', r"\\").replace('"', "\\\"");
        prepend(variables, "NODE_OPTIONS", format!("--require \"{script}\"").into(), " ");
    }
}

/// Whether a Makefile or script here gives `PYTHONPATH` a default, which any value of ours would keep from applying.
fn has_default_python_path() -> bool {
    static DEFAULT: LazyLock<Regex> =
        LazyLock::new(|| pattern(r"\bPYTHONPATH\s*\?=|\$\{PYTHONPATH:?[-=][^}]|ifndef\s+PYTHONPATH\b"));
    let is_script = |path: &PathBuf| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        !name.contains('.') || name.ends_with(".sh") || name.ends_with(".mk")
    };
    let Ok(here) = std::env::current_dir() else { return false };
    let listings = [here.join("scripts"), here.join("bin"), here].into_iter().flat_map(std::fs::read_dir);
    let paths = listings.flat_map(|entries| entries.flatten().take(MAX_ENTRIES)).map(|entry| entry.path());
    let mut texts = paths.filter(is_script).filter_map(|path| dir::read(&path, MAX_SCRIPT).ok());
    texts.any(|text| {
        std::str::from_utf8(&text).is_ok_and(|text| text.contains("PYTHONPATH") && DEFAULT.is_match(text))
    })
}

fn prepend(variables: &mut OsVariables, name: &str, mut value: OsString, separator: &str) {
    if let Some(users) = variables.get(OsStr::new(name)).filter(|users| !users.is_empty()) {
        value.extend([separator.as_ref(), &**users]);
    }
    variables.insert(name.into(), value);
}

/// Those on `PATH`, and those that the command names.
fn nodes(variables: &OsVariables, command: &[OsString]) -> impl Iterator<Item = PathBuf> {
    let on_path = variables.get(OsStr::new("PATH")).into_iter().flat_map(std::env::split_paths);
    let named = command.iter().flat_map(|word| word.to_str()).flat_map(str::split_whitespace);
    let named =
        named.filter(|word| word.contains("/bin/")).map(|word| Path::new(word).with_file_name("node"));
    on_path.map(|directory| directory.join("node")).chain(named).filter_map(|path| path.canonicalize().ok())
}

/// Told from its header file, since running it could run the project's code. A version manager's shim has none.
fn may_warn(node: &Path) -> bool {
    let header = Some(node.with_file_name("../include/node/node_version.h")).filter(|path| path.is_file());
    header.and_then(|path| read_text(&path).ok()).is_none_or(|text| text.contains("NODE_MAJOR_VERSION 22\n"))
}
