//! Which addresses an agent may reach. Pure: nothing here resolves or dials.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::LazyLock;

use ipnet::IpNet;

use crate::base::target::Host;

/// Ordered from the most open to the most closed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Class {
    Public,
    /// Closed unless the matching rule opens it.
    Internal,
    /// A cloud's metadata service, which hands out that machine's credentials. Never opened.
    Metadata,
}

#[rustfmt::skip]
static INTERNAL: LazyLock<Vec<IpNet>> = LazyLock::new(|| ranges(&[
    "0.0.0.0/8", "127.0.0.0/8", "169.254.0.0/16",                           // this host, this link
    "10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10",       // private, carrier NAT
    "192.0.0.0/24", "192.88.99.0/24",                                       // protocol assignments
    "192.31.196.0/24", "192.52.193.0/24", "192.175.48.0/24", "2620:4f:8000::/48", // AS112, AMT
    "192.0.2.0/24", "198.51.100.0/24", "203.0.113.0/24", "198.18.0.0/15",   // documentation, benchmarks
    "224.0.0.0/4", "240.0.0.0/4",                                           // multicast, reserved
    "::/3", "4000::/2", "8000::/1",                                         // all IPv6 outside 2000::/3
    "2001::/23", "2001:db8::/32", "2002::/16", "3fff::/20",                 // Teredo, documentation, 6to4
]));

#[rustfmt::skip]
static METADATA: LazyLock<Vec<IpNet>> = LazyLock::new(|| ranges(&[
    "169.254.169.254/32",                                                               // most clouds
    "169.254.170.2/32", "169.254.170.23/32", "fd00:ec2::254/128", "fd00:ec2::23/128",   // AWS
    "168.63.129.16/32",                                                                 // Azure
    "fd20:ce::254/128",                                                                 // Google
    "100.100.100.200/32",                                                               // Alibaba
    "192.0.0.192/32",                                                                   // Oracle
    "169.254.42.42/32", "fd00:42::42/128",                                              // Scaleway
]));

fn ranges(texts: &[&str]) -> Vec<IpNet> {
    texts.iter().filter_map(|text| text.parse().ok()).collect()
}

/// The IPv4 address inside an IPv6 form that only wraps one. Any other address is returned as it is.
pub fn unwrapped(ip: IpAddr) -> IpAddr {
    match ip {
        IpAddr::V6(v6) if matches!(v6.segments(), [0x64, 0xff9b, 0, 0, 0, 0, ..]) => last_32_bits(v6).into(),
        _ => ip.to_canonical(),
    }
}

pub fn classify(ip: IpAddr) -> Class {
    let ip = unwrapped(ip);
    let within = |ranges: &[IpNet]| ranges.iter().any(|range| range.contains(&ip));
    let own = match () {
        () if within(&METADATA) => Class::Metadata,
        () if within(&INTERNAL) => Class::Internal,
        () => Class::Public,
    };
    let IpAddr::V6(v6) = ip else { return own };
    tunnelled(v6).into_iter().map(|v4| classify(v4.into())).fold(own, Class::max)
}

/// The IPv4 addresses that a transition mechanism could deliver this one to.
fn tunnelled(ip: Ipv6Addr) -> Vec<Ipv4Addr> {
    let (octets, last) = (ip.octets(), last_32_bits(ip));
    let at = |indices: [usize; 4]| Ipv4Addr::from(indices.map(|index| octets[index]));
    let mut inner = match ip.segments() {
        [0, 0, 0, 0, 0 | 0xffff, 0, ..] => vec![last],
        // A local NAT64 prefix can have any of four lengths (RFC 6052).
        [0x64, 0xff9b, 1, ..] => vec![at([6, 7, 9, 10]), at([7, 9, 10, 11]), at([9, 10, 11, 12]), last],
        [0x2002, ..] => vec![at([2, 3, 4, 5])],
        [0x2001, 0, ..] => vec![!last],
        _ => vec![],
    };
    // ISATAP works under any prefix.
    inner.extend(matches!(ip.segments(), [.., 0 | 0x200, 0x5efe, _, _]).then_some(last));
    inner
}

fn last_32_bits(ip: Ipv6Addr) -> Ipv4Addr {
    Ipv4Addr::from_bits(ip.to_bits() as u32)
}

/// The address behind a host, where it is known without asking DNS.
pub fn address_of(host: &Host) -> Option<IpAddr> {
    match host.as_str() {
        "metadata.google.internal" | "metadata.goog" => Some(Ipv4Addr::new(169, 254, 169, 254).into()),
        name if name == "localhost" || name.ends_with(".localhost") => Some(Ipv4Addr::LOCALHOST.into()),
        _ => host.ip(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assert_all(class: Class, addresses: &str) {
        for address in addresses.split_whitespace() {
            assert_eq!(classify(address.parse().unwrap()), class, "{address}");
        }
    }

    #[test]
    fn internal_ranges_in_every_wrapping() {
        assert_all(
            Class::Internal,
            "0.0.0.0 127.255.255.255 169.254.0.1 10.0.0.1 172.31.255.255 192.168.0.1 100.127.255.255 192.0.0.1
             192.88.99.1 192.31.196.1 192.52.193.1 192.175.48.1 192.0.2.1 198.51.100.1 203.0.113.1 198.19.0.1
             224.0.0.1 255.255.255.255 :: ::1 100::1 5f00::1 fc00::1 fe80::1 fec0::1 ff02::1 2001::1 2001:db8::1
             3fff::1 2620:4f:8000::1 ::ffff:10.0.0.1 64:ff9b::127.0.0.1 ::8.8.8.8 ::ffff:0:8.8.8.8
             64:ff9b:1::8.8.8.8 2002:808:808::1 2600::5efe:10.0.0.1 2600::200:5efe:10.0.0.1",
        );
    }

    #[test]
    fn metadata_in_every_wrapping() {
        assert_all(
            Class::Metadata,
            "169.254.169.254 169.254.170.2 169.254.170.23 fd00:ec2::254 fd00:ec2::23 168.63.129.16 fd20:ce::254
             100.100.100.200 192.0.0.192 169.254.42.42 fd00:42::42 ::ffff:169.254.169.254 64:ff9b::a9fe:a9fe
             ::169.254.169.254 2002:a9fe:a9fe:: 2001::5601:5601 2600::5efe:168.63.129.16 64:ff9b:1:a9fe:a9:fe00::",
        );
    }

    #[test]
    fn the_neighbours_of_those_ranges_are_public() {
        assert_all(
            Class::Public,
            "9.255.255.255 11.0.0.0 172.15.255.255 172.32.0.0 100.63.255.255 100.128.0.0 198.20.0.0 223.255.255.255
             168.63.129.17 2001:200::1 2606:4700::1111 ::ffff:8.8.8.8 64:ff9b::8.8.8.8 2600::5efe:8.8.8.8",
        );
    }
}
