//! Finding the values of secret fields in text that quotes URLs, forms, commands and JSON. The text may have been
//! cut anywhere, so no parser can be used, and a value with no end is masked to the end of the text.

use std::borrow::Cow;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

use super::STAND_IN_LABEL;
use super::names::is_secret_field;

const MASK: &str = "***";
const JSON_MASK: &str = "\"***\"";
/// How deep JSON, URLs and percent-encoding may nest inside each other. Anything deeper is masked whole.
const MAX_DEPTH: usize = 6;
/// Of a longer name, only this much of its end counts.
const MAX_NAME: usize = 128;
const ENCODED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'*').remove(b'-').remove(b'.').remove(b'_');

/// After `kept` bytes, the next `length` are replaced by `with`.
struct Edit<'a> {
    kept: usize,
    length: usize,
    with: Cow<'a, str>,
}

pub fn mask(text: &str) -> Cow<'_, str> {
    if is_plain_url(text) { text.into() } else { mask_at_depth(text, 0) }
}

/// A quick look for what most records have: a URL whose only sign is the colon of its scheme.
fn is_plain_url(text: &str) -> bool {
    let Some((at, _)) = first_sign(text) else { return false };
    let (before, rest) = text.split_at(at);
    (before == "https" || before.ends_with(" https"))
        && rest.strip_prefix("://").is_some_and(|rest| first_sign(rest).is_none() && !rest.contains('@'))
}

/// Each form that is masked has one of these bytes in it.
pub fn first_sign(text: &str) -> Option<(usize, u8)> {
    text.bytes().enumerate().find(|(_, byte)| matches!(byte, b'=' | b'%' | b':' | b'"'))
}

pub fn may_have_field(text: &str) -> bool {
    // Every record has a time.
    let is_in_time = |byte: u8| matches!(byte, b'0'..=b'9' | b'-' | b':' | b'.' | b'T' | b'Z');
    first_sign(text).is_some() && !text.bytes().all(is_in_time)
}

fn mask_at_depth(text: &str, depth: usize) -> Cow<'_, str> {
    let (mut masked, mut copied, mut at) = (String::new(), 0, 0);
    while let Some((found, _)) = first_sign(&text[at..]) {
        if depth > MAX_DEPTH {
            return MASK.into();
        }
        let (before, rest) = text.split_at(at + found);
        let edit = assignment(before, rest)
            .or_else(|| percent_encoded(before, rest, depth))
            .or_else(|| web_url(before, rest, depth))
            .or_else(|| url_password(rest))
            .or_else(|| quoted_header(before, rest))
            .or_else(|| header_line(before, rest))
            .or_else(|| quoted_key(before, rest))
            .or_else(|| user_flag(before, rest))
            .or_else(|| json_string(before, rest, depth));
        at += found + edit.as_ref().map_or(1, |edit| edit.kept + edit.length);
        if let Some(Edit { length, with, .. }) = edit.filter(|edit| edit.with != text[at - edit.length..at]) {
            masked.extend([&text[copied..at - length], &with]);
            copied = at;
        }
    }
    if copied == 0 { text.into() } else { (masked + &text[copied..]).into() }
}

/// `name=value` in a query, a form or a command, and `name = 'value'` in code.
fn assignment<'a>(before: &str, rest: &str) -> Option<Edit<'a>> {
    let mut value = rest.strip_prefix('=')?;
    let mut name = name_ending(before);
    if let Some((lead, quoted)) = before.strip_suffix(' ').zip(value.strip_prefix(' ')) {
        // With a dot it is a key of Tollgate's own config, in advice.
        name =
            Some(name_ending(lead)).filter(|name| quoted.starts_with(['"', '\'']) && !name.contains('.'))?;
        value = quoted;
    }
    if value.starts_with('=') || value.starts_with(STAND_IN_LABEL) || !is_secret_field(name) {
        return None;
    }
    let length = if value.starts_with(['"', '\'']) {
        quoted_length(value)
    } else {
        word(value, "&").trim_end_matches(['"', '\'', '`']).len()
    };
    // A shell would run it, and the record must show what was run.
    let is_command =
        !value.starts_with('\'') && ["$(", "`"].iter().any(|start| value[..length].contains(start));
    (length > 0 && !is_command).then(|| Edit { kept: rest.len() - value.len(), length, with: MASK.into() })
}

