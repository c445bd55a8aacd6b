//! What an isolated agent sees of the files: its project, the system, a private home, and what its command needs.

mod autorun;
pub(super) mod command;
pub(super) mod layout;
mod own_files;
mod places;
pub(super) mod remembered;
pub(super) mod route;
pub(super) mod secrets;
mod switching;
mod system;
mod trust;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use self::autorun::{Protected, Protector};
use self::command::Needs;
use self::layout::{Access, Layout, Over, Reason, Wishes};
pub use self::own_files::directories as own_directories;
use self::remembered::Remembered;
use self::route::resolve;
use self::secrets::Secrets;
use super::git::private_config::PrivateConfig;
use super::guard::held::HeldVersions;
use super::guard::{Baseline, Scope};
use super::home::{Furnisher, PrivateHome};
use super::names::Format;
use super::plan::{OWN_DIRECTORY, Plan, Step};
use super::project::Project;
use super::survey::{Kind, Survey};
use super::{Disguise, Inspected};
use crate::base::dir::Dir;
use crate::config::program::Program;
use crate::config::secret::{Cli, Login};
use crate::config::{Config, Options};
use crate::run::git::GitHost;
use crate::tls::TrustFiles;

/// The kernel allows 100,000 mounts, and each makes the start slower.
const MAX_STEPS: usize = 20_000;

pub type Variables = BTreeMap<OsString, OsString>;

pub struct Scene<'a> {
    pub options: &'a Options,
    pub config: &'a Config,
    pub command: &'a [OsString],
    pub variables: Variables,
    /// The CA's certificate.
    pub certificate: &'a str,
    /// Files to put beside the CA's, each with its name.
    pub scripts: &'a [(&'a str, &'a str)],
    pub git_hosts: &'a [GitHost],
    /// What `--read` and `isolation.read` name.
    pub readable: Vec<PathBuf>,
    pub programs: Vec<Program>,
    /// Login files, each with what the agent reads there.
    pub logins: Vec<(PathBuf, String)>,
    /// The `.env` files in and above the working directory, and those that the user named.
    pub env_files: Vec<PathBuf>,
    /// Files that the agent must not change.
    pub fixed: Vec<PathBuf>,
    pub disguise: &'a dyn Disguise,
}

pub struct Outline {
    pub plan: Plan,
    /// The config is covered as a file, which lasts only until it is replaced.
    /// Or there is none, and the agent might make one.
    pub config_is_in_reach: bool,
    /// The paths in the project that are set apart, each with whether the agent can write there.
    pub writable: Vec<(PathBuf, bool)>,
}

pub(super) struct View {
    pub outline: Outline,
    pub home: PrivateHome,
    pub baseline: Baseline,
    pub held: HeldVersions,
    pub git_configs: Vec<PrivateConfig>,
    pub mount_points: BTreeSet<PathBuf>,
    pub remembered: Remembered,
}

pub fn trust_files() -> TrustFiles {
    TrustFiles::within(OWN_DIRECTORY.as_ref())
}

