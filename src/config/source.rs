//! The text of a config file, and errors that point into it.

use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use serde::de::DeserializeOwned;

use crate::base::text::{did_you_mean, is_unseen, visible};

const MAX_FILE: u64 = 16 << 20;

#[derive(Debug, Default, PartialEq)]
pub struct Source {
    pub name: String,
    pub text: String,
    /// Relative paths in the file start here.
    pub directory: PathBuf,
}

impl Source {
    pub fn read(path: &Path) -> Result<Self> {
        let text = read_text(path).with_context(|| format!("cannot read the config {}", path.display()))?;
        let directory = std::path::absolute(path)?.parent().map(Path::to_owned).unwrap_or_default();
        Ok(Self { name: path.display().to_string(), text, directory })
    }

    pub fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        toml::from_str(&self.text).map_err(|error| {
            let span = error.span().unwrap_or(0..0);
            let message =
                self.pasting_fault(span.start).map_or_else(|| reword(error.message()), str::to_owned);
            self.error(span, &message)
        })
    }

    /// Diagnoses damage from pasting out of a web page or a chat, which the parser's own error would not explain.
    fn pasting_fault(&self, offset: usize) -> Option<&'static str> {
        self.text.parse::<toml::Table>().err()?;
        let line = self.text.lines().nth(self.text.get(..offset)?.matches('\n').count())?;
        let line = line.split('#').next()?;
        if line.trim_start().starts_with("```") {
            Some("this line is a Markdown fence; remove it, and the one that closes it")
        } else if line.contains(['“', '”', '‘', '’']) {
            Some("this line has curly quotes; type straight ones")
        } else if line.contains(|c| is_unseen(c) && c != '\t') {
            Some("this line has a no-break space or another unseen character; type it again")
        } else {
            None
        }
    }

    /// Gives the file, line and column. The line itself is left out, since it may hold a secret.
    pub fn error(&self, span: Range<usize>, message: &str) -> anyhow::Error {
        let before = self.text.get(..span.start).unwrap_or_default();
        let line = before.matches('\n').count() + 1;
        let column = before.rsplit('\n').next().unwrap_or_default().chars().count() + 1;
        anyhow!("{}:{line}:{column}: {}", visible(&self.name), message.trim_end())
    }

    pub fn resolve(&self, path: &mut PathBuf) {
        let in_home = ["~", "$HOME", "${HOME}"].into_iter().find_map(|home| path.strip_prefix(home).ok());
        *path = match (in_home, std::env::home_dir()) {
            (Some(rest), Some(home)) => home.join(rest),
            _ => self.directory.join(&*path),
        };
    }
}

/// Reads text as editors save it: with or without a byte-order mark, in UTF-8 or UTF-16, with any line ending.
pub fn read_text(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    std::io::Read::read_to_end(
        &mut std::io::Read::take(std::fs::File::open(path)?, MAX_FILE + 1),
        &mut bytes,
    )?;
    if bytes.len() as u64 > MAX_FILE {
        bail!("it is larger than {} MiB", MAX_FILE >> 20);
    }
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16(&bytes.as_chunks().0.iter().map(|pair| unit(*pair)).collect::<Vec<_>>()).ok()
    };
    let text = match bytes.as_slice() {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        _ => String::from_utf8(bytes).ok(),
    };
    let text = text.context("it is not UTF-8 text; save it as UTF-8")?;
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"))
}

/// Turns serde's wording into that of a config file, and adds a suggestion for a misspelt word.
///
/// This has to read the message: `toml::de::Error` keeps only text and a span, and getting at the field and the
/// alternatives would mean wrapping every method of the deserializer. The test below fails if the wording changes.
fn reword(message: &str) -> String {
    let mut quoted = message.split('`').skip(1).step_by(2);
    if message.starts_with("unknown ")
        && let Some(given) = quoted.next()
    {
        let known: Vec<&str> = quoted.collect();
        if known.contains(&"env") && message.starts_with("unknown variant") {
            // What was given may be the key itself, and is not repeated.
            return format!(
                "a secret is not written here; name its source, as in {{ env = \"NAME\" }}. The sources are: {}",
                known.join(", ")
            );
        }
        let kind = if message.starts_with("unknown field") { "key" } else { "value" };
        let suggestion = did_you_mean(given, known.iter().copied());
        return format!("unknown {kind} `{}`.{suggestion} Known here: {}", visible(given), known.join(", "));
    }
    if message.starts_with("invalid type: map, expected a sequence") {
        return "this section can repeat, so write its name in double brackets, as in [[rule]]".into();
    }
    message.replace("missing field", "missing key")
}

#[cfg(test)]
mod tests {
    use crate::config::Config;

    #[test]
    fn each_of_serdes_messages_is_still_recognised() {
        for (text, expected) in [
            ("[proxy]\nlisen = 1", "unknown key `lisen`."),
            ("[isolation]\nmode = 'of'", "unknown value `of`."),
            ("[rule]\nhost = 'a.test'", "write its name in double brackets"),
            ("[[price]]\ninput_per_mtok = 1", "missing key `model`"),
            ("[admin]\ntoken = 'hunter2'", "a secret is not written here"),
        ] {
            let message = Config::from_text(text).unwrap_err().to_string();
            assert!(message.contains(expected) && !message.contains("hunter2"), "{message}");
        }
    }
}
