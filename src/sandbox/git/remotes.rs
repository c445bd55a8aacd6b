//! Taking stand-ins out of remotes' URLs. One is void after its run, and would keep the user's own login from being used.

use std::borrow::Cow;
use std::path::Path;
use std::sync::LazyLock;

use anyhow::{Context, Result};
use regex::{Captures, Regex};
use rustix::fs::Mode;

use super::config::MAX_CONFIG;
use crate::base::dir::Dir;
use crate::config::dotenv::pattern;
use crate::credential::stand_in;
use crate::sandbox::project::Project;
use crate::sandbox::survey::{Kind, Survey};

/// The same text, without each URL's login that has a stand-in in it.
pub fn without_stand_ins(text: &str) -> Cow<'_, str> {
    static LOGIN: LazyLock<Regex> = LazyLock::new(|| pattern(r#"://[^/\s"]+@"#));
    LOGIN.replace_all(text, |login: &Captures<'_>| {
        if stand_in::occurs_in(&login[0]) { "://".to_owned() } else { login[0].to_owned() }
    })
}

/// In every repository of the project, also one that the agent has cloned. Call it when the agent has ended.
pub fn remove_stand_ins(project: &Project) -> Result<()> {
    let survey = Survey::take(&project.roots, &project.excluded)?;
    let configs = survey.files().filter(|(_, kind)| *kind == Kind::GitConfig).map(|(path, _)| path);
    let work_trees = survey.directories().filter(|(path, _)| path.ends_with(".git"));
    let submodules = work_trees.map(|(path, _)| path.with_file_name(".gitmodules"));
    for path in configs.chain(submodules) {
        clean(&path).with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(())
}

fn clean(path: &Path) -> std::io::Result<()> {
    let Ok((directory, name)) = Dir::holding(path) else { return Ok(()) };
    let text = directory.read(name, MAX_CONFIG).ok().and_then(|bytes| String::from_utf8(bytes).ok());
    let Some(text) = text.filter(|text| stand_in::occurs_in(text)) else { return Ok(()) };
    let (cleaned, mode) = (without_stand_ins(&text), Mode::from_raw_mode(directory.stat(name)?.st_mode));
    directory.replace(name, mode, |file| std::io::Write::write_all(file, cleaned.as_bytes()))
}