/// Any of these forms in the value of a query field, such as a URL to return to.
fn percent_encoded<'a>(before: &str, rest: &'a str, depth: usize) -> Option<Edit<'a>> {
    rest.strip_prefix('%')?.get(..2).filter(|digits| digits.bytes().all(|byte| byte.is_ascii_hexdigit()))?;
    // Encoders leave letters as they are, and some leave braces.
    let lead = if before.ends_with('{') { "{" } else { name_ending(before) };
    let encoded = word(rest, "&=\"");
    let decoded = [lead, &percent_decode_str(&encoded.replace('+', " ")).decode_utf8_lossy()].concat();
    let with = match mask_at_depth(&decoded, depth + 1) {
        Cow::Borrowed(same) if same == decoded => encoded.into(),
        masked => utf8_percent_encode(masked.strip_prefix(lead).unwrap_or(MASK), ENCODED).to_string().into(),
    };
    Some(Edit { kept: 0, length: encoded.len(), with })
}

/// Each path segment and query field is masked by itself, so that an agent cannot use one to hide the others.
fn web_url<'a>(before: &str, rest: &'a str, depth: usize) -> Option<Edit<'a>> {
    let host = word(rest.strip_prefix("://")?, "/?");
    let (lead, scheme) = before.split_at(before.len() - name_ending(before).len());
    if !["http", "https", "ws", "wss"].contains(&scheme) || !(lead.is_empty() || lead.ends_with(' ')) {
        return None;
    }
    let url = word(rest, "");
    let (authority, target) = url.split_at("://".len() + host.len());
    if !host.contains('@') && !may_have_field(host) && !may_have_field(target) {
        return Some(Edit { kept: 0, length: url.len(), with: url.into() });
    }
    let (path, query) = target.split_at(target.find('?').unwrap_or(target.len()));
    let each = |parts: &str, separator| {
        let masked: Vec<_> = parts.split(separator).map(|part| mask_at_depth(part, depth + 1)).collect();
        masked.join(separator)
    };
    let with = mask_at_depth(authority, depth + 1).into_owned() + &each(path, "/") + &each(query, "&");
    Some(Edit { kept: 0, length: url.len(), with: with.into() })
}

/// `scheme://user:password@host`, or a token in place of the user.
fn url_password<'a>(rest: &str) -> Option<Edit<'a>> {
    const SHORTEST_TOKEN: usize = 16;
    let after = rest.strip_prefix("://")?;
    let authority = word(after, "/?#\"");
    // People leave `/` and `#` in a password unescaped. What is all digits is a port.
    let has_odd_password = authority.split_once(':').is_some_and(|(user, end)| {
        !user.contains('[') && !authority.contains('@') && end.parse::<u16>().is_err()
    });
    let (login, _) = if has_odd_password { word(after, "\"") } else { authority }.rsplit_once('@')?;
    let secret = match login.split_once(':') {
        Some((_, password)) => password,
        None => Some(login).filter(|token| token.len() >= SHORTEST_TOKEN)?,
    };
    let kept = "://".len() + login.len() - secret.len();
    (!secret.is_empty()).then(|| Edit { kept, length: secret.len(), with: MASK.into() })
}

/// `Name: value` on a line of its own, or as a whole string. Only for names that look like a header's, or it would
/// take the rest of a sentence.
fn header_line<'a>(before: &str, rest: &str) -> Option<Edit<'a>> {
    let value = rest.strip_prefix(':')?.trim_start_matches(' ');
    let name = name_ending(before);
    let is_header =
        name.contains('-') || ["authorization", "cookie"].iter().any(|it| name.eq_ignore_ascii_case(it));
    let starts_line = before.strip_suffix(name).is_some_and(|lead| lead.is_empty() || lead.ends_with('\n'));
    let length = value.find(['\r', '\n']).unwrap_or(value.len());
    (is_header && starts_line && is_secret_field(name) && !value[..length].contains(STAND_IN_LABEL))
        .then(|| Edit { kept: rest.len() - value.len(), length, with: MASK.into() })
}

/// `'name': 'value'` in code, and `\"name\":\"value\"` in JSON that a shell has in double quotes.
fn quoted_key<'a>(before: &str, rest: &str) -> Option<Edit<'a>> {
    let quote = ["'", "\\\""].into_iter().find(|quote| before.ends_with(quote))?;
    let value = rest.strip_prefix(':')?.trim_start_matches(' ').strip_prefix(quote)?;
    let length = value.find(quote).unwrap_or(value.len());
    (is_secret_field(name_ending(before.strip_suffix(quote)?)) && !value[..length].contains("$("))
        .then(|| Edit { kept: rest.len() - value.len(), length, with: MASK.into() })
}

