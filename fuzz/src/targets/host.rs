//! A destination has one canonical spelling, and no name is one that a resolver takes for an address.

use std::net::IpAddr;

use tollgate::base::target::Target;
use tollgate::upstream::guard::classify;

pub fn check(input: &[u8]) {
    let Ok(given) = str::from_utf8(input) else { return };
    let parsed = Target::parse(given, true).ok();
    assert_eq!(Target::parse(&given.to_ascii_uppercase(), true).ok(), parsed);
    let Some(target) = parsed else { return };

    assert_eq!(Target::parse(&target.authority(), true).as_ref(), Ok(&target));
    assert_eq!(Target::from_url(&target.to_string().parse().unwrap()).as_ref(), Ok(&target));
    match target.host.ip() {
        Some(IpAddr::V4(ip)) => {
            assert_eq!(format!("[::ffff:{ip}]").parse(), Ok(target.host));
            for prefix in ["64:ff9b::", "64:ff9b:1::", "::", "2600::5efe:"] {
                assert!(classify(format!("{prefix}{ip}").parse().unwrap()) >= classify(ip.into()));
            }
        }
        Some(IpAddr::V6(ip)) => assert_eq!(ip.to_ipv4_mapped(), None),
        None => {
            let name = target.host.as_str();
            assert!(name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'_' | b'.')));
            assert!(name.len() <= 253 && name.split('.').all(|label| (1..=63).contains(&label.len())));
            assert!(!name.split('.').all(is_number));
        }
    }
}

/// As `inet_aton` reads one.
fn is_number(label: &str) -> bool {
    let (digits, radix) = label.strip_prefix("0x").map_or((label, 10), |digits| (digits, 16));
    digits.chars().all(|digit| digit.is_digit(radix))
}
