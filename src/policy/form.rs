//! `request.form`: a URL-encoded body, read only where servers agree on what it says.

use std::collections::HashMap;

use http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use http::{HeaderMap, Method};
use percent_encoding::percent_decode_str;

use crate::base::json::folded;
use crate::base::text::shorten;
use crate::matcher::condition::Condition;

/// PHP and Express drop the fields after this many.
const MAX_FIELDS: usize = 1000;
const MAX_NAME: usize = 1024;
pub const MEDIA_TYPE: &str = "application/x-www-form-urlencoded";

type Field = (String, String);

#[derive(Debug, Default)]
pub struct Form {
    fields: Vec<Field>,
    /// What a server finds that also splits at `;`.
    at_semicolons: Vec<Field>,
}

impl Form {
    /// An empty body is a form with no fields. An error says why the body is no form that can be trusted.
    pub fn parse(method: &Method, headers: &HeaderMap, content: &[u8]) -> Result<Self, String> {
        if content.is_empty() {
            return Ok(Self::default());
        }
        let is_latin = is_latin_form(headers)?;
        if ![Method::POST, Method::PUT, Method::PATCH].contains(method) {
            return Err(format!("many servers ignore the body of a {method} request"));
        }
        if headers.get_all(CONTENT_ENCODING).iter().any(|encoding| encoding != "identity") {
            return Err("it is compressed, and many servers would not decompress it".into());
        }
        let text = std::str::from_utf8(content).map_err(|_| "it is not UTF-8")?;
        // Some servers go by the content and not by its type.
        if text.trim_start().starts_with(['{', '[', '<', '\u{feff}']) || text.contains('\0') {
            return Err("it could be taken for JSON or XML".into());
        }
        let form = Self {
            fields: split(text, &['&'])?,
            at_semicolons: if text.contains(';') { split(text, &['&', ';'])? } else { Vec::new() },
        };
        if is_latin && !form.fields.iter().all(|(name, value)| name.is_ascii() && value.is_ascii()) {
            return Err("it is not UTF-8".into());
        }
        Ok(form)
    }

    pub fn values(&self) -> HashMap<String, String> {
        self.fields.iter().cloned().collect()
    }

    /// Fails if a server could act on another value than the one that the condition sees.
    pub fn check(&self, condition: &Condition, query: Option<&str>) -> Result<(), String> {
        let values: HashMap<&String, &String> =
            self.fields.iter().map(|(name, value)| (name, value)).collect();
        let query = query.unwrap_or_default();
        // Rails, Go and Java merge the query into the form, and disagree on which of them wins.
        let in_query = [split(query, &['&'])?, split(query, &['&', ';'])?].concat();
        let named = condition.form_fields();
        let spellings: Vec<_> = named.into_iter().flatten().map(|name| Spelling::of(name)).collect();
        let in_body = self.fields.iter().chain(&self.at_semicolons).map(|field| (field, "has two values"));
        for ((name, value), doubt) in in_body.chain(in_query.iter().map(|field| (field, "is in the query"))) {
            let doubt = if named.is_none_or(|named| named.contains(name)) {
                Some(doubt).filter(|_| values.get(name) != Some(&value))
            } else {
                let spelling = Spelling::of(name);
                Some("could be taken for one that it reads")
                    .filter(|_| spellings.iter().any(|it| it.is_like(&spelling)))
            };
            if let Some(doubt) = doubt {
                return Err(format!("the form field {:?} {doubt}", shorten(name, 60)));
            }
        }
        Ok(())
    }
}

/// Whether the form's charset is one that agrees with UTF-8 only on ASCII. Fails for any other body.
fn is_latin_form(headers: &HeaderMap) -> Result<bool, String> {
    let kinds: Vec<_> = headers.get_all(CONTENT_TYPE).iter().collect();
    let kind = if let [kind] = kinds[..] { kind.to_str().unwrap_or_default() } else { "" };
    match kind.to_ascii_lowercase().replace([' ', '"'], "").strip_prefix(MEDIA_TYPE) {
        Some("" | ";" | ";charset=utf-8" | ";charset=utf8") => Ok(false),
        Some(";charset=iso-8859-1" | ";charset=us-ascii") => Ok(true),
        _ => Err(format!("its type is not {MEDIA_TYPE} in UTF-8")),
    }
}

fn split(text: &str, separators: &[char]) -> Result<Vec<Field>, String> {
    if text.split(separators).count() > MAX_FIELDS {
        return Err(format!("it has more than {MAX_FIELDS} fields"));
    }
    let field = |field: &str| {
        let (name, value) = field.split_once('=').unwrap_or((field, ""));
        if name.len() > MAX_NAME {
            return Err(format!("a field's name has more than {MAX_NAME} bytes"));
        }
        Ok((decode(name)?, decode(value)?))
    };
    text.split(separators).filter(|field| !field.is_empty()).map(field).collect()
}

/// Servers repair a broken escape in different ways, and some read `%u0061` as `a`.
fn decode(text: &str) -> Result<String, String> {
    let is_escape =
        |rest: &str| rest.as_bytes().get(..2).is_some_and(|two| two.iter().all(u8::is_ascii_hexdigit));
    let spaced = text.replace('+', " ");
    match percent_decode_str(&spaced).decode_utf8() {
        Ok(decoded) if text.split('%').skip(1).all(is_escape) => Ok(decoded.into_owned()),
        _ => Err("it has a broken percent-escape".into()),
    }
}

/// A field's name as lenient servers read it.
struct Spelling {
    /// ASP.NET ignores letter case, and PHP turns dots and spaces into `_`.
    letters: String,
    /// Rails and Express read `items[0][price]` as a path, and take indexes loosely.
    path: Vec<String>,
}

impl Spelling {
    fn of(name: &str) -> Self {
        let name = folded(name);
        let steps = name.split(['[', ']', '.']).map(str::trim);
        Self {
            letters: name.chars().filter(|letter| letter.is_alphanumeric()).collect(),
            path: steps
                .filter(|step| !step.bytes().all(|byte| byte.is_ascii_digit()))
                .map(str::to_owned)
                .collect(),
        }
    }

    fn is_like(&self, other: &Self) -> bool {
        self.letters == other.letters
            || self.path.starts_with(&other.path)
            || other.path.starts_with(&self.path)
    }
}
