//! The commands that get a user started.

mod check;
mod doctor;
mod help;
mod init;
mod schema;
mod typed;

use std::path::PathBuf;

use crate::support::*;

/// The presets, the examples and the configs of the deployments.
fn shipped_configs() -> Vec<PathBuf> {
    fn below(path: PathBuf) -> Vec<PathBuf> {
        match path.read_dir() {
            Ok(entries) => entries.flat_map(|entry| below(entry.unwrap().path())).collect(),
            Err(_) => vec![path],
        }
    }
    let mut paths = ["config", "examples"].map(|directory| below(checkout().join(directory))).concat();
    paths.retain(|path| path.extension().is_some_and(|end| end == "toml"));
    assert!(paths.len() > 20);
    paths
}