pub(super) fn build(inspected: &mut Inspected, mut scene: Scene<'_>, scratch: &Dir) -> Result<View> {
    let directory = std::env::current_dir().context("cannot find the working directory")?;
    let (project, git) = (inspected.project.clone(), inspected.git.clone());
    let mut home = PrivateHome::open(&project).context("cannot make the agent's private home")?;
    let mut wishes = Wishes::new(project.clone(), home.layers());
    let mut needs = Needs::of(scene.command, &scene.variables, &project);

    system::wish(&mut wishes);
    let mut furnisher = Furnisher::new(&mut home, &mut wishes, &mut scene.variables)?;
    furnisher.wish_for_toolchains(&mut wishes, &scene.variables)?;
    let users_git_config = furnisher.wish_for_git(&mut wishes, &git, &directory, scene.git_hosts);
    for program in &scene.programs {
        furnisher.wish_for_program(&mut wishes, program, &project, &mut needs)?;
    }
    wish_for_project(&mut wishes, &scene, &project, &directory);
    wish_for_user(&mut wishes, &scene)?;
    own_files::wish(&mut wishes, &scene, &project)?;
    needs
        .toolchains
        .iter()
        .chain(&needs.files)
        .for_each(|path| wishes.show(path, Access::Read, Reason::Needed));
    needs.packages.iter().for_each(|path| wishes.show(path, Access::CopyOnWrite, Reason::Needed));

    let mut layout = wishes.settle();
    system::arrange(&mut layout);
    own_files::arrange(&mut layout, &scene)?;
    let start_up = start_up_files();
    for path in
        scene.config.isolation.read_only.iter().chain(&start_up).filter(|it| !project.named.contains(it))
    {
        layout.make_read_only(path);
    }
    for (link, target) in dotfile_links() {
        // Where that is the whole project, the user has asked for it by working there.
        if !project.roots.iter().chain(&project.named).any(|named| named.starts_with(&target)) {
            layout.make_read_only(&link);
        }
    }
    let exposed = scene.config.isolation.expose.iter().map(|path| resolve(path));
    let named = project.named.iter().cloned().chain(exposed).collect();
    let (disguise, mut remembered) = (scene.disguise, Remembered::open()?);
    let protector =
        Protector { inspected, layout: &mut layout, disguise, scratch, remembered: &mut remembered, named };
    let Protected { mut baseline, mut git_configs, tops } = protector.protect(&users_git_config)?;

    let mut secrets = Secrets::new(disguise, remembered);
    find_secrets(&mut secrets, &mut layout, &scene, inspected, needs.files)?;
    furnisher.copy_settings(&layout, &mut secrets, scene.disguise)?;
    let remembered = secrets.cover(&mut layout, &git);
    let mut has_history = false;
    if let Some(log) = &mut inspected.version_log {
        // Without it all stays read-only, and no other version is accepted.
        let tracked = log.begin(&tops, &baseline.autorun);
        has_history = tracked.is_ok();
        baseline.tracked =
            tracked.inspect_err(|why| tracing::debug!("no history: {why:#}")).unwrap_or_default();
    }
    if has_history {
        switching::find_held((&project, &git), &tops, &layout, &mut baseline)?;
        switching::open_to_git(&tops, &mut layout, &mut baseline, scratch);
    }
    let scope = Scope::new(&project, &layout.zones_in_project(), &tops, &baseline);
    if has_history {
        let configs = (&mut git_configs[..], &users_git_config[..]);
        switching::add_filter((&project, &git), configs, (&scope, &baseline), &layout, scratch)?;
    }
    let held = HeldVersions::begin((project.clone(), git.clone()), scope, &baseline, scratch)?;
    furnisher.copy_conversations(&layout, scene.disguise, &project, &directory);
    trust::arrange(&mut layout, &mut scene, &project, &needs.toolchains);
    trust::add_nss_database(&mut layout, &scene, scratch, &home.layers().join("cert9.db"))?;
    std::mem::take(&mut scene.logins)
        .into_iter()
        .for_each(|(path, text)| layout.place(&in_real_directory(&path), text));
    if layout.is_free(&directory) {
        layout.step(&directory, Step::Directory);
    }

    ensure!(
        layout.steps().count() <= MAX_STEPS,
        "the project has over {MAX_STEPS} hooks, settings and secret files to protect; list the bulk under `isolation.hide`"
    );
    for (path, step) in layout.steps().filter(|(path, _)| project.holds(path)) {
        if matches!(step, Step::ReadOnly | Step::Replace(_) | Step::Empty | Step::Forbid) {
            baseline.add_mounted(path).ok();
            baseline.covered.insert(path.clone());
        }
    }
    // A link that is pinned cannot be replaced either.
    for (link, _) in layout.steps().filter(|(path, step)| *step == Step::Pin && path.is_symlink()) {
        baseline.add_mounted(link).ok();
    }
    let mount_points = layout
        .steps()
        .filter(|(path, step)| is_in_the_way(path, step, &project))
        .map(|it| it.0.clone())
        .collect();
    let mut writable = layout.zones_in_project();
    writable.retain(|(path, _)| !git_configs.iter().any(|config| config.real() == path));
    let config_is_in_reach = match &scene.options.path {
        Some(path) => layout.can_replace(path),
        None => Options::usual_file()
            .is_some_and(|path| path.ancestors().any(|it| layout.is_writable(&resolve(it)))),
    };
    let (command, variables) = (scene.command.to_vec(), scene.variables.into_iter().collect());
    let plan = Plan { directory: directory.into(), command, variables, ..layout.into_plan() };
    Ok(View {
        outline: Outline { plan, config_is_in_reach, writable },
        home,
        baseline,
        held,
        git_configs,
        mount_points,
        remembered,
    })
}

