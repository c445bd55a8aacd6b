//! What an isolated agent sees of the files: all that its user sees, but for secrets and ways out.

mod command;
mod layout;
mod places;
mod route;
mod system;

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use self::layout::{Layout, Reason};
use super::env_files::CONFIRMED;
use super::environment::OsVariables;
use super::isolation::{Isolation, OWN_DIRECTORY, Plan, Step};
use crate::base::files::{make_private_directory, own_binary};
use crate::config::secret::{Cli, Login, SecretSource};
use crate::config::{Config, Options};
use crate::proxy::ca;
use crate::run::variables::TrustFiles;

/// What is in the state and config directories.
const OWN_FILES: [&str; 7] =
    ["tollgate.db", "tollgate.db-wal", "tollgate.db-shm", "store.key", "processes", CONFIRMED, "config.toml"];

pub struct Scene<'a> {
    pub options: &'a Options,
    pub config: &'a Config,
    pub isolation: Isolation,
    pub command: &'a [OsString],
    pub variables: OsVariables,
    /// The CA's certificate.
    pub certificate: &'a str,
    /// Files that the agent reads with another content.
    pub overlays: Vec<(PathBuf, String)>,
    /// Likewise, but found by name in directories that are not trusted. One may be a link to anything.
    pub env_files: Vec<(PathBuf, String)>,
    /// Files that the agent must not change.
    pub fixed: Vec<PathBuf>,
}

pub struct View {
    pub plan: Plan,
    /// The config is covered as a file, which lasts only until it is replaced.
    pub config_is_in_reach: bool,
}

pub fn trust_files() -> TrustFiles {
    TrustFiles::within(OWN_DIRECTORY.as_ref())
}

pub fn build(scene: Scene<'_>) -> Result<View> {
    let directory = std::env::current_dir().context("cannot find the working directory")?;
    let (mut layout, settings) = (Layout::default(), &scene.config.isolation);
    settings.expose.iter().for_each(|path| layout.expose(path));
    private_directories(&mut layout, &scene, &directory);
    system::devices(&mut layout);
    system::kernel(&mut layout);
    system::names(&mut layout);
    trust(&mut layout, scene.certificate);
    tollgate(&mut layout, &scene, &directory)?;
    user(&mut layout, &scene);
    scene.overlays.into_iter().for_each(|(path, text)| layout.replace(&path, text));
    layout.settle();
    scene.env_files.into_iter().for_each(|(path, text)| layout.replace_if_shown(&path, text));
    for name in ["TMPDIR", "XDG_RUNTIME_DIR"] {
        let named =
            scene.variables.get(OsStr::new(name)).and_then(|path| Path::new(path).canonicalize().ok());
        if let Some(path) = named.filter(|path| layout.is_private(path)) {
            layout.step(&path, Step::Directory);
        }
    }
    let config_is_in_reach = scene.options.path.as_ref().is_some_and(|path| layout.shows_directory_of(path));
    let (command, variables) = (scene.command.to_vec(), scene.variables.into_iter().collect());
    Ok(View {
        plan: Plan { directory: directory.into(), command, variables, ..layout.into_plan() },
        config_is_in_reach,
    })
}

fn private_directories(layout: &mut Layout, scene: &Scene<'_>, directory: &Path) {
    let kept: Vec<_> = [directory.to_owned()].into_iter().chain(std::env::home_dir()).collect();
    let runtime = scene.options.env.get("XDG_RUNTIME_DIR").filter(|path| path.starts_with('/'));
    for path in places::PRIVATE.into_iter().chain(runtime).map(Path::new) {
        if path.ends_with("tmp") && kept.iter().any(|kept| kept == path) {
            tracing::warn!(
                "the agent works in {}, so it shares that with your other programs",
                path.display()
            );
        } else {
            layout.make_private(path);
        }
    }
    kept.iter().for_each(|path| layout.show(path, Reason::Named));
    let needed = command::needs(scene.command, &scene.variables);
    for path in needed.iter().map(PathBuf::as_path).chain(places::SYSTEM.map(Path::new)) {
        layout.show(path, Reason::Needed);
    }
    system::bound_sockets().iter().for_each(|socket| layout.replace(socket, String::new()));
}

/// The system's own bundle has the CA too, for clients that are started without the variables.
fn trust(layout: &mut Layout, certificate: &str) {
    let files = trust_files();
    let name_of = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    for (path, text) in ca::contents(certificate, &files) {
        layout.add_file(&name_of(path), text);
    }
    for bundle in places::ROOT_BUNDLES.iter().filter_map(|path| Path::new(path).canonicalize().ok()) {
        layout.step(&bundle, Step::Replace(name_of(&files.bundle)));
    }
}

