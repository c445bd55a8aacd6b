//! git's config. A token that the run has no stand-in for is left out: a wrong one fails where none would do.

use std::sync::LazyLock;

use base64::prelude::*;
use regex::{Captures, Regex};

use super::{Rewriter, looks_random};
use crate::base::redact::is_secret_name;
use crate::config::dotenv::pattern;
use crate::credential::stand_in::is_secret_value;

impl Rewriter<'_> {
    pub(super) fn git_config(&mut self, text: &str) -> String {
        static HEADER: LazyLock<Regex> = LazyLock::new(|| {
            pattern(
                r#"(?i)\A(?<start>.*?extraheader\s*=\s*"?(?<name>[\w-]+):\s*(?:(?<scheme>\w+) +)?)(?<value>[\w.~+/=-]+)"#,
            )
        });
        let mut shown = String::new();
        for line in text.split_inclusive('\n') {
            match line.to_ascii_lowercase().contains("extraheader").then(|| HEADER.captures(line)).flatten() {
                Some(header) if is_secret_name(&header["name"]) => {
                    let is_basic =
                        header.name("scheme").is_some_and(|it| it.as_str().eq_ignore_ascii_case("basic"));
                    let live =
                        if is_basic { self.basic(&header["value"]) } else { self.token(&header["value"]) };
                    match live {
                        Some(live) => {
                            shown += &format!("{}{live}{}", &header["start"], &line[header[0].len()..])
                        }
                        None => {
                            shown += &format!(
                                "{}\n",
                                line.split_inclusive(']')
                                    .next()
                                    .filter(|it| it.ends_with(']'))
                                    .unwrap_or_default()
                            )
                        }
                    }
                }
                _ if line.contains("://") && line.contains('@') => shown += &self.without_logins(line),
                _ if is_usual(line) => shown += line,
                _ => shown += &self.without_strays(line),
            }
        }
        shown
    }

    fn without_logins(&mut self, line: &str) -> String {
        static LOGIN: LazyLock<Regex> = LazyLock::new(|| pattern(r#"://([^/ \t"]+)@"#));
        let rewrite = |found: &Captures<'_>| match &found[1] {
            user if !user.contains(':') && !looks_random(user) && !is_secret_value(user) => {
                found[0].to_owned()
            }
            login => self.login(login).map_or("://".into(), |live| format!("://{live}@")),
        };
        LOGIN.replace_all(line, rewrite).into_owned()
    }

    fn basic(&mut self, encoded: &str) -> Option<String> {
        let login = String::from_utf8(BASE64_STANDARD.decode(encoded).ok()?).ok()?;
        self.login(&login).map(|live| BASE64_STANDARD.encode(live))
    }

    /// The token may be either half of `user:password`.
    fn login(&mut self, login: &str) -> Option<String> {
        let Some((user, password)) = login.split_once(':') else { return self.token(login) };
        match (self.token(user), self.token(password)) {
            (Some(user), live) => Some(format!("{user}:{}", live.unwrap_or_default())),
            (None, live) => {
                live.map(|live| format!("{}:{live}", if looks_random(user) { "git" } else { user }))
            }
        }
    }

    fn token(&mut self, token: &str) -> Option<String> {
        self.stand_in("", token);
        self.live(token)
    }
}

/// The lines that git itself writes hold no secret, and most configs have no others.
fn is_usual(line: &str) -> bool {
    #[rustfmt::skip]
    const NAMES: &[&str] = &[
        "repositoryformatversion", "filemode", "bare", "logallrefupdates", "fetch", "remote", "merge", "name", "email", "signingkey",
    ];
    match line.split_once('=') {
        Some((name, value)) => NAMES.contains(&name.trim()) || (name.trim() == "url" && !value.contains('=')),
        None => line.trim().is_empty() || (line.starts_with('[') && line.trim_end().ends_with(']')),
    }
}
