//! Matching a request against `host`, `method` and `path`. Rules and credentials share this one matcher.

use std::borrow::Cow;
use std::ops::Deref;
use std::str::FromStr;

use http::Method;
use percent_encoding::percent_decode_str;

use super::pattern::{HostPattern, decode_within_segments};
use crate::base::target::Target;

/// An HTTP method in upper case, or `*`.
#[derive(Clone, Debug, PartialEq)]
pub struct MethodName(pub Method);

impl FromStr for MethodName {
    type Err = String;
    fn from_str(text: &str) -> Result<Self, String> {
        // `GET|HEAD` is a legal token, but as a rule it would never match.
        let is_word = text == "*" || text.bytes().all(|byte| byte.is_ascii_alphabetic() || byte == b'-');
        let method = text.to_ascii_uppercase().parse().ok().filter(|_| is_word).map(Self);
        method.ok_or_else(|| format!("{text:?} is not an HTTP method; write several as [\"GET\", \"HEAD\"]"))
    }
}

pub fn host_matches(patterns: &[HostPattern], target: &Target) -> bool {
    patterns.iter().any(|pattern| pattern.matches(target))
}

pub fn method_matches(methods: Option<&impl Deref<Target = [MethodName]>>, method: &Method) -> bool {
    methods.is_none_or(|methods| methods.iter().any(|name| name.0 == method || name.0 == "*"))
}

/// The ways in which servers read one path. The path itself is always forwarded as it came.
#[derive(Debug)]
pub struct PathReadings<'a> {
    by_segment: Cow<'a, str>,
    /// Present where it differs: some servers decode `%2F` before they route.
    decoded: Option<String>,
    /// Why no reading can be trusted, if that is so.
    pub ambiguity: Option<&'static str>,
}

impl<'a> PathReadings<'a> {
    pub fn of(path: &'a str) -> Self {
        if !path.contains('%') {
            return Self { by_segment: path.into(), decoded: None, ambiguity: ambiguity(path) };
        }
        let by_segment = decode_within_segments(path);
        let decoded = percent_decode_str(path).decode_utf8_lossy().into_owned();
        let twice = percent_decode_str(&decoded).decode_utf8_lossy();
        let slashes = |path: &str| path.matches('/').count();
        let ambiguity = ambiguity(&decoded)
            .or_else(|| ambiguity(&twice))
            .or_else(|| (slashes(&twice) != slashes(&decoded)).then_some("a slash that is encoded twice"))
            .or_else(|| decoded.contains('\u{fffd}').then_some("escapes that are not UTF-8"));
        Self { decoded: (decoded != by_segment).then_some(decoded), by_segment: by_segment.into(), ambiguity }
    }

    pub fn first(&self) -> &str {
        &self.by_segment
    }

    pub fn second(&self) -> Option<&str> {
        self.decoded.as_deref()
    }
}

fn ambiguity(path: &str) -> Option<&'static str> {
    if path.split('/').any(|segment| matches!(segment.trim(), "." | "..")) {
        Some("a `.` or `..` segment")
    } else if path.contains("//") {
        Some("an empty segment (`//`)")
    } else if path.contains(';') {
        Some("`;` parameters")
    } else if path.contains('\\') {
        Some("a backslash")
    } else if path.contains(|c: char| c.is_ascii_control()) {
        Some("a control character")
    } else {
        None
    }
}

/// Every method that a server might act on: the request's own, and those that many web frameworks take in its place.
pub fn methods_of(head: &http::request::Parts) -> Result<Cow<'_, [Method]>, String> {
    const OVERRIDES: [&str; 3] = ["x-http-method-override", "x-http-method", "x-method-override"];
    let mut methods = Cow::Borrowed(std::slice::from_ref(&head.method));
    let mut add = |name: &[u8]| {
        let method = Method::from_bytes(&name.to_ascii_uppercase());
        method
            .map(|method| methods.to_mut().push(method))
            .map_err(|_| "its method override is not one method")
    };
    for (_, value) in head.headers.iter().filter(|(name, _)| OVERRIDES.contains(&name.as_str())) {
        add(value.as_bytes())?;
    }
    let query = form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes());
    for (_, value) in query.filter(|(name, _)| name == "_method") {
        add(value.as_bytes())?;
    }
    Ok(methods)
}
