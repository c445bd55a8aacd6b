//! The first bytes from a client that believes it has reached a server: what it speaks, and whom it wants.

use std::io::Cursor;
use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use rustls::server::Acceptor;
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::base::target::{Host, split_port};
use crate::tls::listener::TLS_HANDSHAKE;

/// An isolated agent is given an address in this /24 for each name, and this one once there is no other. The range is
/// retired, so it leads nowhere, yet clients that refuse private addresses take it for a public one.
pub const SHARED_ADDRESS: Ipv4Addr = Ipv4Addr::new(192, 88, 99, 1);
pub const HANDSHAKE_WITHIN: Duration = Duration::from_secs(30);
const MAX_HELLO: usize = 64 << 10;
const HTTP2_PREFACE: &[u8] = b"PRI ";

pub enum Sniffed {
    Tls { server_name: Option<Host> },
    Http1,
    Http2,
}

/// Whether the address is one that an isolated agent is given for a name.
pub fn stands_for_a_name(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V4(ip) if ip.octets()[..3] == SHARED_ADDRESS.octets()[..3])
}

/// `early` holds what the client has sent so far, and gets what is read here.
pub async fn read(socket: &mut (impl AsyncRead + Unpin), early: &mut Vec<u8>) -> Option<Sniffed> {
    let (mut hello, mut fed) = (Acceptor::default(), 0);
    loop {
        if early.first() == Some(&TLS_HANDSHAKE) {
            while fed < early.len() {
                fed += hello.read_tls(&mut Cursor::new(&early[fed..])).ok()?;
                if let Some(accepted) = hello.accept().ok()? {
                    let server_name =
                        accepted.client_hello().server_name().and_then(|name| name.parse().ok());
                    return Some(Sniffed::Tls { server_name });
                }
            }
        } else if early.len() >= HTTP2_PREFACE.len() {
            return Some(if early.starts_with(HTTP2_PREFACE) { Sniffed::Http2 } else { Sniffed::Http1 });
        }
        read_more(socket, early).await?;
    }
}

/// The host in the client's TLS handshake or first Host header.
pub async fn named_host(socket: &mut (impl AsyncRead + Unpin), early: &mut Vec<u8>) -> Option<Host> {
    let reading = async {
        match read(socket, early).await? {
            Sniffed::Tls { server_name } => server_name,
            Sniffed::Http2 => None,
            Sniffed::Http1 => loop {
                if let Some(host) = host_header(early) {
                    return host;
                }
                read_more(socket, early).await?;
            },
        }
    };
    tokio::time::timeout(HANDSHAKE_WITHIN, reading).await.ok()?
}

/// Whether a TLS hello has a GREASE value (RFC 8701) as its first cipher suite, as Chromium's does.
pub fn is_chromium(hello: &[u8]) -> bool {
    const SESSION_ID: usize = 43;
    let suites = hello.get(SESSION_ID).and_then(|length| hello.get(SESSION_ID + 3 + usize::from(*length)..));
    matches!(suites, Some([high, low, ..]) if high == low && low & 0x0f == 0x0a)
}

/// None while the head is incomplete.
fn host_header(head: &[u8]) -> Option<Option<Host>> {
    let mut headers = [httparse::EMPTY_HEADER; super::connection::MAX_HEADERS];
    if httparse::Request::new(&mut headers).parse(head).is_ok_and(|status| status.is_partial()) {
        return None;
    }
    let host = headers.iter().find(|header| header.name.eq_ignore_ascii_case("host"));
    Some(host.and_then(|host| split_port(str::from_utf8(host.value).ok()?).0.parse().ok()))
}

async fn read_more(socket: &mut (impl AsyncRead + Unpin), early: &mut Vec<u8>) -> Option<()> {
    early.reserve(2048);
    (early.len() <= MAX_HELLO && socket.read_buf(early).await.ok()? > 0).then_some(())
}
