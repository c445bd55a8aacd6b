//! Putting into a private home what the user's tools need of the real one.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::Value;

use super::merge::{self, Syntax};
use super::{PrivateHome, agent_settings, conversations, toolchains};
use crate::config::program::Program;
use crate::config::source::read_text;
use crate::run::git::GitHost;
use crate::sandbox::Disguise;
use crate::sandbox::git::Git;
use crate::sandbox::git::config::{self, Entry};
use crate::sandbox::names::Format;
use crate::sandbox::plan::Step;
use crate::sandbox::project::Project;
use crate::sandbox::view::command::{Needs, is_package};
use crate::sandbox::view::layout::{Access, Layout, Over, Reason, Wishes, short_hash};
use crate::sandbox::view::route::resolve;
use crate::sandbox::view::secrets::Secrets;
use crate::sandbox::view::{Variables, in_real_directory};

/// These need the user's keys or agents, which are not there, or would go round the proxy.
#[rustfmt::skip]
const LEFT_OUT_OF_GIT: &[(&str, &str)] = &[
    ("credential", "*"), ("include", "*"), ("includeif", "*"), ("sendemail", "*"), ("maintenance", "repo"),
    ("commit", "gpgsign"), ("tag", "gpgsign"), ("tag", "forcesignannotated"), ("push", "gpgsign"), ("user", "signingkey"),
    ("http", "proxy"), ("http", "cookiefile"), ("core", "fsmonitor"), ("core", "askpass"), ("init", "templatedir"),
];
const GIT_PATHS: [&str; 4] =
    ["core.excludesfile", "core.attributesfile", "core.hookspath", "commit.template"];

pub struct Furnisher<'a> {
    home: &'a mut PrivateHome,
    /// The user's files that the agent has a copy of, each with its format and text.
    settings: Vec<(PathBuf, Format, String)>,
    programs: Vec<Program>,
    /// A stand-in.
    claude_key: Option<String>,
    /// Each directory that a variable has moved, by its usual name.
    moved: Vec<(&'static str, PathBuf)>,
}

impl<'a> Furnisher<'a> {
    pub fn new(home: &'a mut PrivateHome, wishes: &mut Wishes, variables: &mut Variables) -> Result<Self> {
        let path = home.path.clone();
        home.adopt(wishes, &path, Over::Shown)?;
        variables.insert("HOME".into(), path.into());
        // A hard link cannot cross from the cache to the project, and uv would warn of that each time.
        variables.entry("UV_LINK_MODE".into()).or_insert("copy".into());
        let moved =
            toolchains::MOVED_BY.iter().filter_map(|(name, usual)| Some((*usual, named(variables, name)?)));
        let claude_key = variables.get(OsStr::new(agent_settings::CLAUDE_KEY)).and_then(|it| it.to_str());
        let claude_key = claude_key.map(str::to_owned);
        Ok(Self { home, claude_key, settings: Vec::new(), programs: Vec::new(), moved: moved.collect() })
    }

    pub fn wish_for_toolchains(&mut self, wishes: &mut Wishes, variables: &Variables) -> Result<()> {
        for (_, directory) in self.moved.clone() {
            self.adopt_if_elsewhere(wishes, &directory)?;
        }
        let lists = [
            (toolchains::TOOLCHAINS, toolchains::TOOLCHAIN_VARIABLES, Access::Read),
            (toolchains::CACHES, &toolchains::CACHE_VARIABLES[..], Access::Cache),
        ];
        for (usual, names, access) in lists {
            let paths = usual
                .iter()
                .map(|name| self.users(name))
                .chain(names.iter().filter_map(|it| named(variables, it)));
            paths.for_each(|path| wishes.show(&path, access, Reason::Needed));
        }
        for name in toolchains::BOOKKEEPING {
            let path = resolve(&self.users(name));
            self.home.settings.insert(path);
        }
        for name in toolchains::SETTINGS {
            self.add_settings(wishes, &self.users(name))?;
        }
        Ok(())
    }

