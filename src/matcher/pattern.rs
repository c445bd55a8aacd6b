//! Globs for hosts, paths and names. Rules, credentials and meters all match through these.

use std::fmt;
use std::str::FromStr;
use std::sync::OnceLock;

use percent_encoding::percent_decode_str;
use regex::{Regex, RegexBuilder};

use crate::base::target::{Host, Target, parse_port, split_port};

const MAX_PATTERN: usize = 1024;

#[derive(Clone)]
struct Glob {
    text: String,
    /// None for a pattern with no `*`. Compiled on first use, since most rules are never reached.
    regex: Option<(String, OnceLock<Option<Regex>>)>,
    /// How many bytes stand before the first star, and after the last.
    fixed: (usize, usize),
    /// True for a pattern such as `/repos/**`, which needs only a prefix and suffix check, and no regex.
    takes_any_middle: bool,
}

impl fmt::Debug for Glob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.text.fmt(f)
    }
}

impl Glob {
    /// `star` gives the regex for a run of stars, by its length.
    fn new(text: String, star: impl Fn(usize) -> &'static str) -> Result<Self, String> {
        if text.is_empty() || text.len() > MAX_PATTERN {
            return Err(format!("a pattern must have between 1 and {MAX_PATTERN} characters"));
        }
        let regex = text.contains('*').then(|| {
            let mut source = String::from("^");
            let mut rest = text.as_str();
            while let Some(start) = rest.find('*') {
                let after = rest[start..].trim_start_matches('*');
                source += &regex::escape(&rest[..start]);
                source += star(rest.len() - start - after.len());
                rest = after;
            }
            (format!("{source}{}$", regex::escape(rest)), OnceLock::new())
        });
        let fixed = (text.split('*').next().map_or(0, str::len), text.rsplit('*').next().map_or(0, str::len));
        let middle = text.get(fixed.0..text.len() - fixed.1).unwrap_or_default();
        let takes_any_middle = middle.bytes().all(|byte| byte == b'*') && star(middle.len()) == ".*";
        Ok(Self { text, regex, fixed, takes_any_middle })
    }

    fn start(&self) -> &str {
        &self.text[..self.fixed.0]
    }

    fn end(&self) -> &str {
        &self.text[self.text.len() - self.fixed.1..]
    }

    fn matches(&self, text: &str) -> bool {
        let Some((source, compiled)) = &self.regex else { return self.text == text };
        // Escaped text of a bounded length always compiles.
        let compile = || RegexBuilder::new(source).dot_matches_new_line(true).build().ok();
        let between = text.strip_prefix(self.start()).and_then(|rest| rest.strip_suffix(self.end()));
        between.is_some()
            && (self.takes_any_middle
                || compiled.get_or_init(compile).as_ref().is_some_and(|regex| regex.is_match(text)))
    }

    /// Whether this matches all that `other` does. Only a star covers a star, and a `**` in `other` must be covered
    /// both with and without a separator in it.
    fn covers(&self, other: &Self, separator: char) -> bool {
        self.matches(&other.text) && self.matches(&other.text.replace("**", &format!("*{separator}*")))
    }
}

impl PartialEq for Glob {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ports {
    Default,
    Only(u16),
    Any,
}

/// `api.example.com`, `*.example.com`, `localhost:8080` or `10.0.0.5:*`.
#[derive(Clone, Debug, PartialEq)]
pub struct HostPattern {
    glob: Glob,
    ports: Ports,
}

impl HostPattern {
    pub fn matches(&self, target: &Target) -> bool {
        let port_matches = match self.ports {
            Ports::Default => matches!(target.port, 80 | 443),
            Ports::Only(port) => port == target.port,
            Ports::Any => true,
        };
        port_matches && self.matches_host(&target.host)
    }

    pub fn ports(&self) -> Ports {
        self.ports
    }

    /// Without the port. A star that is a whole label is doubled.
    pub fn glob(&self) -> &str {
        &self.glob.text
    }

    /// What every matching host ends in: the whole of it, or from a dot on. None if there is no such thing.
    pub fn fixed_ending(&self) -> Option<&str> {
        let end = self.glob.end();
        if self.glob.regex.is_none() { Some(end) } else { end.find('.').map(|dot| &end[dot..]) }
    }

    /// None if it has a wildcard.
    pub fn host(&self) -> Option<Host> {
        let text = &self.glob.text;
        text.parse::<std::net::IpAddr>()
            .map(Host::from)
            .or_else(|_| text.parse())
            .ok()
            .filter(|_| !text.contains('*'))
    }

    pub fn matches_host(&self, host: &Host) -> bool {
        self.glob.matches(host.as_str()) && (!self.is_for_addresses() || host.ip().is_some())
    }

