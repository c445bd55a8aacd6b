//! Keeping Tollgate's own state, config, secrets and inputs from an agent whose project holds them.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use super::Scene;
use super::layout::{Access, Layout, Reason, Wishes};
use super::route::resolve;
use crate::base::files::{make_private_directory, own_binary};
use crate::config::Options;
use crate::config::secret::SecretSource;
use crate::sandbox::project::Project;

/// What is in the state and config directories.
#[rustfmt::skip]
const OWN_FILES: &[&str] = &[
    "tollgate.db", "tollgate.db-wal", "tollgate.db-shm", "store.key", "processes", "env-files", "checkpoints", "config.toml",
];

pub fn directories() -> Result<Vec<PathBuf>> {
    let [usual_config, usual_state] = Options::usual_directories();
    Ok([usual_config, usual_state, Some(Options::state_directory()?)].into_iter().flatten().collect())
}

pub fn wish(wishes: &mut Wishes, scene: &Scene<'_>, project: &Project) -> Result<()> {
    let in_use: Vec<_> = std::env::home_dir().iter().chain(&project.roots).map(|it| resolve(it)).collect();
    for own in directories()? {
        let real = resolve(&own);
        ensure!(
            !project.roots.contains(&real),
            "the agent could write to {}, which holds Tollgate's own state or config; start it in another directory",
            own.display()
        );
        if in_use.iter().any(|path| path.starts_with(&real)) {
            OWN_FILES.iter().for_each(|name| wishes.forbid(&own.join(name)));
            continue;
        }
        if project.holds(&real) {
            // Else the agent could make it, and write the policy of the next run.
            make_private_directory(&own).ok();
        }
        wishes.forbid(&own);
    }
    let config_file = scene.options.path.iter().filter(|path| path.is_file()).map(PathBuf::as_path);
    config_file
        .chain(scene.config.secrets().flat_map(SecretSource::files))
        .for_each(|path| wishes.forbid(path));
    scene.config.listener_tls().for_each(|(_, tls)| wishes.forbid(&tls.key_file));
    wishes.show(&own_binary()?, Access::Read, Reason::Needed);
    Ok(())
}

pub fn arrange(layout: &mut Layout, scene: &Scene<'_>) -> Result<()> {
    let (config, binary) = (scene.config, own_binary()?);
    for directory in config.secrets().flat_map(SecretSource::searched) {
        if layout.is_writable(&resolve(directory)) {
            // Else the agent could make it, and put a program of its own there for the next run.
            std::fs::create_dir_all(directory).ok();
        }
    }
    let certificates: Vec<_> = config.listener_tls().map(|(_, tls)| &tls.cert_file).collect();
    let files = config.upstream.ca_files.iter().chain(&config.spend.price_file).chain(certificates);
    let files = files.chain([&binary]).chain(scene.fixed.iter().filter(|path| path.is_file()));
    let roots = crate::upstream::roots::named_paths();
    let files = files.chain(&roots);
    let programs = config.secrets().flat_map(|source| [source.programs(), source.searched()].concat());
    for path in files.map(PathBuf::as_path).chain(programs).collect::<Vec<&Path>>() {
        layout.make_read_only(path);
    }
    Ok(())
}
