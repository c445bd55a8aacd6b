//! The text of a file with stand-ins in place of its secrets, and all else as it was.

mod git_config;
mod lines;
mod settings;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use regex::{Captures, Regex};

use super::environment::Prepared;
use crate::base::redact::is_secret_name;
use crate::base::text::some_of;
use crate::config::dotenv::pattern;
use crate::config::environment::Environment;
use crate::credential::keyring::Keyring;
use crate::credential::leak::KeyId;
use crate::credential::stand_in::mint;
use crate::sandbox::names::Format;
use crate::sandbox::{Disguise, Rewritten};

/// Each makes the search of all traffic slower to build.
const MAX_SEARCHED_PER_FILE: usize = 100;
/// A value under such a name is meant to be in web pages and requests.
const PUBLIC: [&str; 3] = ["PUBLIC", "PUBLISHABLE", "ANON"];

pub struct SecretRewriter<'a> {
    /// It has the real keys.
    pub outer: &'a Environment,
    pub prepared: &'a Prepared,
    pub keyring: &'a Keyring,
    /// The run's, by the name of their credential.
    pub stand_ins: &'a BTreeMap<String, String>,
    /// For each covered file, the names whose stand-ins open nothing.
    pub withheld: RefCell<Vec<(PathBuf, Vec<String>)>>,
}

impl Disguise for SecretRewriter<'_> {
    fn rewrite(&self, format: Format, text: &str) -> Rewritten {
        let mut rewriter = Rewriter { of: self, done: Rewritten::default() };
        let shown = match format {
            Format::Lines | Format::Settings if self.is_plainly_harmless(text) => text.to_owned(),
            Format::Lines => rewriter.lines(text),
            Format::Npmrc => rewriter.npmrc(text),
            Format::Settings => rewriter.settings(text),
            Format::GitConfig => rewriter.git_config(text),
            Format::Logins => String::new(),
            Format::Prose => self.keyring.scrubber().scrub_text(text).into_owned(),
        };
        Rewritten { text: self.prepared.secrets.scrub(&shown), ..rewriter.done }
    }

    fn covered(&self, path: &Path, Rewritten { withheld, secrets, .. }: &Rewritten) {
        if !withheld.is_empty() {
            let here = std::env::current_dir().unwrap_or_default();
            let path = path.strip_prefix(here).unwrap_or(path);
            self.withheld.borrow_mut().push((path.to_owned(), withheld.clone()));
        }
        let is_passed =
            |secret: &str| self.prepared.variables.values().any(|it| it.to_string_lossy().contains(secret));
        let searched = secrets.iter().map(String::as_str).filter(|secret| !is_passed(secret));
        if let Err(error) = self.keyring.remember_all(&Vec::from_iter(searched.take(MAX_SEARCHED_PER_FILE))) {
            tracing::warn!("the secrets in {} are not searched for in requests: {error}", path.display());
        }
    }
}

impl SecretRewriter<'_> {
    /// Most files are, and compiling the patterns would take longer than the rest of the start.
    fn is_plainly_harmless(&self, text: &str) -> bool {
        let mut words =
            text.split(|c: char| !c.is_alphanumeric() && !"_-.".contains(c)).filter(|it| !it.is_empty());
        let is_ours = |name: &str| self.prepared.own.contains_key(name) || name.starts_with("AWS_");
        !(text.contains("://") && text.contains('@'))
            && self.prepared.secrets.scrub(text) == text
            && !words.any(|word| {
                is_ours(word) || is_secret_name(word) || self.prepared.secrets.must_withhold(word, word)
            })
    }

    /// `advised` are the keys that have had their hint.
    pub fn announce(self, advised: &[String]) {
        let mut withheld = self.withheld.into_inner();
        // They are a credential's, so `--pass-env` would not pass them on.
        withheld.iter_mut().for_each(|(_, names)| names.retain(|name| !advised.contains(name)));
        withheld.retain(|(_, names)| !names.is_empty());
        if !withheld.is_empty() {
            let files =
                withheld.iter().map(|(path, names)| format!("{} ({})", path.display(), some_of(names)));
            tracing::info!("withheld in {} (--pass-env NAME passes one on)", some_of(&Vec::from_iter(files)));
        }
        if let Some((path, names)) = withheld.iter().find(|(path, _)| path.as_os_str() == ".env") {
            // The environment wins over a file, and has a hint of its own.
            let is_new = |name: &&String| self.outer.get(name).is_none();
            let names = Vec::from_iter(names.iter().filter(is_new).cloned());
            super::summary::name_presets(&names, Some(path), self.outer);
        }
    }
}