/// Whether what a step leaves at its path, in the private home or among the temporary files, is Tollgate's.
fn is_in_the_way(path: &Path, step: &Step, project: &Project) -> bool {
    match step {
        Step::Scratch => project.holds(path),
        Step::Show { source, .. } => source == path,
        Step::Overlay { .. } | Step::Link(_) | Step::File => true,
        _ => false,
    }
}

fn wish_for_project(wishes: &mut Wishes, scene: &Scene<'_>, project: &Project, directory: &Path) {
    for root in &project.roots {
        wishes.show(root, Access::Write, Reason::Project);
        // For `git worktree add ../side`.
        root.parent().inspect(|parent| wishes.make_private(parent, Step::Scratch, Over::Absent));
    }
    for path in project.named.iter().flat_map(|path| parts_of(path, Access::Write)) {
        wishes.show(&path, Access::Write, Reason::Named);
    }
    let named =
        |name: &str| scene.variables.get(OsStr::new(name)).map(Path::new).filter(|path| path.is_absolute());
    named("PWD").filter(|path| resolve(path) == directory).inspect(|path| wishes.keep_way_to(path));
    named("TMPDIR").inspect(|path| wishes.make_private(path, Step::Scratch, Over::Private));
    named("XDG_RUNTIME_DIR").inspect(|path| wishes.make_private(path, Step::Scratch, Over::Shown));
}

/// The root directory is shown by its parts. So is the home directory for reading: the agent needs to write to its
/// own, and the files with a dot are where keys are.
fn parts_of(path: &Path, access: Access) -> Vec<PathBuf> {
    let real = resolve(path);
    let is_home = access == Access::Read && std::env::home_dir().is_some_and(|home| resolve(&home) == real);
    if real.parent().is_some() && !is_home {
        return vec![path.to_owned()];
    }
    let home = std::env::home_dir().map(|home| resolve(&home));
    let is_left_out = |path: &PathBuf| {
        path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
            || ["/proc", "/sys", "/dev", "/run", "/tmp"].iter().any(|own| path == Path::new(own))
            || Some(path) == home.as_ref()
    };
    let entries = std::fs::read_dir(real).into_iter().flatten().flatten();
    entries.map(|entry| entry.path()).filter(|path| !is_left_out(path)).collect()
}

fn wish_for_user(wishes: &mut Wishes, scene: &Scene<'_>) -> Result<()> {
    let (settings, env) = (&scene.config.isolation, &scene.options.env);
    for path in &scene.readable {
        parts_of(path, Access::Read).iter().for_each(|part| wishes.show(part, Access::Read, Reason::Named));
    }
    settings.read_only.iter().for_each(|path| wishes.show(path, Access::Read, Reason::Needed));
    settings.expose.iter().for_each(|path| wishes.expose(path));

    let named = places::CREDENTIAL_VARIABLES.iter().filter_map(|name| env.get(name));
    let named = named.flat_map(std::env::split_paths).filter(|path| path.is_file());
    let home = std::env::home_dir().unwrap_or_default();
    let moved = |name: &str| {
        let places = [("XDG_CONFIG_HOME", ".config/"), ("CARGO_HOME", ".cargo/")];
        places
            .iter()
            .find_map(|(variable, usual)| Some(Path::new(env.get(variable)?).join(name.strip_prefix(usual)?)))
    };
    let usual = places::CREDENTIALS.iter().flat_map(|name| moved(name).into_iter().chain([home.join(name)]));
    let logins = [Cli::ClaudeCode, Cli::Codex].map(|cli| Login::from(cli).file);
    named.chain(usual).chain(logins).chain(settings.hide.iter().cloned()).for_each(|path| wishes.hide(&path));
    Ok(())
}

