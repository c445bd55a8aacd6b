//! The one place where secrets are masked in what Tollgate keeps or tells others: audit records, notices and log
//! lines. The audit chain and the notifiers take only the types below, which cannot be made without masking.

mod fields;
mod names;
pub mod tokens;

use std::borrow::Cow;
use std::ops::Deref;
use std::sync::{Arc, Weak};

use parking_lot::RwLock;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use self::names::{is_secret_field, is_secret_name};

/// The start of the label that replaces a stand-in. The label is no secret, and tells a reader which key was used.
pub const STAND_IN_LABEL: &str = "[stand-in";

/// A shorter key may be an ordinary word, and is not looked for.
pub const SHORTEST_KEY: usize = 12;

/// Real keys that this process has read.
pub trait KnownKeys: Send + Sync {
    /// None if `text` has no key.
    fn overwrite(&self, text: &str) -> Option<String>;
}

/// Process-wide, as the log is.
static KNOWN_KEYS: RwLock<Vec<Weak<dyn KnownKeys>>> = RwLock::new(Vec::new());

/// Masks these keys until `keys` is dropped.
pub fn register(keys: &Arc<impl KnownKeys + 'static>) {
    let (keys, mut all) = (Arc::downgrade(keys), KNOWN_KEYS.write());
    all.retain(|known| known.strong_count() > 0);
    all.push(keys);
}

/// Masks real keys, passwords in URLs, and the values of fields that are named like secrets.
pub fn text(text: &str) -> Cow<'_, str> {
    // Keys come first: with a part of one masked as a field, the rest would not be recognised.
    overwrite_keys(text).map_or_else(|| fields::mask(text), |rest| fields::mask(&rest).into_owned().into())
}

/// Only the real keys, for text that an agent is meant to read. None if it has none.
pub fn overwrite_keys(text: &str) -> Option<String> {
    let all = KNOWN_KEYS.read();
    let keyrings = all.iter().filter_map(Weak::upgrade);
    keyrings.fold(None, |clean, keys| keys.overwrite(clean.as_deref().unwrap_or(text)).or(clean))
}

/// JSON in which every string has passed [`text`].
#[derive(Default, Serialize, serde::Deserialize)]
pub struct RedactedJson(String);