/// The work on one file.
struct Rewriter<'a> {
    of: &'a SecretRewriter<'a>,
    done: Rewritten,
}

impl Rewriter<'_> {
    fn must_withhold(&self, name: &str, value: &str) -> bool {
        !value.is_empty() && self.of.prepared.secrets.must_withhold(name, value)
    }

    /// The run's stand-in, if this is the key of one of its credentials.
    fn live(&self, value: &str) -> Option<String> {
        let SecretRewriter { outer, prepared, keyring, stand_ins, .. } = self.of;
        let by_variable = prepared.swapped.iter().find(|name| outer.get(name) == Some(value));
        let by_owner = || keyring.owners_of(KeyId::of(value)).iter().find_map(|name| stand_ins.get(name));
        by_variable.and_then(|name| prepared.own.get(name)).or_else(by_owner).cloned()
    }

    /// For a secret as a whole. It opens nothing, unless it stands for a credential's key.
    fn stand_in(&mut self, name: &str, secret: &str) -> String {
        self.live(secret).unwrap_or_else(|| {
            if looks_random(secret) && !PUBLIC.iter().any(|word| name.contains(word)) {
                self.done.secrets.push(secret.to_owned());
            }
            mint(Some(secret), None)
        })
    }

    /// A URL stays one, with its host, since a program may fail to start on anything else.
    fn replacement(&mut self, name: &str, value: &str) -> String {
        static URL: LazyLock<Regex> = LazyLock::new(|| {
            pattern(
                r"\A(?<scheme>[A-Za-z][\w+.:-]*://)(?:(?<user>[^/:]*?)(?::(?<password>[^/]*|\d*[^/\d]\S*))?@)?(?<host>[^/?@\s]*)(?<path>[^?\s]*)(?<query>\S*)\z",
            )
        });
        static PIECE: LazyLock<Regex> =
            LazyLock::new(|| pattern(r"(?:(?<field>[\w.-]+)=)?(?<value>[^/?&;=#]+=*)"));

        let Some(url) = URL.captures(value) else { return self.stand_in(name, value) };
        let login = match (url.name("user"), url.name("password")) {
            (Some(user), Some(password)) if !looks_random(user.as_str()) => {
                format!("{}:{}@", user.as_str(), self.stand_in(name, password.as_str()))
            }
            (Some(user), _) => format!("{}@", self.stand_in(name, user.as_str())),
            (None, _) => String::new(),
        };
        // With no login, it is the name that says there is a secret, and that could be any longer part.
        let may_be_secret = |piece: &str| looks_random(piece) || (login.is_empty() && piece.len() > 6);
        let rest = PIECE.replace_all(
            &value[url.name("path").map_or(0, |it| it.start())..],
            |piece: &Captures<'_>| {
                let (field, value) = (piece.name("field").map(|it| it.as_str()), &piece["value"]);
                match field.is_some_and(is_secret_name) || may_be_secret(value) {
                    true => {
                        field.map(|it| format!("{it}=")).unwrap_or_default() + &self.stand_in(name, value)
                    }
                    false => piece[0].to_owned(),
                }
            },
        );
        format!("{}{login}{}{rest}", &url["scheme"], &url["host"])
    }
}

/// Whether it is unlikely to turn up in traffic by chance, as `postgres` or `changeme` would.
fn looks_random(value: &str) -> bool {
    (16..=4096).contains(&value.len())
        && value.bytes().all(|byte| byte.is_ascii_graphic())
        && value.contains(|c: char| c.is_ascii_digit())
        && value.contains(|c: char| c.is_ascii_alphabetic())
        && !value.starts_with(['$', '/', '~', '.'])
}