fn start_up_files() -> Vec<PathBuf> {
    let home = std::env::home_dir().unwrap_or_default();
    places::START_UP
        .iter()
        .map(|name| home.join(name))
        .chain(places::SYSTEM_START_UP.map(PathBuf::from))
        .collect()
}

/// Settings of the user's that are links, as into a repository of dotfiles, each with its target.
fn dotfile_links() -> Vec<(PathBuf, PathBuf)> {
    let home = std::env::home_dir().unwrap_or_default();
    let entries = ["", ".config", ".ssh"]
        .into_iter()
        .flat_map(|name| std::fs::read_dir(home.join(name)))
        .flatten()
        .flatten();
    let links = entries
        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_symlink()))
        .map(|entry| entry.path());
    let is_setting = |link: &PathBuf| {
        link.strip_prefix(&home).is_ok_and(|it| it.as_os_str().as_encoded_bytes().starts_with(b"."))
    };
    links.filter(is_setting).filter_map(|link| Some((link.clone(), link.canonicalize().ok()?))).collect()
}

/// `needed` has the user's files that are shown for the command's sake.
fn find_secrets(
    secrets: &mut Secrets<'_>,
    layout: &mut Layout,
    scene: &Scene<'_>,
    inspected: &Inspected,
    needed: Vec<PathBuf>,
) -> Result<()> {
    secrets.search(layout, &inspected.survey);
    for (path, format) in secrets.remembered.files() {
        if inspected.project.holds(path.as_ref()) {
            secrets.add(layout, path.as_ref(), format);
        }
    }
    let named = scene.readable.iter().flat_map(|path| parts_of(path, Access::Read));
    let named = named.chain(scene.config.isolation.read_only.iter().cloned());
    let mut others: Vec<_> = named.chain(needed).filter_map(|path| path.canonicalize().ok()).collect();
    others
        .retain(|path| layout.may_cover(path) && !inspected.project.holds(path) && !command::is_system(path));
    let closed = own_directories()?.into_iter().chain(scene.config.isolation.hide.iter().cloned());
    let skipped: Vec<_> =
        closed.map(|path| resolve(&path)).chain(inspected.project.roots.iter().cloned()).collect();
    let survey = Survey::take(&others, &skipped)?;
    secrets.search(layout, &survey);
    for (path, _) in survey.files().filter(|(_, kind)| *kind == Kind::GitConfig) {
        secrets.add(layout, &path, Format::GitConfig);
    }
    for path in &others {
        path.file_name()
            .and_then(Format::of_secret_file)
            .inspect(|format| secrets.add(layout, path, *format));
    }
    for path in start_up_files() {
        let name = path.file_name().unwrap_or_default();
        let is_gits = name == "config" || crate::sandbox::names::ends_with(name, "gitconfig");
        secrets.add(layout, &path, if is_gits { Format::GitConfig } else { Format::of_settings(name) });
    }
    let directory = std::env::current_dir()?;
    for path in &scene.env_files {
        match path.parent().filter(|parent| directory.starts_with(parent) && layout.is_free(parent)) {
            Some(_) if path.is_absolute() => secrets.place(layout, path),
            _ => secrets.add(layout, path, Format::Lines),
        }
    }
    Ok(())
}

/// The same name, in its directory's real place. The file itself may be a link.
pub fn in_real_directory(path: &Path) -> PathBuf {
    path.parent()
        .zip(path.file_name())
        .map_or_else(|| path.to_owned(), |(parent, name)| resolve(parent).join(name))
}