    /// The agent gets one file, with what the user's would include in this project. Returns all of the user's settings.
    pub fn wish_for_git(
        &mut self,
        wishes: &mut Wishes,
        git: &Git,
        directory: &Path,
        hosts: &[GitHost],
    ) -> Vec<Entry> {
        let chosen =
            std::env::var_os("GIT_CONFIG_GLOBAL").map(PathBuf::from).filter(|path| path.is_absolute());
        let files = chosen
            .map_or_else(|| vec![self.users(".config/git/config"), self.users(".gitconfig")], |it| vec![it]);
        let read =
            files.iter().filter(|file| file.is_file()).filter_map(|file| git.read(file, directory).ok());
        let entries: Vec<_> = read.flatten().collect();
        for entry in entries.iter().filter(|entry| GIT_PATHS.contains(&&*entry.key)) {
            wishes.show(&entry.path_from(directory), Access::Read, Reason::Needed);
        }
        let is_kept = |entry: &&Entry| {
            let (section, _, name) = entry.parts();
            !LEFT_OUT_OF_GIT
                .iter()
                .any(|left_out| *left_out == (section, name) || *left_out == (section, "*"))
        };
        if let Some(file) = files.last().filter(|_| !entries.is_empty()) {
            let kept: Vec<_> = entries.iter().filter(is_kept).map(|entry| over_https(entry, hosts)).collect();
            self.settings.push((in_real_directory(file), Format::GitConfig, config::to_text(&kept)));
        }
        entries
    }

    pub fn wish_for_program(
        &mut self,
        wishes: &mut Wishes,
        program: &Program,
        project: &Project,
        needs: &mut Needs,
    ) -> Result<()> {
        let directory = program.directory();
        // Even where the real one is in view, as in a repository of dotfiles.
        self.home.adopt(wishes, &directory, Over::Shown)?;
        self.home.settings.insert(resolve(&directory));
        for path in program.paths(&program.read) {
            let entries = std::fs::read_dir(&path).into_iter().flatten().flatten().map(|entry| entry.path());
            entries
                .filter(|it| it.is_symlink())
                .for_each(|link| wishes.show(&link, Access::Read, Reason::Needed));
            wishes.show(&path, Access::CopyOnWrite, Reason::Needed);
        }
        for path in program.paths(&program.temporary) {
            wishes.make_private(&path, Step::Scratch, Over::Private);
        }
        let first = self.settings.len();
        program.paths(&program.settings).iter().try_for_each(|path| self.add_settings(wishes, path))?;
        for (path, _, text) in &mut self.settings[first..] {
            let Some((syntax, mut value)) = Syntax::of(path).and_then(|it| Some((it, it.parse(text)?)))
            else {
                continue;
            };
            let users = value.clone();
            agent_settings::adapt(&mut value, project, self.claude_key.as_deref());
            if value != users {
                *text = syntax.write(&value).with_context(|| format!("cannot copy {}", path.display()))?;
            }
            add_commands(&value, false, project, needs);
        }
        self.programs.push(program.clone());
        Ok(())
    }

    /// Where the real file is in view instead, it is covered.
    pub fn copy_settings(
        &mut self,
        layout: &Layout,
        secrets: &mut Secrets<'_>,
        disguise: &dyn Disguise,
    ) -> Result<()> {
        for (path, format, text) in std::mem::take(&mut self.settings) {
            secrets.add(layout, &path, format);
            if layout.is_private(&path) && self.home.place_of(&path).is_some() {
                let shown = disguise.rewrite(format, &text);
                disguise.covered(&path, &shown);
                let last_copy = self.home.store.join(format!("copy-{}", short_hash(&path)));
                let (parent, name) =
                    path.parent().zip(path.file_name()).context("a settings file has no name")?;
                let written = self
                    .home
                    .directory(parent)
                    .and_then(|it| merge::update(&it, name, &last_copy, &shown.text));
                written.with_context(|| format!("cannot copy {} to the private home", path.display()))?;
                self.home.settings.insert(path);
            }
        }
        Ok(())
    }

