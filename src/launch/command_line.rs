//! The agent's command line as a run's record keeps it: as it would be typed, without its secrets.

use std::cmp::Reverse;
use std::ffi::OsString;

use super::environment::looks_secret;
use crate::base::redact::{self, is_secret_name};
use crate::base::text::shorten;
use crate::config::environment::Environment;
use crate::credential::stand_in::is_secret_value;
use crate::run::description::MAX_COMMAND_LINE;

const MASK: &str = "***";
/// A shorter value of a variable may be an ordinary word.
const SHORTEST_SECRET: usize = 8;

pub fn masked(command: &[OsString], env: &Environment) -> String {
    let variables = env.iter().filter_map(|(name, value)| Some((name.to_str()?, value.to_str()?.trim())));
    let mut secrets: Vec<_> = variables
        .filter(|(name, value)| value.len() >= SHORTEST_SECRET && looks_secret(name, value))
        .map(|(_, value)| value)
        .collect();
    // One may contain another.
    secrets.sort_by_key(|secret| Reverse(secret.len()));

    let (mut words, mut is_secret) = (Vec::new(), false);
    for argument in command.iter().map(|argument| argument.to_string_lossy()) {
        if (is_secret && !argument.starts_with("--")) || argument.contains("PRIVATE KEY-----") {
            words.push(MASK.to_owned());
        } else {
            let text = secrets.iter().fold(argument.to_string(), |text, secret| text.replace(secret, MASK));
            words.push(quoted(&mask_words(&redact::text(&text))));
        }
        is_secret = takes_secret(&argument);
    }
    // Some secrets show only across arguments, as in `curl -u name:password`.
    shorten(&redact::text(&words.join(" ")), MAX_COMMAND_LINE).into_owned()
}

/// Whether it is a flag such as `--api-key`, whose value is the next word.
fn takes_secret(word: &str) -> bool {
    word.starts_with('-') && !word.contains(['=', ' ']) && is_secret_name(word)
}

/// An argument may be a whole script, as after `sh -c`.
fn mask_words(text: &str) -> String {
    let is_gap = |c: char| c.is_whitespace() || "'\"=;,()".contains(c);
    let (mut masked, mut is_secret) = (String::with_capacity(text.len()), false);
    for piece in text.split_inclusive(is_gap) {
        let word = piece.trim_end_matches(is_gap);
        let is_key = !word.contains("://") && is_secret_value(word);
        let must_hide = is_key || (is_secret && !word.is_empty() && !word.starts_with("--"));
        masked.extend([if must_hide { MASK } else { word }, &piece[word.len()..]]);
        is_secret = if word.is_empty() { is_secret } else { takes_secret(word) };
    }
    masked
}

fn quoted(word: &str) -> String {
    let is_plain = |c: char| c.is_alphanumeric() || "_-./:=@%+,".contains(c);
    if !word.is_empty() && word.replace(MASK, "").chars().all(is_plain) {
        word.to_owned()
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}
