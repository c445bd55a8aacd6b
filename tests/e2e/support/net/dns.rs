//! A name server that records what it is asked.

use std::collections::HashMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::net::UdpSocket;

use super::Journal;

const HEADER_LENGTH: usize = 12;
const TYPE_A: [u8; 2] = [0, 1];

/// For each name, the answers still to be given. The last is given for ever.
type Zone = HashMap<String, Vec<Vec<Ipv4Addr>>>;

/// Knows only the names that it is told, and only loopback addresses for them.
pub struct Dns {
    pub address: SocketAddr,
    zone: Arc<Mutex<Zone>>,
    queries: Journal<String>,
}

impl Dns {
    pub fn start() -> Self {
        let socket = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
        socket.set_nonblocking(true).unwrap();
        let dns =
            Self { address: socket.local_addr().unwrap(), zone: Arc::default(), queries: Journal::default() };
        let (socket, zone, queries) =
            (UdpSocket::from_std(socket).unwrap(), dns.zone.clone(), dns.queries.clone());
        tokio::spawn(async move {
            let mut packet = [0; 1500];
            while let Ok((length, peer)) = socket.recv_from(&mut packet).await {
                let reply = answer(&packet[..length], &mut zone.lock(), &queries);
                socket.send_to(&reply, peer).await.ok();
            }
        });
        dns
    }

    /// Gives `name` these addresses. Called again, it sets the answer to the query after that.
    pub fn answer(&self, name: &str, addresses: &[&str]) {
        let addresses: Vec<Ipv4Addr> = addresses.iter().map(|address| address.parse().unwrap()).collect();
        assert!(addresses.iter().all(Ipv4Addr::is_loopback), "tests may dial only loopback");
        self.zone.lock().entry(name.to_owned()).or_default().push(addresses);
    }

    /// The name in every query so far, of any type.
    pub fn queries(&self) -> Vec<String> {
        self.queries.all()
    }
}

/// The message format is in RFC 1035, section 4.1.
fn answer(query: &[u8], zone: &mut Zone, queries: &Journal<String>) -> Vec<u8> {
    let (mut labels, mut at) = (Vec::new(), HEADER_LENGTH);
    while let length @ 1.. = usize::from(query[at]) {
        labels.push(String::from_utf8_lossy(&query[at + 1..][..length]).to_lowercase());
        at += 1 + length;
    }
    let name = labels.join(".");
    let (code, addresses) = match zone.get_mut(&name) {
        None => (3, Vec::new()),
        Some(_) if query[at + 1..at + 3] != TYPE_A => (0, Vec::new()),
        Some(answers) if answers.len() > 1 => (0, answers.remove(0)),
        Some(answers) => (0, answers[0].clone()),
    };
    queries.push(name);

    let mut reply = vec![query[0], query[1], 0x85, 0x80 | code, 0, 1, 0, addresses.len() as u8, 0, 0, 0, 0];
    reply.extend(&query[HEADER_LENGTH..at + 5]);
    for address in addresses {
        // A pointer to the question's name, A, IN, and a lifetime of zero so that nothing is cached.
        reply.extend([0xc0, HEADER_LENGTH as u8, 0, 1, 0, 1, 0, 0, 0, 0, 0, 4]);
        reply.extend(address.octets());
    }
    reply
}
