//! The user's config as a document that is added to. Its comments and layout are kept.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use toml_edit::{Array, DocumentMut, Item, TableLike, Value};

use crate::config::file::Test;
use crate::config::profile::Profile;
use crate::config::source::Source;
use crate::config::{Config, DEFAULT_PROFILE, Options};
use crate::control::explain::{Explanation, explain};

/// The keys whose values are paths, wherever they stand.
const PATH_KEYS: [&str; 7] =
    ["file", "directory", "ca_files", "price_file", "env_files", "cert_file", "key_file"];

/// A `[[rule]]` or a `[[test]]`, as lines of TOML without the header.
pub struct Entry {
    pub comment: String,
    pub keys: String,
}

pub struct ConfigFile {
    document: DocumentMut,
    source: Source,
    options: Options,
    /// What the document says now.
    pub config: Config,
    /// The profile that is added to.
    pub profile: Arc<Profile>,
    /// The user's tests that passed before anything was added, each with its profile.
    tests: Vec<(String, Test)>,
}

impl ConfigFile {
    /// A config with no named profile is added to at its top level, whatever profile the run had.
    pub fn new(source: Source, options: &Options, profile: &str) -> Result<Self> {
        let config = Config::parse(&source, options)?;
        let name = if config.profiles.len() == 1 { DEFAULT_PROFILE } else { profile };
        let profile = config.profile(name).context("name the run's own config with --config")?.clone();
        let tests = config.profiles.values().flat_map(|profile| {
            let passing = profile.tests.iter().filter(|test| failure(&config, &profile.name, test).is_none());
            passing.map(|test| (profile.name.clone(), test.clone()))
        });
        let (tests, document) = (tests.collect(), source.text.parse()?);
        Ok(Self { document, source, options: options.clone(), config, profile, tests })
    }

    /// Makes relative paths absolute, for a copy that is saved in another directory.
    pub fn anchor_paths(&mut self, saved_in: &Path) {
        if self.source.directory.canonicalize().ok() != saved_in.canonicalize().ok() {
            anchor_table(self.document.as_table_mut(), false, &self.source.directory);
        }
    }

    pub fn sets_presets(&mut self) -> Result<bool> {
        Ok(self.policy()?.contains_key("presets"))
    }

    /// `run` would ask about what no rule matches. A default that the user wrote stays.
    pub fn deny_by_default(&mut self) -> Result<()> {
        let policy = self.policy()?;
        if !policy.contains_key("default") {
            policy.insert("default", toml_edit::value("deny"));
        }
        Ok(())
    }

    /// Leaves it out if it does not go with the rest of the config, or makes one of the user's tests fail.
    pub fn add_preset(&mut self, name: &str) -> Result<()> {
        if self.profile.presets.iter().any(|on| on == name) {
            return Ok(());
        }
        let before = self.document.clone();
        let policy = self.policy()?;
        if !policy.contains_key("presets") {
            policy.insert("presets", toml_edit::value(Array::new()));
        }
        let presets =
            policy.get_mut("presets").and_then(Item::as_value_mut).context("`presets` is no list")?;
        if let Some(only) = presets.as_str() {
            replace(presets, Value::from_iter([only]));
        }
        presets.as_array_mut().context("`presets` is no list")?.push(name);
        match self.parse(self.document.to_string()) {
            Ok(config) if self.broken_test(&config).is_none() => {
                self.profile = config.profile(&self.profile.name)?.clone();
                self.config = config;
            }
            _ => self.document = before,
        }
        Ok(())
    }

    pub fn parse(&self, text: String) -> Result<Config> {
        let source =
            Source { name: "the learned config".into(), text, directory: self.source.directory.clone() };
        Config::parse(&source, &self.options)
    }

    /// The first of the user's tests that fails under `config`, with what it got.
    pub fn broken_test(&self, config: &Config) -> Option<(&Test, Option<Explanation>)> {
        self.tests.iter().find_map(|(profile, test)| Some((test, failure(config, profile, test)?)))
    }

