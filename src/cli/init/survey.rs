//! Which presets suit this machine and this project. The working directory is not trusted, so what is read there only
//! picks among the presets, and none of its text goes into the config.

use std::path::{Path, PathBuf};

use regex::Regex;

use crate::base::redact::is_secret_name;
use crate::config::environment::Environment;
use crate::config::source::read_text;
use crate::config::{dotenv, preset};

/// Each preset, with a pattern for the names of its Python packages.
const FRAMEWORKS: [(&str, &str); 4] = [
    ("swarms", "swarms"),
    ("praisonai", "praisonai(agents)?"),
    ("agentverse", "agentverse"),
    ("agentflow", "agentflow"),
];
const MANIFESTS: [&str; 4] = ["pyproject.toml", "Pipfile", "environment.yml", "environment.yaml"];
const MAX_FILES: usize = 200;
const MAX_FILE: u64 = 1 << 20;

pub struct Found {
    pub preset: String,
    pub why: String,
}

pub struct Survey {
    pub chosen: Vec<Found>,
    pub has_provider: bool,
    pub needs_env_file: bool,
}

impl Survey {
    pub fn take(outer: &Environment) -> Self {
        let mut env = outer.clone();
        let entries = dotenv::parse(&read(Path::new(".env")).unwrap_or_default(), outer).entries;
        let keys = entries.iter().filter(|entry| is_secret_name(&entry.name));
        env.fill(keys.map(|entry| (&*entry.name, &*entry.value)));

        let providers = preset::for_keys_in(&env);
        let services = providers.iter().map(String::as_str).chain(["github"]);
        Self {
            chosen: services.filter_map(|name| by_key(name, &env, outer)).chain(frameworks()).collect(),
            has_provider: !providers.is_empty(),
            needs_env_file: providers != preset::for_keys_in(outer),
        }
    }
}

fn by_key(name: &str, env: &Environment, outer: &Environment) -> Option<Found> {
    let credentials = preset::load(name, outer).ok()?.credential;
    let mut variables = credentials.iter().flat_map(|credential| credential.get_ref().secret.variables());
    let variable = variables.find(|variable| env.get(variable).is_some())?;
    let place = if outer.get(variable).is_some() { "set" } else { "in .env" };
    Some(Found { preset: name.into(), why: format!("{variable} is {place}") })
}

fn frameworks() -> Vec<Found> {
    let name_of = |path: &PathBuf| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    let is_manifest = |path: &PathBuf| {
        let name = name_of(path);
        MANIFESTS.contains(&&*name) || (name.starts_with("requirements") && name.ends_with(".txt"))
    };
    let listed = std::fs::read_dir(".").into_iter().flatten().flatten().map(|entry| entry.path());
    let (manifests, mut scripts): (Vec<_>, Vec<_>) = listed.partition(is_manifest);
    scripts.retain(|path| name_of(path).ends_with(".py"));
    let [manifests, scripts] = [manifests, scripts].map(|paths| {
        paths.iter().take(MAX_FILES).filter_map(|path| read(path)).collect::<Vec<_>>().join("\n")
    });

    let has = |text: &str, pattern: String| Regex::new(&pattern).is_ok_and(|pattern| pattern.is_match(text));
    let find = |(preset, package): &(&str, &str)| {
        let why = if has(&manifests, format!(r#"(?im)^([ \t-]*|[^#\n]*["']){package} *($|["'\[=<>~!;@#])"#)) {
            "this project depends on it"
        } else if has(&scripts, format!(r"(?m)^\s*(import|from) +{package}\b")) {
            "a script here imports it"
        } else {
            return None;
        };
        Some(Found { preset: (*preset).into(), why: why.into() })
    };
    FRAMEWORKS.iter().filter_map(find).collect()
}

/// Not a pipe or a device, which would wait.
fn read(path: &Path) -> Option<String> {
    path.metadata().ok().filter(|found| found.is_file() && found.len() <= MAX_FILE)?;
    read_text(path).ok()
}
