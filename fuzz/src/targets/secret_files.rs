//! A secret that a file's own kind of parser would read under a secret's name is not in the copy that an agent gets.
//!
//! The first byte picks the format. In the rest, `~` stands for a credential's key, `^` for a secret that Tollgate does
//! not know, `|` for a URL with that secret as its password, and `%` for a private key with it inside.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use serde_json::Value;
use tollgate::base::redact::is_secret_name;
use tollgate::config::environment::Environment;
use tollgate::config::source::Source;
use tollgate::config::{Config, Options, dotenv};
use tollgate::credential::keyring::Keyring;
use tollgate::credential::stand_in::mint;
use tollgate::launch::dotenv_rewrite::SecretRewriter;
use tollgate::launch::environment::{Prepared, Secrets, looks_secret, prepare};
use tollgate::sandbox::Disguise;
use tollgate::sandbox::names::Format;

use super::models::pick;

const KEY: &str = "sk-9fK2mQ7xW4zR8tB1nV6cY3";
const SECRET: &str = "Zq81xWv7-Lm40pKd93RtY5";
const URL: &str = "https://kim:Zq81xWv7-Lm40pKd93RtY5@a.test/b";
const PEM: &str = "-----BEGIN PRIVATE KEY-----Zq81xWv7-Lm40pKd93RtY5-----END PRIVATE KEY-----";
const VARIABLE: &str = "OPENAI_API_KEY";

static RUN: LazyLock<(Environment, Keyring, Prepared)> = LazyLock::new(|| {
    let outer = Environment::from([(VARIABLE, KEY)]);
    let keyring = Keyring::new(outer.clone());
    keyring.remember(KEY).unwrap();
    let secrets =
        Secrets::new(&Config::parse(&Source::default(), &Options::default()).unwrap(), &keyring, &[]);
    let prepared = prepare(&outer, [(VARIABLE.into(), mint(Some(KEY), None))].into(), secrets).unwrap();
    (outer, keyring, prepared)
});

pub fn check(input: &[u8]) {
    let [format, template @ ..] = input else { return };
    let Some(template) = str::from_utf8(template).ok().filter(|text| !text.contains(SECRET)) else { return };
    let format = *pick(&[Format::Lines, Format::Settings, Format::Npmrc, Format::GitConfig], *format);
    // As a file is read.
    let text = template
        .replace('\r', "\n")
        .replace('~', KEY)
        .replace('^', SECRET)
        .replace('|', URL)
        .replace('%', PEM);

    let ((outer, keyring, prepared), stand_ins) = (&*RUN, &BTreeMap::new());
    let rewriter = SecretRewriter { outer, prepared, keyring, stand_ins, withheld: Default::default() };
    let shown = rewriter.rewrite(format, &text).text;
    assert!(!shown.contains(KEY), "{shown:?}");

    let given = values(format, &text);
    // With a second copy, there is no telling which one is left.
    if text.matches(SECRET).count() == 1 && given.iter().any(|(name, value)| must_hide(format, name, value)) {
        assert!(!shown.contains(SECRET), "{text:?} became {shown:?}");
    }
    if format == Format::Settings && serde_json::from_str::<Value>(&text).is_ok() {
        assert!(serde_json::from_str::<Value>(&shown).is_ok(), "{text:?} became {shown:?}");
    }
}

fn must_hide(format: Format, name: &str, value: &str) -> bool {
    // npm puts the registry before the name.
    let name = name.rsplit_once(':').filter(|_| format == Format::Npmrc).map_or(name, |(_, name)| name);
    let is_plain = !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c));
    let is_header = format == Format::GitConfig && name.eq_ignore_ascii_case("extraheader");
    // git's `signingkey` only names a key.
    let is_named = is_secret_name(name) && looks_secret(name, value) && name != "signingkey";
    is_plain
        && (value == URL
            || (value == PEM && matches!(format, Format::Lines | Format::Settings))
            || (is_named && value == SECRET)
            || (is_header && value.strip_prefix("Authorization: Bearer ") == Some(SECRET)))
}

/// Each name with its value, as the program that the file is for reads them.
fn values(format: Format, text: &str) -> Vec<(String, String)> {
    match format {
        Format::Lines => {
            let entries = dotenv::parse(text, &Environment::default()).entries.into_iter();
            // A reference holds no secret itself.
            entries
                .filter(|it| text[it.span.clone()].contains(SECRET))
                .map(|it| (it.name, it.value))
                .collect()
        }
        // The rewriter has no full parser. It undoes no escapes, and takes any three quotes for a string's start or end.
        Format::Settings if ["\\u", "\\U", "\\x", "\\\"\"\""].iter().any(|it| text.contains(it)) => {
            Vec::new()
        }
        Format::Settings if comments(text).any(|it| it.contains("\"\"\"") || it.contains("'''")) => {
            Vec::new()
        }
        Format::Settings => {
            let tree = serde_json::from_str(text).or_else(|_| toml::from_str(text));
            strings("", &tree.unwrap_or_default())
        }
        _ => {
            let lines = text.lines().filter_map(|line| line.split_once('='));
            let trimmed = |part: &str| part.trim_matches([' ', '\t']).to_owned();
            let unquoted = |it: String| {
                it.strip_prefix('"').and_then(|it| it.strip_suffix('"')).map(String::from).unwrap_or(it)
            };
            lines.map(|(name, value)| (trimmed(name), unquoted(trimmed(value)))).collect()
        }
    }
}

fn comments(text: &str) -> impl Iterator<Item = &str> {
    text.lines().filter_map(|line| Some(line.split_once('#')?.1))
}

fn strings(name: &str, value: &Value) -> Vec<(String, String)> {
    match value {
        Value::String(text) => vec![(name.into(), text.clone())],
        Value::Array(items) => items.iter().flat_map(|item| strings("item", item)).collect(),
        Value::Object(members) => members.iter().flat_map(|(name, member)| strings(name, member)).collect(),
        _ => Vec::new(),
    }
}
