//! `.env` files, and others that are made of `NAME=value`.

use std::sync::LazyLock;

use regex::{Captures, Regex};

use super::Rewriter;
use crate::config::aws_clients::bypasses_stand_in;
use crate::config::dotenv::{self, pattern};
use crate::credential::stand_in::{mint, occurs_in};

impl Rewriter<'_> {
    pub(super) fn lines(&mut self, text: &str) -> String {
        static PRIVATE_KEY: LazyLock<Regex> = LazyLock::new(|| {
            pattern(r"(?s)-----BEGIN [A-Z ]*PRIVATE KEY-----.*?-----END [A-Z ]*PRIVATE KEY-----")
        });
        static REFERENCE: LazyLock<Regex> = LazyLock::new(|| pattern(r#"^[^=]*=\s*"?\$\{?\w+\}?"?$"#));

        let text = PRIVATE_KEY.replace_all(text, mint(None, None));
        let (mut shown, mut at) = (String::new(), 0);
        for entry in dotenv::parse(&text, self.of.outer).entries {
            let (name, value, written) = (&entry.name, &entry.value, &text[entry.span.clone()]);
            if bypasses_stand_in(name, &self.of.prepared.own) && !self.of.prepared.secrets.is_passed(name) {
                shown += &self.without_strays(&text[at..entry.span.start]);
                at = entry.span.end;
                continue;
            }
            // A program may let the file override its environment, or keep a key under a second name.
            let mut replacement = self.of.prepared.own.get(name).cloned().or_else(|| self.live(value));
            if let Some(own) = replacement.as_ref().filter(|own| occurs_in(own) && !value.contains(*own)) {
                // The file may have another key than the one that the run uses.
                let own = own.clone();
                self.stand_in(name, value);
                replacement = Some(own);
            } else if replacement.is_none() && !REFERENCE.is_match(written) && self.must_withhold(name, value)
            {
                replacement = Some(self.replacement(name, value)).filter(|it| it != value);
                self.done.withheld.extend(replacement.as_ref().map(|_| name.clone()));
            }
            if let Some((replacement, (head, old))) = replacement.zip(written.split_once('=')) {
                let quote = old
                    .trim_start()
                    .get(..1)
                    .filter(|it| ["'", "\""].contains(it) && replacement.contains("://"));
                let (before, quote) =
                    (self.without_strays(&text[at..entry.span.start]), quote.unwrap_or_default());
                shown += &format!("{before}{head}={quote}{replacement}{quote}");
                at = entry.span.end;
            }
        }
        shown + &self.without_strays(&text[at..])
    }

    /// A login that opens nothing would have the registry refuse even public packages, so it is left out.
    pub(super) fn npmrc(&mut self, text: &str) -> String {
        let mut shown = String::new();
        for line in text.split_inclusive('\n') {
            match line
                .split_once('=')
                .filter(|(name, _)| name.contains("_auth") || name.contains("_password"))
            {
                Some((_, value)) if value.trim().trim_matches('"').starts_with("${") => shown += line,
                Some((name, value)) => {
                    let value = value.trim().trim_matches(['"', '\'']);
                    self.stand_in(name, value);
                    shown.extend(self.live(value).map(|live| format!("{name}={live}\n")));
                }
                None => shown += &self.without_strays(line),
            }
        }
        shown
    }

    /// Secrets also linger in comments, in lines of shell, and inside other values.
    pub(super) fn without_strays(&mut self, text: &str) -> String {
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
            if is_likely
                && !value.starts_with('$')
                && !occurs_in(value)
                && self.must_withhold(&named[1], value)
            {
                shown += &text[at..start];
                shown += &written.as_str().replacen(value, &self.replacement(&named[1], value), 1);
                at = start + written.len();
            }
        }
        shown += &text[at..];
        let unless_secret =
            |word: &Captures<'_>| match !occurs_in(&word[0]) && self.must_withhold("", &word[0]) {
                true => self.replacement("", &word[0]),
                false => word[0].to_owned(),
            };
        WORD.replace_all(&shown, unless_secret).into_owned()
    }
}
