//! Noticing what an isolated agent listens on, and which of its connections find nothing to connect to. This only
//! reports: the kernel refuses those connections by itself, and nothing here opens one.

use std::collections::{BTreeSet, HashSet};
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::net::UdpSocket;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use super::capture::Capture;
use super::publish::Mapping;
use crate::base::target::{Host, Target};

/// Destinations that are recorded as having no route. Each is recorded once.
const MAX_REPORTED: usize = 100;
/// Listeners are looked for often while the run is young, since a short run may listen only briefly.
const LOOK_EVERY: [Duration; 2] = [Duration::from_millis(50), Duration::from_secs(1)];
/// For the last reports to a gateway.
const FINISH_WITHIN: Duration = Duration::from_secs(5);

pub struct PortWatch {
    stop: CancellationToken,
    task: JoinHandle<Seen>,
}

struct Seen {
    capture: Arc<Capture>,
    listened: BTreeSet<u16>,
    /// Ports of its own loopback that it found closed. It may only have been waiting for its own server.
    found_closed: BTreeSet<u16>,
    reported: HashSet<Target>,
}

impl PortWatch {
    pub fn start(capture: Arc<Capture>) -> Self {
        let socket = capture.network.sockets.handshake_socket();
        // A raw socket is read as a UDP socket is: one packet at a time.
        let socket = socket.and_then(|socket| UdpSocket::from_std(socket.into()));
        let socket = socket
            .inspect_err(|error| tracing::warn!("connections that have no route will not be named: {error}"));
        let (listened, found_closed, reported) = Default::default();
        let (seen, stop) = (Seen { capture, listened, found_closed, reported }, CancellationToken::new());
        Self { task: tokio::spawn(seen.watch(socket.ok(), stop.clone())), stop }
    }

    /// Returns the ports that the agent listened on.
    pub async fn finish(self, published: &[Mapping]) -> BTreeSet<u16> {
        self.stop.cancel();
        let Ok(Ok(mut seen)) = tokio::time::timeout(FINISH_WITHIN, self.task).await else {
            return BTreeSet::new();
        };
        let mut wanted = &seen.found_closed - &seen.listened;
        wanted.retain(|port| published.iter().all(|mapping| mapping.outer != *port));
        // A port that the agent never served and that this machine does serve is one that it was meant to reach.
        if seen.capture.exit.is_local()
            && !wanted.is_empty()
            && let Ok(localhost) = "localhost".parse::<Host>()
        {
            let served: BTreeSet<_> = listeners_of("self").iter().map(SocketAddr::port).collect();
            for port in &wanted & &served {
                seen.report(Target { host: localhost.clone(), port, tls: true }).await;
            }
        }
        seen.listened
    }
}

impl Seen {
    async fn watch(mut self, socket: Option<UdpSocket>, stop: CancellationToken) -> Self {
        let (started, mut packet) = (Instant::now(), [0; 80]);
        let mut next_look = std::pin::pin!(tokio::time::sleep(LOOK_EVERY[0]));
        loop {
            let arrival = async {
                let Some(socket) = &socket else { return std::future::pending().await };
                socket.recv(&mut packet).await
            };
            tokio::select! {
                biased;
                () = stop.cancelled() => break,
                () = &mut next_look => {
                    self.look_for_listeners().await;
                    let pause = (started.elapsed() / 20).clamp(LOOK_EVERY[0], LOOK_EVERY[1]);
                    next_look.as_mut().reset(tokio::time::Instant::now() + pause);
                }
                Ok(length) = arrival => self.note(&packet[..length]).await,
            }
        }
        while let Some(Ok(length)) = socket.as_ref().map(|socket| rustix::io::read(socket, &mut packet)) {
            self.note(&packet[..length]).await;
        }
        self
    }

    async fn look_for_listeners(&mut self) {
        let init = self.capture.network.sockets.init().as_raw_nonzero().to_string();
        for address in tokio::task::spawn_blocking(move || listeners_of(&init)).await.unwrap_or_default() {
            self.note_listener(address);
        }
    }

    fn note_listener(&mut self, address: SocketAddr) {
        if !self.capture.network.is_taken(address) {
            self.listened.insert(address.port());
        }
    }

    async fn note(&mut self, packet: &[u8]) {
        match handshake_answer(packet) {
            Some((server, Answer::Accepted)) => self.note_listener(server),
            Some((server, Answer::Refused)) if server.ip().is_loopback() => {
                self.found_closed.insert(server.port());
            }
            Some((server, Answer::Refused)) => {
                if let Some(target) = self.capture.wanted_at(server) {
                    self.report(target).await;
                }
            }
            None => {}
        }
    }

    async fn report(&mut self, target: Target) {
        if self.reported.len() < MAX_REPORTED && self.reported.insert(target.clone()) {
            self.capture.exit.no_route(target).await;
        }
    }
}

enum Answer {
    Accepted,
    Refused,
}

/// The sender of an IPv4 packet that answers a new TCP connection.
fn handshake_answer(packet: &[u8]) -> Option<(SocketAddr, Answer)> {
    const SYN_ACK: u8 = 0x12;
    const RST_ACK: u8 = 0x14;
    let source = Ipv4Addr::from(*packet.get(12..)?.first_chunk::<4>()?);
    let tcp = packet.get(usize::from(packet.first()? & 0xf) * 4..)?;
    let sender = (source, u16::from_be_bytes(*tcp.first_chunk()?)).into();
    match *tcp.get(13)? {
        SYN_ACK => Some((sender, Answer::Accepted)),
        RST_ACK => Some((sender, Answer::Refused)),
        _ => None,
    }
}

/// The TCP listeners in the network of a process. The kernel lists them before all other sockets.
fn listeners_of(process: &str) -> Vec<SocketAddr> {
    let tables =
        ["tcp", "tcp6"].into_iter().filter_map(|name| File::open(format!("/proc/{process}/net/{name}")).ok());
    tables
        .flat_map(|table| BufReader::new(table).lines().skip(1).map_while(|line| listener_in(&line.ok()?)))
        .collect()
}

/// From a line such as `0: 0100007F:1435 00000000:0000 0A ..`, whose address is in 32-bit words of this machine's order.
fn listener_in(line: &str) -> Option<SocketAddr> {
    let mut fields = line.split_whitespace();
    let ((words, port), state) = (fields.nth(1)?.split_once(':')?, fields.nth(1)?);
    let bytes = hex::decode(words).ok().filter(|_| state == "0A")?;
    let bytes: Vec<_> =
        bytes.as_chunks().0.iter().flat_map(|word| u32::from_be_bytes(*word).to_ne_bytes()).collect();
    let ip = <[u8; 4]>::try_from(&*bytes)
        .map(IpAddr::from)
        .or_else(|_| <[u8; 16]>::try_from(&*bytes).map(IpAddr::from));
    Some((ip.ok()?, u16::from_str_radix(port, 16).ok()?).into())
}