fn tollgate(layout: &mut Layout, scene: &Scene<'_>, directory: &Path) -> Result<()> {
    let holds = |own: &Path, place: &Path| own.canonicalize().is_ok_and(|own| place.starts_with(own));
    let is_in_use =
        |own: &Path| holds(own, directory) || std::env::home_dir().is_some_and(|home| holds(own, &home));
    let [usual_config, usual_state] = Options::usual_directories();
    for own in [usual_config, usual_state, Some(Options::state_directory()?)].into_iter().flatten() {
        if is_in_use(&own) {
            let fault =
                format!("the agent works in {}, so it can add files to Tollgate's own", own.display());
            ensure!(scene.isolation != Isolation::Required, "isolation is required, and {fault}");
            tracing::warn!("{fault}; keep Tollgate's state and config in directories of their own");
            OWN_FILES.iter().for_each(|name| layout.forbid(&own.join(name)));
        } else {
            // Else the agent could make it, and write the policy of the next run.
            make_private_directory(&own).ok();
            layout.forbid(&own);
        }
    }
    let config = scene.config;
    let config_file = scene.options.path.iter().filter(|path| path.is_file()).map(PathBuf::as_path);
    for path in config_file.chain(config.secrets().flat_map(SecretSource::files)) {
        match scene.overlays.iter().find(|(overlaid, _)| overlaid == path) {
            Some((_, text)) => layout.disguise(path, text.clone()),
            None => layout.forbid(path),
        }
    }
    for (_, tls) in config.listener_tls() {
        layout.forbid(&tls.key_file);
        layout.make_read_only(&tls.cert_file);
    }

    let binary = own_binary()?;
    layout.show(&binary, Reason::Needed);
    scene.fixed.iter().filter(|path| path.is_file()).for_each(|path| layout.make_read_only(path));
    for directory in config.secrets().flat_map(SecretSource::searched) {
        // Else the agent could make it, and put a program of its own there for the next run.
        std::fs::create_dir_all(directory).ok();
        layout.make_read_only(directory);
    }
    let inputs = config
        .upstream
        .ca_files
        .iter()
        .chain(&config.spend.price_file)
        .chain([&binary])
        .map(PathBuf::as_path);
    inputs
        .chain(config.secrets().flat_map(SecretSource::programs))
        .for_each(|path| layout.make_read_only(path));
    Ok(())
}

fn user(layout: &mut Layout, scene: &Scene<'_>) {
    let settings = &scene.config.isolation;
    let named = places::CREDENTIAL_VARIABLES.iter().filter_map(|name| scene.options.env.get(name));
    let named = named.flat_map(std::env::split_paths).filter(|path| path.is_file());
    named.chain(settings.hide.iter().cloned()).for_each(|path| layout.hide(&path));
    settings.read_only.iter().for_each(|path| layout.make_read_only(path));

    let Some(home) = std::env::home_dir() else { return };
    let is_overlaid = |path: &PathBuf| scene.overlays.iter().any(|(overlaid, _)| overlaid == path);
    let moved = |name: &str| {
        Some(Path::new(scene.options.env.get("XDG_CONFIG_HOME")?).join(name.strip_prefix(".config/")?))
    };
    let credentials =
        places::CREDENTIALS.iter().flat_map(|name| moved(name).into_iter().chain([home.join(name)]));
    // A variable may have moved them.
    let logins = [Cli::ClaudeCode, Cli::Codex].map(|cli| Login::from(cli).file);
    let logins =
        logins.into_iter().filter(|file| !places::CREDENTIALS.iter().any(|name| home.join(name) == *file));
    credentials.chain(logins).filter(|path| !is_overlaid(path)).for_each(|path| layout.hide(&path));
    places::START_UP.iter().for_each(|name| layout.make_read_only(&home.join(name)));
    // It also says which registry to use, so only its logins go.
    let npmrc = home.join(".npmrc");
    let is_login = |line: &&str| line.contains("_auth") || line.contains("_password");
    let text = if npmrc.is_file() {
        crate::config::source::read_text(&npmrc).unwrap_or_default()
    } else {
        String::new()
    };
    if text.lines().any(|line| is_login(&line)) {
        layout.replace(&npmrc, text.split_inclusive('\n').filter(|line| !is_login(line)).collect());
    }
}
