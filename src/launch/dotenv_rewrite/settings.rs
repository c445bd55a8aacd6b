//! JSON and TOML. Only strings are touched, so comments and layout stay, and a file need not be valid.

use std::sync::LazyLock;

use regex::{Captures, Regex};

use super::{Rewriter, looks_random};
use crate::base::redact::is_secret_name;
use crate::config::dotenv::pattern;

const QUOTES: [char; 2] = ['"', '\''];

impl Rewriter<'_> {
    pub(super) fn settings(&mut self, text: &str) -> String {
        static STRING: LazyLock<Regex> = LazyLock::new(|| {
            pattern(
                r#"(?x)(?:(?<name>(?-u:[\w.-]+|"[\w.-]+"|'[\w.-]+'))\s*[:=]\s*)?
                   (?<string>(?<long>"""(?s:.)*?"{3,5}|'''(?s:.)*?'{3,5})|"(?:[^"\\\n]|\\.)*"|'[^'\n]*')"#,
            )
        });
        // In a list of arguments, the name is the string before.
        let mut flag = String::new();
        let rewrite = |found: &Captures<'_>| {
            let (whole, string) = (&found[0], &found["string"]);
            let quote = &string[..if found.name("long").is_some() { 3 } else { 1 }];
            let value = &string[quote.len()..string.len() - quote.len()];
            let name = found
                .name("name")
                .map_or_else(|| std::mem::take(&mut flag), |it| it.as_str().trim_matches(QUOTES).to_owned());
            if value.starts_with('-') {
                flag = value.to_owned();
            }
            let shown =
                if quote.len() == 1 { self.setting(&name, value) } else { self.long_setting(&name, value) };
            let Some(shown) = shown else { return whole.to_owned() };
            format!("{}{quote}{shown}{quote}", &whole[..whole.len() - string.len()])
        };
        STRING.replace_all(text, rewrite).into_owned()
    }

    /// What TOML has between triple quotes. It may be a document with strings of its own.
    fn long_setting(&mut self, name: &str, value: &str) -> Option<String> {
        if value.contains(QUOTES) && !is_secret_name(name) {
            return Some(self.settings(value));
        }
        let text = value.trim_matches(|c: char| c.is_whitespace() || c == '\\');
        self.setting(name, text).map(|shown| value.replacen(text, &shown, 1))
    }

    /// Names such as `env_key` and `auth_mode` are common here, so the value must look the part too, unless the name
    /// is that of a variable or a password.
    fn setting(&mut self, name: &str, value: &str) -> Option<String> {
        let scheme =
            ["Bearer ", "Basic ", "token "].into_iter().find(|it| value.starts_with(it)).unwrap_or_default();
        let secret = &value[scheme.len()..];
        let is_explicit = !name.contains(char::is_lowercase) || name.to_lowercase().ends_with("password");
        let is_named = (is_explicit || !scheme.is_empty() || looks_random(secret)) && is_secret_name(name);
        if secret.starts_with('$') {
            None
        } else if secret.contains(' ') && !is_named && !secret.contains("PRIVATE KEY-----") {
            // A command line, whose escapes must stay.
            let words: Vec<_> = value.split('\\').map(|part| self.without_strays(part)).collect();
            Some(words.join("\\"))
        } else if self.must_withhold(if is_named { name } else { "" }, secret) {
            let shown = self.replacement(name, secret);
            self.done.withheld.extend(
                (is_named && self.live(secret).is_none() && shown != secret).then(|| name.to_owned()),
            );
            Some(format!("{scheme}{shown}"))
        } else {
            // Such as `--token=..`, or a URL with a key in its query.
            (secret.contains('=') && !secret.contains('\\')).then(|| self.without_strays(value))
        }
    }
}