/// `curl -u user:password`.
fn user_flag<'a>(before: &str, rest: &str) -> Option<Edit<'a>> {
    let password = word(rest.strip_prefix(':')?, "\"';|&$`");
    let user = name_ending(before);
    let lead = before.strip_suffix(user)?.trim_end_matches(['"', '\'']);
    // `docker run -u 1000:1000` has no password.
    let is_login =
        [" -u ", " --user "].iter().any(|flag| lead.ends_with(flag)) && user.parse::<u32>().is_err();
    (is_login && !password.is_empty()).then(|| Edit { kept: 1, length: password.len(), with: MASK.into() })
}

/// `'Name: value'`, as a command passes a header.
fn quoted_header<'a>(before: &str, rest: &str) -> Option<Edit<'a>> {
    let value = rest.strip_prefix(':')?.trim_start_matches(' ');
    let name = name_ending(before);
    let quote = before.strip_suffix(name)?.chars().next_back().filter(|c| ['"', '\''].contains(c))?;
    is_secret_field(name).then(|| {
        let length = value.find(quote).unwrap_or(value.len());
        Edit { kept: rest.len() - value.len(), length, with: MASK.into() }
    })
}

/// A key of a JSON object, whose value may be a secret, or a string, which may hold any of these forms.
fn json_string<'a>(before: &str, rest: &'a str, depth: usize) -> Option<Edit<'a>> {
    if !rest.starts_with('"') || !before.trim_ascii_end().ends_with(['{', '[', ',', ':']) {
        return None;
    }
    let (literal, after) = rest.split_at(quoted_length(rest));
    if let Some(value) = after.trim_ascii_start().strip_prefix(':').map(str::trim_ascii_start)
        && unquote(literal).is_some_and(|name| is_secret_field(&name))
        && !value.strip_prefix('"').is_some_and(|text| text.starts_with(STAND_IN_LABEL))
        && let Some(length) = json_value_length(value)
    {
        return Some(Edit { kept: rest.len() - value.len(), length, with: JSON_MASK.into() });
    }
    let with = map_string(literal, |text| mask_at_depth(text, depth + 1));
    Some(Edit { kept: 0, length: literal.len(), with })
}

/// Applies `change` to what a JSON string says, or to its spelling if it is cut short or invalid.
pub fn map_string(literal: &str, change: impl Fn(&str) -> Cow<'_, str>) -> Cow<'_, str> {
    match unquote(literal) {
        Some(text) => match change(&text) {
            changed if changed == text => literal.into(),
            changed => serde_json::Value::from(changed).to_string().into(),
        },
        None => format!("\"{}", change(literal.get(1..).unwrap_or_default())).into(),
    }
}

fn unquote(literal: &str) -> Option<Cow<'_, str>> {
    if literal.contains('\\') {
        return serde_json::from_str::<String>(literal).ok().map(Cow::Owned);
    }
    literal.strip_prefix('"')?.strip_suffix('"').map(Cow::Borrowed)
}

/// Up to the first white space or character of `ends`, which is ASCII.
fn word<'a>(text: &'a str, ends: &str) -> &'a str {
    let is_end = |byte: u8| byte.is_ascii_whitespace() || ends.bytes().any(|end| end == byte);
    &text[..text.bytes().position(is_end).unwrap_or(text.len())]
}

fn name_ending(text: &str) -> &str {
    let is_in_name = |byte: &u8| byte.is_ascii_alphanumeric() || b"_-.%[]".contains(byte);
    &text[text.len() - text.bytes().rev().take(MAX_NAME).take_while(is_in_name).count()..]
}

/// From the quote that `text` starts with to the one that closes it, or to the end.
pub fn quoted_length(text: &str) -> usize {
    let (bytes, mut at) = (text.as_bytes(), 1);
    while let Some(&byte) = bytes.get(at) {
        if byte == bytes[0] {
            return at + 1;
        }
        at += if byte == b'\\' { 2 } else { 1 };
    }
    text.len()
}

/// None for `true`, `false`, `null` and what is not JSON.
fn json_value_length(text: &str) -> Option<usize> {
    let bytes = text.as_bytes();
    if matches!(bytes.first()?, b'-' | b'0'..=b'9') {
        return Some(
            bytes.iter().take_while(|byte| byte.is_ascii_digit() || b"+-.eE".contains(byte)).count(),
        );
    }
    let (mut open, mut at) = (0usize, 0);
    while let Some(byte) = bytes.get(at) {
        match byte {
            b'"' => at += quoted_length(&text[at..]) - 1,
            b'{' | b'[' => open += 1,
            _ if open == 0 => return None,
            b'}' | b']' => open -= 1,
            _ => {}
        }
        at += 1;
        if open == 0 {
            break;
        }
    }
    Some(at)
}
