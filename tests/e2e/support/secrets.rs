//! What every test checks as it ends: no real key is in its Tollgate's state directory or database, or in what
//! that printed to standard error or a terminal.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use tollgate::base::redact::is_secret_name;
use tollgate::credential::stand_in::looks_like_one;

use super::{Journal, Origin};

/// Anything shorter could be there by chance.
const SHORTEST: usize = 12;

/// What each process has printed, by its state directory.
static PRINTED: Mutex<Vec<(PathBuf, Journal<String>)>> = Mutex::new(Vec::new());

pub fn watch_output(command: &std::process::Command, output: &Journal<String>) {
    let state = command.get_envs().find_map(|(name, value)| value.filter(|_| name == "TOLLGATE_STATE_DIR"));
    PRINTED.lock().extend(state.map(|state| (state.into(), output.clone())));
}

/// The keys that a test has given to Tollgate, or that Tollgate has given to a server.
#[derive(Default)]
pub struct RealKeys {
    known: BTreeSet<String>,
    origins: Vec<Origin>,
}

impl RealKeys {
    pub fn add(&mut self, key: &str) {
        if key.len() >= SHORTEST && !looks_like_one(key) {
            self.known.insert(key.to_owned());
        }
    }

    pub fn is_empty(&self) -> bool {
        self.known.is_empty()
    }

    pub fn add_variable(&mut self, name: &str, value: &str) {
        if is_secret_name(name) {
            self.add(value);
        }
    }

    /// Adds the content of each `{ file = ".." }`.
    pub fn add_files(&mut self, config: &toml::Value, directory: &Path) {
        if let Some(file) = config.get("file").and_then(toml::Value::as_str) {
            fs::read_to_string(directory.join(file))
                .unwrap_or_default()
                .lines()
                .for_each(|line| self.add(line));
        }
        let inner = config.as_table().into_iter().flat_map(toml::Table::values);
        inner
            .chain(config.as_array().into_iter().flatten())
            .for_each(|value| self.add_files(value, directory));
    }

    /// Whatever this server receives in a header that is named like a secret counts, so minted keys do too.
    pub fn watch(&mut self, origin: &Origin) {
        self.origins.push(origin.clone());
    }

    pub fn assert_absent(&mut self, state: &Path) {
        for seen in std::mem::take(&mut self.origins).iter().flat_map(Origin::requests) {
            for (name, value) in &seen.headers {
                let value = String::from_utf8_lossy(value.as_bytes());
                self.add_variable(name.as_str(), value.rsplit(' ').next().unwrap());
            }
        }
        let printed: Vec<_> = PRINTED.lock().extract_if(.., |(of, _)| of == state).collect();
        for (_, output) in printed {
            self.assert_not_in(output.all().concat().as_bytes(), "Tollgate's output");
        }
        self.assert_not_under(state);
    }

    fn assert_not_under(&self, path: &Path) {
        match fs::read_dir(path) {
            // An agent's own changes to its packages. AgentVerse has a key in its source, and so in its bytecode.
            Ok(_) if path.ends_with("layers") => {}
            Ok(entries) => entries.flatten().for_each(|entry| self.assert_not_under(&entry.path())),
            Err(_) if path.is_file() => {
                self.assert_not_in(&fs::read(path).unwrap_or_default(), path.display())
            }
            Err(_) => {}
        }
    }

    pub fn assert_not_in(&self, content: &[u8], place: impl std::fmt::Display) {
        for key in &self.known {
            assert!(
                memchr::memmem::find(content, key.as_bytes()).is_none(),
                "the real key {key} is in {place}"
            );
        }
    }
}
