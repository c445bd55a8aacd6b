//! Adding the CA to the stores that clients read whatever the variables say. Nothing in the project or in a package
//! cache is touched: a copy of it would outlast the run, and a package with a mount in it cannot be upgraded.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::layout::Layout;
use super::route::resolve;
use super::{Scene, in_real_directory, places};
use crate::base::dir::{self, Dir};
use crate::sandbox::plan::{OWN_DIRECTORY, OwnFile, Step};
use crate::sandbox::project::Project;
use crate::tls::{self, PYTHON_HOOK, stores};

/// Where Pythons and JDKs are installed, besides those that the command and `PATH` lead to. A `*` ends a name.
#[rustfmt::skip]
const INSTALLATIONS: &[&str] = &[
    "/usr", "/usr/local", "/opt/*", "/usr/lib/jvm/*", "/usr/lib64/jvm/*", "/usr/java/*",
    "~/.pyenv/versions/*", "~/.local/share/uv/python/*", "~/.sdkman/candidates/java/*", "~/.jdks/*", "~/.gradle/jdks/*",
    "~/.asdf/installs/java/*", "~/.asdf/installs/python/*", "~/.local/share/mise/installs/java/*",
    "~/.local/share/mise/installs/python/*", "~/.conda/envs/*", "~/.rbenv/versions/*",
];
/// These three lists start at an installation.
#[rustfmt::skip]
const JAVA_STORES: &[&str] = &[
    "lib/security/cacerts", "lib/security/jssecacerts", "jre/lib/security/cacerts", "lib/jvm/lib/security/cacerts",
];
const PYTHON_SSL: &[&str] = &["lib/python3*/ssl.py", "lib64/python3*/ssl.py"];
#[rustfmt::skip]
const OWN_BUNDLES: &[&str] = &[
    "ssl/cacert.pem", "lib/ruby/gems/*/gems/stripe-*/lib/data/ca-certificates.crt", "lib/ruby/gems/*/gems/excon-*/data/cacert.pem",
];
/// Chromium takes the first of these in the home directory that exists.
const NSS_PLACES: [&str; 2] = [".pki/nssdb", ".local/share/pki/nssdb"];
/// In the run's temporary file system.
const NSS_DIRECTORY: &str = "/run/tollgate-nss";
const MAX_MATCHES: usize = 256;
const MAX_FILE: u64 = 4 << 20;

/// `toolchains` are those that the command needs. Call it once secrets are covered, since it copies what is in view.
pub fn arrange(layout: &mut Layout, scene: &mut Scene<'_>, project: &Project, toolchains: &[PathBuf]) {
    let (certificate, files) = (scene.certificate, super::trust_files());
    let name_of = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    for (path, text) in tls::contents(certificate, &files) {
        layout.add_file(&name_of(path), text);
    }
    scene.scripts.iter().for_each(|(name, text)| layout.add_file(name, *text));
    for bundle in places::ROOT_BUNDLES.iter().filter_map(|path| Path::new(path).canonicalize().ok()) {
        layout.step(&bundle, Step::Replace(name_of(&files.bundle)));
    }

    let installations = installations(scene, toolchains);
    let find = |patterns: &[&str]| -> BTreeSet<PathBuf> {
        let found = installations.iter().flat_map(|top| patterns.iter().flat_map(|it| expand(&top.join(it))));
        found.filter_map(|path| path.canonicalize().ok()).take(MAX_MATCHES).collect()
    };
    let java_stores = find(JAVA_STORES);
    let needs_option = !java_stores.iter().any(|store| layout.may_cover(store))
        || java_stores.iter().any(|store| project.holds(store));
    let mut cover = |paths: BTreeSet<PathBuf>, rewrite: &dyn Fn(&[u8]) -> Vec<u8>| {
        for path in paths {
            let is_ours = layout.may_cover(&path) && !project.holds(&path);
            if let Some(original) = is_ours.then(|| dir::read(&path, MAX_FILE).ok()).flatten() {
                layout.cover(&path, OwnFile::Bytes(rewrite(&original)));
            }
        }
    };
    cover(java_stores, &|original| stores::java_keystore(certificate, original));
    cover(find(OWN_BUNDLES), &|original| [original, b"\n", certificate.as_bytes()].concat());
    // For a Python that is started with `-I`, or with another PYTHONPATH.
    let hook = format!("{OWN_DIRECTORY}/{}", PYTHON_HOOK.0);
    let run_hook = format!(
        "\ntry:\n    with open({hook:?}) as _hook:\n        \
         exec(_hook.read(), {{'__name__': 'tollgate', '__file__': {hook:?}}})\nexcept OSError:\n    pass\n"
    );
    cover(find(PYTHON_SSL), &|original| [original, run_hook.as_bytes()].concat());

    layout.add_file("cacerts", stores::java_keystore(certificate, &[]));
    // For a Java that is in the project, or is yet to be installed. Otherwise not, as each JVM prints the option.
    if needs_option {
        let users = scene.variables.entry("JAVA_TOOL_OPTIONS".into()).or_default();
        let options = format!("-Djavax.net.ssl.trustStore={OWN_DIRECTORY}/cacerts {}", users.display());
        *users = options.trim_end().into();
    }
}