    pub fn copy_conversations(
        &self,
        layout: &Layout,
        disguise: &dyn Disguise,
        project: &Project,
        directory: &Path,
    ) {
        for program in &self.programs {
            let source = program.conversations.as_ref().map(|name| resolve(&program.path(name)));
            let Some(source) = source.filter(|path| layout.is_private(path)) else { continue };
            if let Err(error) =
                conversations::copy(self.home, (program, &source), (project, directory), disguise)
            {
                tracing::warn!("cannot copy earlier conversations from {}: {error}", source.display());
            }
        }
    }

    fn add_settings(&mut self, wishes: &mut Wishes, path: &Path) -> Result<()> {
        let Some(text) = path.is_file().then(|| read_text(path).ok()).flatten() else { return Ok(()) };
        path.parent().map(|parent| self.adopt_if_elsewhere(wishes, parent)).transpose()?;
        let format = Format::of_settings(path.file_name().unwrap_or_default());
        self.settings.push((in_real_directory(path), format, text));
        Ok(())
    }

    fn adopt_if_elsewhere(&mut self, wishes: &mut Wishes, directory: &Path) -> std::io::Result<()> {
        wishes.keep_way_to(directory);
        let is_elsewhere = self.home.place_of(&resolve(directory)).is_none();
        if is_elsewhere { self.home.adopt(wishes, directory, Over::Private) } else { Ok(()) }
    }

    /// Where the user has what is usually at this name in the home directory.
    fn users(&self, name: &str) -> PathBuf {
        let moved = self
            .moved
            .iter()
            .find_map(|(usual, now)| Some(now.join(Path::new(name).strip_prefix(usual).ok()?)));
        moved.unwrap_or_else(|| self.home.path.join(name))
    }
}

/// Many users have git rewrite a host's URLs to SSH. git rewrites a URL only once, so theirs must lead to HTTPS too.
fn over_https(entry: &Entry, hosts: &[GitHost]) -> Entry {
    let ("url", Some(base), name) = entry.parts() else { return entry.clone() };
    let rewritten = hosts.iter().find_map(|host| {
        let rest = host.other_urls().iter().find_map(|start| base.strip_prefix(start.as_str()))?;
        Some(format!("url.{}{rest}.{name}", host.url()))
    });
    Entry { key: rewritten.unwrap_or_else(|| entry.key.clone()), value: entry.value.clone() }
}

fn named(variables: &Variables, name: &str) -> Option<PathBuf> {
    std::env::split_paths(variables.get(OsStr::new(name))?).next().filter(|path| path.is_absolute())
}

/// The programs and scripts that the user's MCP servers and hooks start. A directory of data that one is given stays
/// out of view.
fn add_commands(value: &Value, is_command: bool, project: &Project, needs: &mut Needs) {
    match value {
        Value::Object(members) => {
            let starts_a_program = |name: &str| {
                matches!(name, "command" | "args" | "notify")
                    || (name == "cwd" && members.contains_key("command"))
            };
            members.iter().for_each(|(name, it)| add_commands(it, starts_a_program(name), project, needs));
        }
        Value::Array(items) => items.iter().for_each(|item| add_commands(item, is_command, project, needs)),
        Value::String(line) if is_command => {
            for word in line.split_whitespace().chain([&**line]) {
                let mut path = PathBuf::from(word.trim_matches(['"', '\'']));
                crate::config::source::Source::default().resolve(&mut path);
                if path.is_absolute() && (path.is_file() || is_package(&path)) {
                    needs.add_program(&path, project);
                    needs.add_argument(&path);
                }
            }
        }
        _ => {}
    }
}
