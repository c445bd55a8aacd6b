//! The netlink messages that set up the agent's network. Their layouts are in rtnetlink(7) and `linux/netfilter/nf_tables.h`.

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::OwnedFd;

use rustix::net::{RecvFlags, SendFlags};

const CREATE: i32 = libc::NLM_F_CREATE;
const ACK: i32 = libc::NLM_F_ACK;

/// `ip route add local 0.0.0.0/0 dev lo src OWN`
pub fn local_route(own: Ipv4Addr) -> Vec<u8> {
    const LOOPBACK_INDEX: u32 = 1;
    let (table, scope) = (libc::RT_TABLE_LOCAL, libc::RT_SCOPE_HOST);
    let route =
        [libc::AF_INET as u8, 0, 0, 0, table, libc::RTPROT_STATIC, scope, libc::RTN_LOCAL, 0, 0, 0, 0];
    let device = attribute(libc::RTA_OIF, &LOOPBACK_INDEX.to_ne_bytes());
    let source = attribute(libc::RTA_PREFSRC, &own.octets());
    message(libc::RTM_NEWROUTE.into(), CREATE | ACK, &[&route[..], &device, &source].concat())
}

/// An nftables input chain with the rule
/// `ip protocol tcp ip daddr != 127.0.0.0/8 ip daddr != OWN socket wildcard 1 reject with tcp reset`.
pub fn wildcard_filter(own: Ipv4Addr) -> Vec<u8> {
    const NAME: &[u8] = b"tollgate\0";
    const PROTOCOL_AT: i32 = 9;
    const DESTINATION_AT: i32 = 16;
    const SOCKET_WILDCARD: i32 = 2;
    let number = |kind, value: i32| attribute(kind, &value.to_be_bytes());
    let step = |name: &[u8], settings: &[Vec<u8>]| nested(1, &[attribute(1, name), nested(2, settings)]);
    let load = |offset, length| {
        let (register, header) = (number(1, libc::NFT_REG_1), number(2, libc::NFT_PAYLOAD_NETWORK_HEADER));
        step(b"payload\0", &[register, header, number(3, offset), number(4, length)])
    };
    let compare = |operator, value: &[u8]| {
        step(b"cmp\0", &[number(1, libc::NFT_REG_1), number(2, operator), nested(3, &[attribute(1, value)])])
    };
    let rule = [
        load(PROTOCOL_AT, 1),
        compare(libc::NFT_CMP_EQ, &[libc::IPPROTO_TCP as u8]),
        load(DESTINATION_AT, 4),
        compare(libc::NFT_CMP_NEQ, &[127]),
        compare(libc::NFT_CMP_NEQ, &own.octets()),
        step(b"socket\0", &[number(1, SOCKET_WILDCARD), number(2, libc::NFT_REG_1)]),
        compare(libc::NFT_CMP_EQ, &[1]),
        step(b"reject\0", &[number(1, libc::NFT_REJECT_TCP_RST)]),
    ];
    let hook = nested(4, &[number(1, libc::NF_INET_LOCAL_IN), number(2, 0)]);

    let header = [libc::NFPROTO_IPV4 as u8, 0, 0, libc::NFNL_SUBSYS_NFTABLES as u8];
    let in_table = |kind: i32, flags, rest: &[Vec<u8>]| {
        let body = [&header[..], &attribute(1, NAME), &rest.concat()].concat();
        message((libc::NFNL_SUBSYS_NFTABLES << 8) | kind, flags, &body)
    };
    let batch = [
        message(libc::NFNL_MSG_BATCH_BEGIN, 0, &header),
        in_table(libc::NFT_MSG_NEWTABLE, CREATE, &[]),
        in_table(libc::NFT_MSG_NEWCHAIN, CREATE, &[attribute(3, NAME), hook]),
        in_table(libc::NFT_MSG_NEWRULE, CREATE | ACK, &[attribute(2, NAME), nested(4, &rule)]),
        message(libc::NFNL_MSG_BATCH_END, 0, &header),
    ];
    batch.concat()
}

/// One of the messages must ask for an acknowledgement.
pub fn send(socket: &OwnedFd, messages: &[u8]) -> io::Result<()> {
    let mut reply = [0; 20];
    rustix::net::send(socket, messages, SendFlags::empty())?;
    // The kernel has answered by the time that the call returns.
    rustix::net::recv(socket, &mut reply, RecvFlags::empty())?;
    let [.., a, b, c, d] = reply;
    match i32::from_ne_bytes([a, b, c, d]) {
        0 => Ok(()),
        error => Err(io::Error::from_raw_os_error(error.saturating_neg())),
    }
}

fn message(kind: i32, flags: i32, body: &[u8]) -> Vec<u8> {
    let (length, flags) = (16 + body.len() as u32, (libc::NLM_F_REQUEST | flags) as u16);
    [&length.to_ne_bytes()[..], &(kind as u16).to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], body].concat()
}

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let mut bytes = [&(4 + value.len() as u16).to_ne_bytes()[..], &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

fn nested(kind: u16, attributes: &[Vec<u8>]) -> Vec<u8> {
    attribute(kind | libc::NLA_F_NESTED as u16, &attributes.concat())
}