    /// The whole text, with `notes` at its end and these after the user's own rules and tests.
    pub fn with(&self, notes: &str, rules: &[Entry], tests: &[Entry]) -> Result<String> {
        let (mut document, mut end) = (self.document.clone(), notes.to_owned());
        let (section, is_inline) = section_of(&mut document, &self.profile.name)?;
        for (key, entries) in [("rule", rules), ("test", tests)] {
            if is_inline && !entries.is_empty() && !section.contains_key(key) {
                section.insert(key, toml_edit::value(Array::new()));
            }
            // A list that is written in brackets cannot go on under a header.
            if let Some(list) = section.get_mut(key).and_then(Item::as_array_mut) {
                entries.iter().try_for_each(|entry| push_inline(list, entry))?;
                continue;
            }
            let header = match self.profile.name.as_str() {
                DEFAULT_PROFILE => key.to_owned(),
                name => format!("profile.{}.{key}", toml_edit::Key::new(name)),
            };
            end.extend(
                entries.iter().map(|Entry { comment, keys }| format!("\n{comment}[[{header}]]\n{keys}")),
            );
        }
        Ok(format!("{}\n\n{end}", document.to_string().trim_matches('\n')))
    }

    fn policy(&mut self) -> Result<&mut dyn TableLike> {
        let (section, _) = section_of(&mut self.document, &self.profile.name)?;
        if !section.contains_key("policy") {
            section.insert("policy", toml_edit::table());
        }
        section.get_mut("policy").and_then(Item::as_table_like_mut).context("`policy` is no table")
    }
}

/// None if the test passes. Otherwise its verdict, if it got one.
fn failure(config: &Config, profile: &str, test: &Test) -> Option<Option<Explanation>> {
    match config.profile(profile).and_then(|profile| explain(config, profile, test, "")) {
        Ok(got) if got.verdict == test.expect => None,
        got => Some(got.ok()),
    }
}

/// The profile's table, and whether it is written in braces.
fn section_of<'a>(document: &'a mut DocumentMut, profile: &str) -> Result<(&'a mut dyn TableLike, bool)> {
    let section = match profile {
        DEFAULT_PROFILE => Some(document.as_item_mut()),
        name => document.get_mut("profile").and_then(|profiles| profiles.get_mut(name)),
    };
    let is_inline = section.as_ref().is_some_and(|section| section.is_value());
    Ok((section.and_then(Item::as_table_like_mut).context("the profile is no table")?, is_inline))
}

fn push_inline(list: &mut Array, entry: &Entry) -> Result<()> {
    let table = entry.keys.parse::<DocumentMut>()?.into_table().into_inline_table();
    // What follows the last comma may be a comment on the last item.
    let before = list.trailing().as_str().unwrap_or_default().trim_end();
    let comment: String = entry.comment.lines().map(|line| format!("  {line}\n")).collect();
    let prefix = format!("{before}\n{comment}  ");
    list.push_formatted(Value::from(table).decorated(prefix, ""));
    list.set_trailing_comma(true);
    list.set_trailing("\n");
    Ok(())
}

/// Keeps the comments around it.
fn replace(old: &mut Value, mut new: Value) {
    *new.decor_mut() = old.decor().clone();
    *old = new;
}

fn anchor_table(table: &mut dyn TableLike, is_isolation: bool, directory: &Path) {
    for (key, item) in table.iter_mut() {
        let key = key.get();
        let is_path = PATH_KEYS.contains(&key) || (is_isolation && key != "mode");
        match item {
            // A test's arguments are data.
            Item::ArrayOfTables(_) | Item::Value(Value::Array(_)) if key == "test" => {}
            Item::Table(table) => anchor_table(table, key == "isolation", directory),
            Item::Value(Value::InlineTable(table)) => anchor_table(table, key == "isolation", directory),
            Item::ArrayOfTables(tables) => {
                tables.iter_mut().for_each(|table| anchor_table(table, false, directory))
            }
            Item::Value(value) => {
                let values = match value {
                    Value::Array(list) => list.iter_mut().collect(),
                    one => vec![one],
                };
                for (index, value) in values.into_iter().enumerate() {
                    // A program with no slash in its name is looked for on the PATH.
                    let is_program = key == "command"
                        && index == 0
                        && value.as_str().is_some_and(|name| name.contains('/'));
                    if let Some(table) = value.as_inline_table_mut() {
                        anchor_table(table, false, directory);
                    } else if is_path || is_program {
                        anchor(value, directory);
                    }
                }
            }
            Item::None => {}
        }
    }
}

fn anchor(value: &mut Value, directory: &Path) {
    let is_relative = |path: &&Path| {
        path.is_relative() && !["~", "$HOME", "${HOME}"].iter().any(|home| path.starts_with(home))
    };
    let absolute = value.as_str().map(Path::new).filter(is_relative).map(|path| directory.join(path));
    if let Some(absolute) = absolute.as_deref().and_then(Path::to_str) {
        replace(value, absolute.into());
    }
}