/// Gives Chromium a database of this run's own. `draft` is a path outside, at which to make it.
pub fn add_nss_database(layout: &mut Layout, scene: &Scene<'_>, scratch: &Dir, draft: &Path) -> Result<()> {
    let write = || {
        draft.parent().map(std::fs::create_dir_all).transpose()?;
        std::fs::remove_file(draft).ok();
        stores::write_nss_database(scene.certificate, draft)?;
        anyhow::Ok(scratch.make(NSS_DIRECTORY.as_ref())?.write("cert9.db".as_ref(), &std::fs::read(draft)?)?)
    };
    write().context("cannot make the certificate database for Chromium")?;
    let named =
        |name: &str| scene.variables.get(OsStr::new(name)).map(Path::new).filter(|it| it.is_absolute());
    let usual = named("HOME").into_iter().flat_map(|home| NSS_PLACES.map(|place| resolve(home).join(place)));
    let moved = named("XDG_DATA_HOME").map(|data| in_real_directory(&data.join("pki")).join("nssdb"));
    for place in usual.chain(moved) {
        if layout.is_private(&place) {
            layout.step(&place, Step::Link(NSS_DIRECTORY.into()));
        }
    }
    Ok(())
}

fn installations(scene: &Scene<'_>, toolchains: &[PathBuf]) -> BTreeSet<PathBuf> {
    let listed =
        |name: &str| scene.variables.get(OsStr::new(name)).into_iter().flat_map(std::env::split_paths);
    let home = std::env::home_dir().unwrap_or_default();
    let usual = INSTALLATIONS.iter().flat_map(|it| expand(&home.join(it.trim_start_matches("~/"))));
    let on_path = listed("PATH").flat_map(|bin| ["java", "python3"].map(|name| bin.join(name)));
    let programs = on_path.chain(scene.command.first().map(PathBuf::from)).flat_map(|it| it.canonicalize());
    let of_programs = programs.filter_map(|program| Some(program.parent()?.parent()?.to_owned()));
    let needed = toolchains.iter().filter(|path| path.ends_with("bin")).filter_map(|bin| bin.parent());
    let named = listed("JAVA_HOME").chain(listed("CONDA_PREFIX"));
    usual.chain(of_programs).chain(needed.map(Path::to_owned)).chain(named).collect()
}

/// The paths that a pattern stands for. Not all of them need exist.
fn expand(pattern: &Path) -> Vec<PathBuf> {
    pattern.iter().fold(vec![PathBuf::new()], |above, name| {
        let Some(start) = name.as_encoded_bytes().strip_suffix(b"*") else {
            return above.into_iter().map(|path| path.join(name)).collect();
        };
        let entries = above.iter().flat_map(std::fs::read_dir).flatten().flatten();
        let matching = entries.filter(|entry| entry.file_name().as_encoded_bytes().starts_with(start));
        matching.map(|entry| entry.path()).take(MAX_MATCHES).collect()
    })
}
