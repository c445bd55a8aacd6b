//! The variables that secrets are read from: the process's own, and those of a `.env` file that the user named.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::Path;
use std::sync::LazyLock;

use anyhow::{Context, Result, bail};
use regex::{Captures, Regex};

use super::source::read_text;

#[derive(Clone, Default)]
pub struct Environment(BTreeMap<OsString, OsString>);

impl Environment {
    pub fn of_process() -> Self {
        Self(std::env::vars_os().collect())
    }

    /// Reads `NAME=value` entries that each end in a zero byte, as the kernel keeps them.
    #[cfg(target_os = "linux")]
    pub fn from_block(block: &[u8]) -> Self {
        let text = String::from_utf8_lossy(block);
        let entries = text.split('\0').filter_map(|entry| entry.split_once('='));
        Self(entries.map(|(name, value)| (name.into(), value.into())).collect())
    }

    /// None if it is unset or blank.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(OsStr::new(name))?.to_str().map(str::trim).filter(|value| !value.is_empty())
    }

    pub fn first_of(&self, names: &[String]) -> Result<&str> {
        let value = names.iter().find_map(|name| self.get(name));
        value.with_context(|| format!("{} is not set in Tollgate's environment", names.join(" or ")))
    }

    pub fn iter(&self) -> impl Iterator<Item = (&OsString, &OsString)> {
        self.0.iter()
    }

    /// Adds the variables of a `.env` file. Those that are already set win.
    pub fn add_file(&mut self, path: &Path) -> Result<()> {
        let entries = read_text(path).and_then(|text| parse_dotenv(&text, self));
        for (name, value) in entries.with_context(|| format!("cannot read {}", path.display()))? {
            if self.get(&name).is_none() {
                self.0.insert(name.into(), value.into());
            }
        }
        Ok(())
    }
}

impl<const N: usize> From<[(&str, &str); N]> for Environment {
    fn from(pairs: [(&str, &str); N]) -> Self {
        Self(pairs.into_iter().map(|(name, value)| (name.into(), value.into())).collect())
    }
}

impl std::fmt::Debug for Environment {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_set().entries(self.0.keys()).finish()
    }
}

#[expect(clippy::expect_used, reason = "the patterns are constants, and the tests use each")]
fn pattern(source: &str) -> Regex {
    Regex::new(source).expect("a valid pattern")
}

/// Follows python-dotenv, which is what agent frameworks read these files with. The Rust crates for
/// this format differ from it on `$`, spaces and backslashes, all of which occur in keys.
fn parse_dotenv(text: &str, outer: &Environment) -> Result<BTreeMap<String, String>> {
    static LINE: LazyLock<Regex> = LazyLock::new(|| {
        pattern(
            r#"(?x)\A[\ \t]*(?:(?:export[\ \t]+)?(?<name>[^=\#\s]+)[\ \t]*
               (?:=[\ \t]*(?:'(?<single>(?:\\'|[^'])*)'|"(?<double>(?:\\(?s:.)|[^"\\])*)"|(?<bare>[^'"\s][^\n]*|)))?)?
               [\ \t]*(?:\#[^\n]*)?(?:\n|\z)"#,
        )
    });
    static COMMENT: LazyLock<Regex> = LazyLock::new(|| pattern(r"\s+#.*"));
    static ESCAPE: LazyLock<Regex> = LazyLock::new(|| pattern(r#"\\([\\'"nrt])"#));
    static VARIABLE: LazyLock<Regex> = LazyLock::new(|| pattern(r"\$\{([^}:]*)(?::-([^}]*))?\}"));

    let (mut entries, mut rest) = (BTreeMap::<String, String>::new(), text);
    while !rest.is_empty() {
        let Some(line) = LINE.captures(rest) else {
            bail!("line {} is not NAME=value", text[..text.len() - rest.len()].matches('\n').count() + 1);
        };
        rest = &rest[line[0].len()..];
        let value = match (line.name("single"), line.name("double"), line.name("bare")) {
            (Some(text), ..) => text.as_str().replace("\\'", "'").replace("\\\\", "\\"),
            (_, Some(text), _) => {
                let unescape = |escape: &Captures<'_>| match &escape[1] {
                    "n" => "\n".to_owned(),
                    "r" => "\r".to_owned(),
                    "t" => "\t".to_owned(),
                    other => other.to_owned(),
                };
                ESCAPE.replace_all(text.as_str(), unescape).into_owned()
            }
            (.., Some(text)) => COMMENT.replace(text.as_str(), "").trim_end().to_owned(),
            _ => continue,
        };
        let value = VARIABLE.replace_all(&value, |variable: &Captures<'_>| {
            let known = outer.get(&variable[1]).or(entries.get(&variable[1]).map(String::as_str));
            known.or(variable.get(2).map(|default| default.as_str())).unwrap_or_default().to_owned()
        });
        entries.insert(line["name"].trim_matches('\'').to_owned(), value.into_owned());
    }
    Ok(entries)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_env_files_as_python_dotenv_does() {
        let text = "# keys\n\nexport A=one two # note\nB = 'x#$y'\nC=\"l1\\nl2\nl3\" # note\nD=\nE\nF=${A}-${Z:-z}\nG=a#b$c";
        let entries = parse_dotenv(text, &Environment::default()).unwrap();
        let expected = [
            ("A", "one two"),
            ("B", "x#$y"),
            ("C", "l1\nl2\nl3"),
            ("D", ""),
            ("F", "one two-z"),
            ("G", "a#b$c"),
        ];
        assert_eq!(entries.iter().map(|(k, v)| (k.as_str(), v.as_str())).collect::<Vec<_>>(), expected);
        let error = parse_dotenv("A=1\nB=\"open\n", &Environment::default()).unwrap_err();
        assert_eq!(error.to_string(), "line 2 is not NAME=value");
    }
}
