//! The encodings in which a key can appear.

use base64::Engine;
use base64::engine::general_purpose::{STANDARD_NO_PAD, URL_SAFE_NO_PAD};

/// A run of letters and digits this long is looked for by itself, whatever is done to the punctuation around it.
const SHORTEST_RUN: usize = 16;
const LONG_TOKEN: usize = 256;

/// If two forms give the same text, the variant that is listed first applies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Form {
    /// The whole key, perhaps escaped. It can be replaced by a key of any length.
    Text,
    /// The whole key in base64 or hex. It can be replaced only by text of the same length.
    Encoded,
    Part,
}

pub fn of(key: &str) -> impl Iterator<Item = (String, Form)> {
    let whole = as_text(key).into_iter().map(|text| (text, Form::Text));
    let packed = packed(key).into_iter().map(|text| (text, Form::Encoded));
    whole.chain(packed).chain(parts(key).map(|part| (part.to_owned(), Form::Part)))
}

fn as_text(key: &str) -> Vec<String> {
    let json = serde_json::Value::from(key).to_string();
    let json = &json[1..json.len() - 1];
    // Host and header names reach Tollgate in lower case.
    let mut forms = vec![key.to_owned(), key.to_ascii_lowercase(), json.to_owned(), json.replace('/', "\\/")];
    let mut escape = |text: &str, keep: &dyn Fn(char) -> bool, escaped: fn(char, bool) -> String| {
        for upper in [false, true] {
            let each = text.chars().map(|c| if keep(c) { c.to_string() } else { escaped(c, upper) });
            forms.push(each.collect());
        }
    };
    // Encoders differ in which characters they leave alone.
    for kept in [None, Some(""), Some("-_."), Some("-_.~"), Some("-_.~/"), Some("-_.*"), Some("-_.~!*'()")] {
        let keep = |c: char| kept.is_some_and(|kept| c.is_ascii_alphanumeric() || kept.contains(c));
        escape(key, &keep, percent_escape);
        escape(key, &keep, json_escape);
    }
    // The JSON of Python, Go, Gson and .NET.
    for special in ["", "<>&", "<>&='", "<>&+'`"] {
        escape(json, &|c| c.is_ascii() && !special.contains(c), json_escape);
    }
    let in_forms: Vec<_> = forms.iter().map(|form| form.replace("%20", "+")).collect();
    forms.extend(in_forms);
    forms
}

fn percent_escape(c: char, upper: bool) -> String {
    let each = |byte| if upper { format!("%{byte:02X}") } else { format!("%{byte:02x}") };
    c.to_string().bytes().map(each).collect()
}

fn json_escape(c: char, upper: bool) -> String {
    let each = |unit: &u16| if upper { format!("\\u{unit:04X}") } else { format!("\\u{unit:04x}") };
    c.encode_utf16(&mut [0; 2]).iter().map(each).collect()
}

fn packed(key: &str) -> Vec<String> {
    let mut forms = vec![hex::encode(key), hex::encode_upper(key)];
    // Inside longer base64 a key can start at three offsets. The characters at its edges depend on its neighbours.
    for (offset, shared) in [(0, 0), (1, 2), (2, 3)] {
        let padded = [&[0; 2][..offset], key.as_bytes()].concat();
        for engine in [STANDARD_NO_PAD, URL_SAFE_NO_PAD] {
            forms.push(engine.encode(&padded)[shared..padded.len() * 4 / 3].to_owned());
        }
    }
    forms
}

/// The substrings that are unique to this key. Overwriting one that other tokens share would damage those.
fn parts(key: &str) -> impl Iterator<Item = &str> {
    // Only the signature of a JWT is its own. Its header, claims and any prefix, such as GitHub's `ghs_APPID_`,
    // are in the issuer's other tokens too.
    let signed = key.rsplit_once('.').filter(|(signed, _)| has_encoded_json(signed));
    let own = signed.map_or(key, |(_, signature)| signature);
    // A long token, such as an AWS session's, opens with the name of its format.
    let is_format =
        move |run: &str| key.len() > LONG_TOKEN && run.len() < 2 * SHORTEST_RUN && key.starts_with(run);
    own.split(|c: char| !c.is_ascii_alphanumeric())
        .filter(move |run| run.len() >= SHORTEST_RUN && !is_format(run))
}

/// Whether it has `{"` in base64, or a word that starts with a brace and white space.
fn has_encoded_json(text: &str) -> bool {
    let mut words = text.split(|c: char| !c.is_ascii_alphanumeric());
    text.contains("eyJ")
        || words.any(|word| ["eyA", "ewo", "ew0"].iter().any(|start| word.starts_with(start)))
}