    /// `10.0.*` means addresses, and must not match a name such as 10.0.evil.example.
    pub fn is_for_addresses(&self) -> bool {
        let text = &self.glob.text;
        text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'.' | b'*'))
            && text.bytes().any(|byte| byte.is_ascii_digit())
    }

    /// Whether this certainly matches every destination that `other` does.
    pub fn covers(&self, other: &Self) -> bool {
        let has_ports = match (self.ports, other.ports) {
            (Ports::Any, _) | (Ports::Default, Ports::Only(80 | 443)) => true,
            (own, others) => own == others,
        };
        let has_hosts = match other.host() {
            Some(host) => self.matches_host(&host),
            // `10.*` matches only addresses, and so no name under `10.*.example`.
            None => {
                self.glob == other.glob || (!self.is_for_addresses() && self.glob.covers(&other.glob, '.'))
            }
        };
        has_ports && has_hosts
    }

    /// Whether some destination certainly matches both.
    pub fn overlaps(&self, other: &Self) -> bool {
        let covers = |a: &Self, b: &Self| a.glob.matches(&b.glob.text);
        let same_port = match (self.ports, other.ports) {
            (Ports::Only(a), Ports::Only(b)) => a == b,
            (Ports::Only(port), Ports::Default) | (Ports::Default, Ports::Only(port)) => {
                matches!(port, 80 | 443)
            }
            _ => true,
        };
        same_port && (covers(self, other) || covers(other, self))
    }
}

impl FromStr for HostPattern {
    type Err = String;

    fn from_str(given: &str) -> Result<Self, String> {
        let lower = given.to_ascii_lowercase();
        let authority = lower.split_once("://").map_or(&*lower, |(_, rest)| rest).trim_end_matches('/');
        if let Some((host, rest)) = authority.split_once('/') {
            return Err(if rest.parse::<u8>().is_ok() && host.parse::<std::net::IpAddr>().is_ok() {
                format!(
                    "{given:?} is a range; a host takes globs such as 10.0.*, and `internal` takes ranges"
                )
            } else {
                format!("{given:?} has a path; give the host as {host:?} and put the rest in `path`")
            });
        }
        let (host, port) = split_port(authority);
        let ports = match port {
            None => Ports::Default,
            Some("*") => Ports::Any,
            Some(port) => Ports::Only(parse_port(port)?),
        };
        let text = if host.contains('*') {
            let sample = format!("{}.a", host.trim_end_matches('.').replace('*', "a"));
            sample.parse::<Host>().map_err(|_| format!("{given:?} is not a valid host pattern"))?;
            host.trim_end_matches('.').to_owned()
        } else {
            host.parse::<Host>()?.as_str().to_owned()
        };
        // A star that is a whole label stands for one or more labels; inside a label it stays in that label.
        let mut letters: Vec<_> = text.chars().collect();
        letters.dedup_by(|later, earlier| [*earlier, *later] == ['*'; 2]);
        let text = String::from_iter(letters);
        let marked: Vec<_> = text.split('.').map(|label| if label == "*" { "**" } else { label }).collect();
        let glob = Glob::new(marked.join("."), |stars| if stars > 1 { ".+" } else { "[^.]*" })?;
        Ok(Self { glob, ports })
    }
}

impl fmt::Display for HostPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let host = self.glob.text.replace("**", "*");
        if host.contains(':') {
            write!(f, "[{host}]")?
        } else {
            f.write_str(&host)?
        }
        match self.ports {
            Ports::Default => Ok(()),
            Ports::Only(port) => write!(f, ":{port}"),
            Ports::Any => f.write_str(":*"),
        }
    }
}

/// `*` stays within a segment and `**` crosses them.
#[derive(Clone, Debug, PartialEq)]
pub struct PathPattern {
    exact: Glob,
    lower_case: Glob,
}

impl PathPattern {
    pub fn matches(&self, path: &str) -> bool {
        self.exact.matches(path)
    }

    /// Whether this certainly matches every path that `other` does.
    pub fn covers(&self, other: &Self) -> bool {
        self.exact.covers(&other.exact, '/')
    }

    pub fn text(&self) -> &str {
        &self.exact.text
    }

    /// The literal segments, in lower case, that any matching or nearly matching path contains.
    pub fn fixed_segments(&self) -> impl Iterator<Item = &str> {
        self.lower_case.text.split('/').filter(|segment| !segment.is_empty() && !segment.contains('*'))
    }

    /// Many servers ignore letter case and a closing slash, so such a path may reach the same handler.
    pub fn nearly_matches(&self, path: &str) -> bool {
        // Most paths differ at the start or the end, which shows without a copy.
        let differ = |(own, wanted): (u8, u8)| own.to_ascii_lowercase() != wanted;
        let (start, end) = (self.lower_case.start(), self.lower_case.end().trim_end_matches('/'));
        let from_end = path.trim_end_matches('/').bytes().rev().zip(end.bytes().rev());
        if path.is_ascii() && path.bytes().zip(start.bytes()).chain(from_end).any(differ) {
            return false;
        }
        let path = path.to_lowercase();
        let other = path.strip_suffix('/').map_or_else(|| format!("{path}/"), str::to_owned);
        self.lower_case.matches(&path) || self.lower_case.matches(&other)
    }
}

impl FromStr for PathPattern {
    type Err = String;