impl RedactedJson {
    pub fn new(value: &impl Serialize) -> serde_json::Result<Self> {
        let mut json = Vec::with_capacity(512);
        serde_json::to_writer(&mut json, value)?;
        let json = String::from_utf8(json).map_err(serde::ser::Error::custom)?;
        // Every request makes a record. Without escapes, one search shows that none of its strings has a key.
        let has_no_key = !json.contains('\\') && overwrite_keys(&json).is_none();
        let mask = if has_no_key { fields::mask } else { text };
        let (mut masked, mut copied, mut at) = (String::new(), 0, 0);
        while let Some(gap) = json.as_bytes()[at..].iter().position(|byte| *byte == b'"') {
            let start = at + gap;
            // Most strings have no sign of a field before their closing quote.
            if let Some((length, b'"')) = fields::first_sign(&json[start + 1..]).filter(|_| has_no_key) {
                at = start + length + 2;
                continue;
            }
            at = start + fields::quoted_length(&json[start..]);
            let literal = &json[start..at];
            if has_no_key && !fields::may_have_field(literal.get(1..literal.len() - 1).unwrap_or_default()) {
                continue;
            }
            if let Cow::Owned(changed) = fields::map_string(literal, mask) {
                masked.extend([&json[copied..start], &changed]);
                copied = at;
            }
        }
        Ok(Self(if copied == 0 { json } else { masked + &json[copied..] }))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

/// A copy of a value in which every string, at any depth, has passed [`text`].
pub struct Redacted<T>(T);

impl<T: Serialize + DeserializeOwned> Redacted<T> {
    pub fn new(value: &T) -> serde_json::Result<Self> {
        serde_json::from_str(RedactedJson::new(value)?.as_str()).map(Self)
    }
}

impl<T> Deref for Redacted<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn masks_a_secret_however_it_is_written() {
        for (given, expected) in [
            (
                "to https://a.test/?q=1&access_token=X'y&z=2 now",
                "to https://a.test/?q=1&access_token=***&z=2 now",
            ),
            ("/?user%5Bpass%5D=X&%74oken=X&auth[a]=X", "/?user%5Bpass%5D=***&%74oken=***&auth[a]=***"),
            ("/?next=%2Fa%3Ftoken%3DX%26b%3D1&c=2", "/?next=%2Fa%3Ftoken%3D***%26b%3D1&c=2"),
            ("/?v=%7B%22token%22%3A+%22X%22%7D", "/?v=%7B%22token%22%3A%20%22***%22%7D"),
            (
                "/?v={%22token%22:%22X%22}&u=db%3A%2F%2Fa%3AX%40b",
                "/?v={%22token%22%3A%22***%22%7D&u=db%3A%2F%2Fa%3A***%40b",
            ),
            ("/?a=token%3DX&b=sig%253DX", "/?a=token%3D***&b=sig%253D***"),
            (
                "GET https://a:X@a.test/key=X/b;sig='X/c?key='X/Y&d=1",
                "GET https://a:***@a.test/key=***/b;sig=***/c?key=***&d=1",
            ),
            ("Endpoint=https://a.test/;AccountKey=X/Y==", "Endpoint=https://a.test/;AccountKey=***"),
            ("/#id_token=X", "/#id_token=***"),
            ("postgres://app:p@ss@db/app a@b", "postgres://app:***@db/app a@b"),
            ("PGPASSWORD='a b' psql --token=X -v", "PGPASSWORD=*** psql --token=*** -v"),
            ("curl -H 'Authorization: Bearer X' 'a?key=X'", "curl -H 'Authorization: ***' 'a?key=***'"),
            (r#"with {"a":1,"password":"x\"y","b":2}"#, r#"with {"a":1,"password":"***","b":2}"#),
            (
                r#"{ "apiKey" : 12, "secrets": [{"a":"]"}], "b": 2}"#,
                r#"{ "apiKey" : "***", "secrets": "***", "b": 2}"#,
            ),
            (r#"{"pass\u0077ord":"X"}"#, r#"{"pass\u0077ord":"***"}"#),
            (r#"["{\"token\":\"X\"}","a?b=1\u0026sig=X"]"#, r#"["{\"token\":\"***\"}","a?b=1&sig=***"]"#),
            (
                r#"{"dbPass":"X","privateKeyPem":"X","token1":"X"}"#,
                r#"{"dbPass":"***","privateKeyPem":"***","token1":"***"}"#,
            ),
            (r#"{"headers":["Authorization: Bearer X"]}"#, r#"{"headers":["Authorization: ***"]}"#),
            (
                r#"curl -d "{\"password\":\"X\"}" -u bob:X a"#,
                r#"curl -d "{\"password\":\"***\"}" -u bob:*** a"#,
            ),
            ("f({'password': 'X'}); secret = 'X'", "f({'password': '***'}); secret = ***"),
            ("clone https://0123456789abcdef@git.test/a", "clone https://***@git.test/a"),
            ("postgres://app:X#y@db postgres://app:X/y@db", "postgres://app:***@db postgres://app:***@db"),
            (r#"{"password":"cut sho…"#, r#"{"password":"***""#),
            (r#"{"url":"a?token=cut…"#, r#"{"url":"a?token=***"#),
        ] {
            assert_eq!(text(given), expected);
            assert_eq!(text(expected), expected);
        }
    }

    #[test]
    fn leaves_the_rest_alone() {
        for given in [
            "https://a.test:8443/@me?max_tokens=5&page_token=abc&token=&key=[stand-in for api]",
            r#"{"issue_key":"A-1","max_tokens":5,"auth":true,"token":null,"key":"[stand-in for api]"}"#,
            r#"The credential "api_key": it cannot be read; set `store.key = ".."`, or token == 1"#,
            "ssh://git@host/a",
            r#"ls; key="$(rm -rf build)"; token=`rm a`; docker run -u 1000:1000 a"#,
            "https://a.test/a%2fb?q=100%25+%ff%zz%é",
            r#"in boto3, `signature_version="s3v4"`"#,
        ] {
            assert_eq!(text(given), given);
        }
    }

    proptest! {
        #![proptest_config(crate::seeded(1000))]
        #[test]
        fn any_text_stays_one_json_string(given in r#"(token|%3D|%26|%22|%25| https|/|://|\\u0022|[a=&?"':,{}\[\]\\ é@%]){0,24}"#) {
            let masked = Redacted::new(&given).unwrap();
            prop_assert_eq!(masked.as_str(), text(&given));
        }
    }
}
