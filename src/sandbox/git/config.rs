//! git's config files. git itself reads them, so that Tollgate cannot understand one differently.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::Git;

pub const MAX_CONFIG: u64 = 4 << 20;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Entry {
    /// `section.name` or `section.subsection.name`. Only the subsection can have capitals.
    pub key: String,
    pub value: String,
}

impl Entry {
    pub fn parts(&self) -> (&str, Option<&str>, &str) {
        let (section, rest) = self.key.split_once('.').unwrap_or(("", &self.key));
        rest.rsplit_once('.').map_or((section, None, rest), |(middle, name)| (section, Some(middle), name))
    }

    pub fn is_include(&self) -> bool {
        matches!(self.parts(), ("include" | "includeif", _, "path"))
    }

    /// The value as a path, where a relative one starts at `base`.
    pub fn path_from(&self, base: &Path) -> PathBuf {
        match self.value.strip_prefix("~/").zip(std::env::home_dir()) {
            Some((rest, home)) => home.join(rest),
            None => base.join(&self.value),
        }
    }
}

impl Git {
    /// Includes are listed, and not followed.
    pub fn parse(&self, config: &[u8]) -> Result<Vec<Entry>> {
        Ok(entries(&self.run(
            "/".as_ref(),
            &["config", "--file", "-", "--no-includes", "--null", "--list"],
            config,
        )?))
    }

    /// With what the file includes when git is run in `directory`.
    pub fn read(&self, file: &Path, directory: &Path) -> Result<Vec<Entry>> {
        let words = ["config", "--includes", "--null", "--list", "--file"].map(OsStr::new);
        Ok(entries(&self.run(directory, &[&words[..], &[file.as_os_str()]].concat(), &[])?))
    }

    /// Gives a key these values, and leaves the rest of the file as it is written.
    pub fn set(&self, file: &Path, key: &str, values: &[&str]) -> Result<()> {
        let change = |words: &[&str]| {
            let start = [OsStr::new("config"), "--file".as_ref(), file.as_os_str()];
            self.run(
                "/".as_ref(),
                &Vec::from_iter(start.into_iter().chain(words.iter().map(OsStr::new))),
                &[],
            )
        };
        match values.split_first() {
            Some((first, _)) => change(&["--replace-all", key, first])?,
            None => change(&["--unset-all", key])?,
        };
        values.iter().skip(1).try_for_each(|value| change(&["--add", key, value]).map(drop))
    }
}

fn entries(listing: &[u8]) -> Vec<Entry> {
    let entry = |item: &str| {
        let (key, value) = item.split_once('\n').unwrap_or((item, "true"));
        Entry { key: key.into(), value: value.into() }
    };
    String::from_utf8_lossy(listing).split_terminator('\0').map(entry).collect()
}

pub fn to_text<'a>(entries: impl IntoIterator<Item = &'a Entry>) -> String {
    let quoted =
        |text: &str| format!("\"{}\"", text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n"));
    let (mut text, mut open) = (String::new(), None);
    for entry in entries {
        let (section, middle, name) = entry.parts();
        if open.replace((section, middle)) != Some((section, middle)) {
            text +=
                &format!("[{section}{}]\n", middle.map(|it| format!(" {}", quoted(it))).unwrap_or_default());
        }
        text += &format!("\t{name} = {}\n", quoted(&entry.value));
    }
    text
}
