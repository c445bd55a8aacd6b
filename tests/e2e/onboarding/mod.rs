//! The commands that get a user started.

mod check;
mod doctor;
mod help;
mod init;
mod typed;

use std::path::PathBuf;

use crate::support::*;

/// The examples, and each preset.
fn shipped_configs() -> Vec<PathBuf> {
    let listed = |directory: &str| std::fs::read_dir(checkout().join(directory)).unwrap();
    let mut paths: Vec<_> = ["config/examples", "config/presets", "examples/demo"]
        .into_iter()
        .flat_map(listed)
        .map(|entry| entry.unwrap().path())
        .collect();
    paths.retain(|path| path.extension().is_some_and(|end| end == "toml"));
    assert!(paths.len() > 20);
    paths
}