    fn from_str(given: &str) -> Result<Self, String> {
        if !given.starts_with('/') && !given.starts_with("**") {
            return Err(format!("the path {given:?} must start with `/`"));
        }
        if given.contains('?') {
            return Err(format!("the path {given:?} has a query; test `request.query` in `when` instead"));
        }
        // An escaped star is a star in the path, and must not become a wildcard.
        let text = decode_within_segments(given);
        let star = |stars| if stars > 1 { ".*" } else { "[^/]*" };
        Ok(Self { lower_case: Glob::new(text.to_lowercase(), star)?, exact: Glob::new(text, star)? })
    }
}

/// Undoes percent-escapes, except those of `/` and `*`, which would change a path's or a pattern's shape.
pub fn decode_within_segments(path: &str) -> String {
    let decode = |part| percent_decode_str(part).decode_utf8_lossy().replace('/', "%2F").replace('*', "%2A");
    let segments =
        path.split('/').map(|segment| segment.split('*').map(decode).collect::<Vec<_>>().join("*"));
    segments.collect::<Vec<_>>().join("/")
}

/// A tool, server or variable name, in which `*` is anything.
#[derive(Clone, Debug, PartialEq)]
pub struct NamePattern {
    exact: Glob,
    lower_case: Glob,
}

impl NamePattern {
    pub fn text(&self) -> &str {
        &self.exact.text
    }

    pub fn matches(&self, name: &str) -> bool {
        self.exact.matches(name)
    }

    /// Whether every name of `other` matches this one.
    pub fn covers(&self, other: &Self) -> bool {
        self.exact.matches(&other.exact.text)
    }

    /// Some frameworks and servers find a tool in any letter case, and ignore space around its name.
    pub fn nearly_matches(&self, name: &str) -> bool {
        self.lower_case.matches(&name.trim().to_lowercase())
    }
}

impl FromStr for NamePattern {
    type Err = String;
    fn from_str(given: &str) -> Result<Self, String> {
        let glob = |text| Glob::new(text, |_| ".*");
        Ok(Self { exact: glob(given.to_owned())?, lower_case: glob(given.to_lowercase())? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn host_patterns() {
        for (pattern, authority, expected) in [
            ("*.example.com", "a.example.com", true),
            ("*.example.com", "a.b.example.com", true),
            ("*.example.com", "example.com", false),
            ("*.example.com", "evilexample.com", false),
            ("*.example.com", "a.example.com.evil.test", false),
            ("*-api.example.com", "eu-api.example.com", true),
            ("*-api.example.com", "x.eu-api.example.com", false),
            ("HTTPS://API.Example.com/", "api.example.com", true),
            ("example.com", "example.com:8443", false),
            ("example.com:8443", "example.com", false),
            ("example.com:*", "example.com:22", true),
            ("10.0.*", "10.0.3.4", true),
            ("10.0.*", "10.0.evil.test", false),
            ("*", "[2001:db8::1]", true),
            ("[0::1]:81", "[::1]:81", true),
        ] {
            let target = Target::parse(authority, true).unwrap();
            assert_eq!(
                pattern.parse::<HostPattern>().unwrap().matches(&target),
                expected,
                "{pattern} {authority}"
            );
        }
    }

    proptest::proptest! {
        #![proptest_config(crate::seeded(1000))]
        #[test]
        fn the_short_cuts_agree_with_the_regex(pattern in "/[aB/*]{0,5}", path in "/[aAb/]{0,5}") {
            let pattern: PathPattern = pattern.parse().unwrap();
            let by_regex = |glob: &Glob, text: &str| match &glob.regex {
                Some((source, _)) => Regex::new(source).unwrap().is_match(text),
                None => glob.text == text,
            };
            assert_eq!(pattern.matches(&path), by_regex(&pattern.exact, &path));
            let lower = path.to_lowercase();
            let other = lower.strip_suffix('/').map_or(format!("{lower}/"), str::to_owned);
            assert_eq!(pattern.nearly_matches(&path), [lower, other].iter().any(|path| by_regex(&pattern.lower_case, path)));
        }
    }

    #[test]
    fn path_patterns() {
        for (pattern, path, expected) in [
            ("/a/*", "/a/b", true),
            ("/a/*", "/a/b/c", false),
            ("/a/**", "/a/b/c", true),
            ("/a/**", "/ab", false),
            ("/a.b", "/axb", false),
            ("/a/**", "/a/b\nc", true),
            ("/my%20file", "/my file", true),
            ("/a/%2A", "/a/b", false),
        ] {
            assert_eq!(pattern.parse::<PathPattern>().unwrap().matches(path), expected, "{pattern} {path}");
        }
    }

    #[test]
    fn no_run_of_stars_inside_a_label_crosses_a_dot() {
        for stars in 1..=5 {
            let pattern: HostPattern = format!("a{}b.test", "*".repeat(stars)).parse().unwrap();
            let matches = |host: &str| pattern.matches_host(&host.parse().unwrap());
            assert_eq!(["ab.test", "axb.test", "a.x.b.test"].map(matches), [true, true, false], "{stars}");
        }
    }
}
