//! The one canonical spelling of a destination. Rules, certificates, the pool and the audit log all use it.

use std::borrow::Cow;
use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::str::FromStr;
use std::sync::Arc;

use super::text::shorten;

/// The name at which an agent reaches Tollgate itself.
pub const OWN_HOST: &str = "tollgate.internal";

const MAX_NAME: usize = 253;
const MAX_LABEL: usize = 63;

/// A lower-case name with no trailing dot, or an address. IPv4-mapped IPv6 is held as IPv4.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Host {
    text: Arc<str>,
    ip: Option<IpAddr>,
}

impl Host {
    /// IPv6 addresses come without brackets.
    pub fn as_str(&self) -> &str {
        &self.text
    }

    pub fn ip(&self) -> Option<IpAddr> {
        self.ip
    }

    /// `localhost`, or a name under it.
    pub fn is_localhost(&self) -> bool {
        &*self.text == "localhost" || self.text.ends_with(".localhost")
    }
}

impl From<IpAddr> for Host {
    fn from(ip: IpAddr) -> Self {
        let ip = ip.to_canonical();
        Self { text: ip.to_string().into(), ip: Some(ip) }
    }
}

impl FromStr for Host {
    type Err = String;

    fn from_str(given: &str) -> Result<Self, String> {
        let invalid = |why: &str| format!("{:?} is not a valid host: {why}", shorten(given, 80));
        if let Some(inner) = given.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
            let ip: Ipv6Addr = inner.parse().map_err(|_| invalid("expected an IPv6 address with no zone"))?;
            return Ok(IpAddr::from(ip).into());
        }
        let name = given.strip_suffix('.').unwrap_or(given).to_ascii_lowercase();
        if let Ok(ip) = name.parse::<Ipv4Addr>() {
            return Ok(IpAddr::from(ip).into());
        }
        if !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte)) {
            return Err(invalid(
                "use only letters, digits, '-', '_' and '.' (and the xn-- form of other scripts)",
            ));
        }
        if name.len() > MAX_NAME || name.split('.').any(|label| label.is_empty() || label.len() > MAX_LABEL) {
            return Err(invalid("a part of it is empty or too long"));
        }
        // Resolvers read 2130706433, 0x7f.1 and 0177.0.0.1 as addresses, which a rule for 127.0.0.1 would miss.
        let last = name.rsplit('.').next().unwrap_or_default();
        let is_hex = last.strip_prefix("0x").is_some_and(|rest| rest.bytes().all(|b| b.is_ascii_hexdigit()));
        if is_hex || last.bytes().all(|byte| byte.is_ascii_digit()) {
            return Err(invalid("write an IPv4 address as four decimal numbers"));
        }
        Ok(Self { text: name.into(), ip: None })
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.ip {
            Some(IpAddr::V6(_)) => write!(f, "[{}]", self.text),
            _ => f.write_str(&self.text),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Target {
    pub host: Host,
    pub port: u16,
    pub tls: bool,
}

impl Target {
    /// Reads `host` or `host:port`.
    pub fn parse(authority: &str, tls: bool) -> Result<Self, String> {
        let (host, port) = split_port(authority);
        let port = port.filter(|port| !port.is_empty()).map_or(Ok(default_port(tls)), parse_port)?;
        Ok(Self { host: host.parse()?, port, tls })
    }

    pub fn from_url(url: &http::Uri) -> Result<Self, String> {
        let tls = match url.scheme_str().map(str::to_ascii_lowercase).as_deref() {
            Some("https" | "wss") => true,
            Some("http" | "ws") => false,
            _ => return Err("the URL must start with http:// or https://".into()),
        };
        // Some clients leave `user:password@` in the URL. It has no part in where the request goes.
        let authority = url.authority().map_or("", |authority| authority.as_str());
        Self::parse(authority.rsplit('@').next().unwrap_or_default(), tls)
    }

    /// With the port, whichever it is.
    pub fn host_and_port(&self) -> String {
        format!("{}:{}", self.host, self.port)
    }

    /// How a TCP connection to it is written in records and questions.
    pub fn tcp_url(&self) -> String {
        format!("tcp://{}", self.host_and_port())
    }

    pub fn has_web_port(&self) -> bool {
        matches!(self.port, 80 | 443)
    }

    pub fn is_loopback(&self) -> bool {
        self.host.as_str() == "localhost" || self.host.ip().is_some_and(|ip| ip.is_loopback())
    }

    pub fn scheme(&self) -> &'static str {
        if self.tls { "https" } else { "http" }
    }

    /// Whether this is [`Self::authority`].
    pub fn has_authority(&self, text: &[u8]) -> bool {
        self.spelt().as_bytes() == text
    }

    /// As in a Host header: the default port is left out, or signed URLs would break.
    pub fn authority(&self) -> String {
        self.spelt().into_owned()
    }

    pub fn url(&self, path_and_query: &str) -> String {
        [self.scheme(), "://", &self.spelt(), path_and_query].concat()
    }

    fn spelt(&self) -> Cow<'_, str> {
        match self.host.ip {
            _ if self.port != default_port(self.tls) => self.host_and_port().into(),
            Some(_) => self.host.to_string().into(),
            None => self.host.as_str().into(),
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}", self.scheme(), self.authority())
    }
}

fn default_port(tls: bool) -> u16 {
    if tls { 443 } else { 80 }
}

pub fn split_port(authority: &str) -> (&str, Option<&str>) {
    match authority.rsplit_once(':') {
        Some((host, port)) if !port.contains(']') => (host, Some(port)),
        _ => (authority, None),
    }
}

pub fn parse_port(text: &str) -> Result<u16, String> {
    let port = text.parse().ok().filter(|&port| port != 0 && !text.starts_with('+'));
    port.ok_or_else(|| format!("{:?} is not a port between 1 and 65535", shorten(text, 20)))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn every_spelling_becomes_one() {
        for (given, canonical) in [
            ("API.Example.COM.", "https://api.example.com"),
            ("my_host.example:443", "https://my_host.example"),
            ("[0:0::1]:8443", "https://[::1]:8443"),
            ("[::ffff:127.0.0.1]", "https://127.0.0.1"),
            ("127.0.0.1.", "https://127.0.0.1"),
        ] {
            assert_eq!(Target::parse(given, true).unwrap().to_string(), canonical);
        }
    }

    #[test]
    fn refuses_what_a_resolver_could_read_differently() {
        let odd = "2130706433 0x7f000001 0177.0.0.1 127.1 0x7f.0.0.1 [example.com] [fe80::1%eth0] a..b a.b.. \
                   a\0.b a\r\nb u@a.b a.b:0 a.b:65536 a.b:+80 ::1 bücher.example .";
        for given in odd.split(' ').chain([""]) {
            assert!(Target::parse(given, true).is_err(), "{given:?}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded(512))]
        #[test]
        fn the_canonical_form_is_a_fixed_point(given in "[a-cA-C0-2x.:\\[\\]_-]{1,12}", tls: bool) {
            if let Ok(target) = Target::parse(&given, tls) {
                prop_assert_eq!(Target::parse(&target.authority(), tls), Ok(target));
            }
        }
    }
}
