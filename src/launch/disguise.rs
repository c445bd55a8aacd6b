//! The text of a `.env` file with stand-ins in place of its secrets, and all else as it was.

use std::sync::LazyLock;

use regex::{Captures, Regex};

use super::environment::Prepared;
use crate::config::aws_clients::bypasses_stand_in;
use crate::config::dotenv::{self, pattern};
use crate::config::environment::Environment;
use crate::credential::stand_in::{looks_like_one, mint};

/// `outer` has the real keys. Also returns the names whose stand-ins open nothing.
pub fn disguise(text: &str, outer: &Environment, prepared: &Prepared) -> (String, Vec<String>) {
    static PRIVATE_KEY: LazyLock<Regex> = LazyLock::new(|| {
        pattern(r"(?s)-----BEGIN [A-Z ]*PRIVATE KEY-----.*?-----END [A-Z ]*PRIVATE KEY-----")
    });
    static REFERENCE: LazyLock<Regex> = LazyLock::new(|| pattern(r#"^[^=]*=\s*"?\$\{?\w+\}?"?$"#));

    let text = PRIVATE_KEY.replace_all(text, mint(None, None));
    let (mut shown, mut dead, mut at) = (String::new(), Vec::new(), 0);
    for entry in dotenv::parse(&text, outer).entries {
        let (name, value, written) = (&entry.name, &entry.value, &text[entry.span.clone()]);
        if bypasses_stand_in(name, &prepared.own) && !prepared.secrets.is_passed(name) {
            shown += &without_strays(&text[at..entry.span.start], prepared);
            at = entry.span.end;
            continue;
        }
        // A program may let the file override its environment, or keep a key under a second name.
        let alias = || prepared.swapped.iter().find(|swapped| outer.get(swapped) == Some(value));
        let live = prepared.own.get(name).or_else(|| prepared.own.get(alias()?)).cloned();
        let is_secret = || {
            !value.is_empty() && !REFERENCE.is_match(written) && prepared.secrets.must_withhold(name, value)
        };
        let replacement = live
            .or_else(|| is_secret().then(|| mint(Some(value), None)).inspect(|_| dead.push(name.clone())));
        if let Some((replacement, (head, _))) = replacement.zip(written.split_once('=')) {
            shown +=
                &format!("{}{head}={replacement}", without_strays(&text[at..entry.span.start], prepared));
            at = entry.span.end;
        }
    }
    (shown + &without_strays(&text[at..], prepared), dead)
}

/// Secrets also linger in comments, in lines of shell, and inside other values.
fn without_strays(text: &str, prepared: &Prepared) -> String {
    static NAME: LazyLock<Regex> = LazyLock::new(|| pattern(r"([\w.-]+)[ \t]*([=:])[ \t]*"));
    static VALUE: LazyLock<Regex> = LazyLock::new(|| pattern(r#"\A(?:"[^"\n]*"|'[^'\n]*'|[^\s;&"']+)"#));
    static WORD: LazyLock<Regex> = LazyLock::new(|| pattern(r#"[^\s=#"']+"#));

    let (mut shown, mut at) = (String::new(), 0);
    for named in NAME.captures_iter(text) {
        let start = named.get_match().end();
        let Some(written) = VALUE.find(&text[start..]).filter(|_| start >= at) else { continue };
        let value = written.as_str().trim_matches(['"', '\'']);
        // After a colon there is more often prose.
        let is_likely = &named[2] == "=" || value.contains(|c: char| c.is_ascii_digit());
        let is_known = value.starts_with('$') || looks_like_one(value);
        if is_likely && !is_known && !value.is_empty() && prepared.secrets.must_withhold(&named[1], value) {
            shown += &format!("{}{}", &text[at..start], mint(Some(value), None));
            at = start + written.len();
        }
    }
    shown += &text[at..];
    let unless_secret = |word: &Captures<'_>| match !looks_like_one(&word[0])
        && prepared.secrets.must_withhold("", &word[0])
    {
        true => mint(Some(&word[0]), None),
        false => word[0].to_owned(),
    };
    prepared.secrets.scrub(&WORD.replace_all(&shown, unless_secret))
}
