//! `--publish` and `runs publish`: a port of the agent's, on this machine's loopback. Connections go only inward.

use std::fmt;
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt, copy_bidirectional};
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use super::agent_network::LOOPBACK;
use super::capture::Capture;
use crate::base::target::parse_port;
use crate::proxy::inbound::listener::accept_each;
use crate::proxy::inbound::sandbox::LocalPort;

/// For all of a run's ports together.
const MAX_CONNECTIONS: u32 = 512;
/// An agent may exit right after its last reply, as one does that waits for a sign-in.
const LAST_REPLIES_WITHIN: Duration = Duration::from_secs(1);
/// For each side of `runs publish`.
const ANSWER_WITHIN: Duration = Duration::from_secs(10);
const MAX_MESSAGE: u64 = 1024;

/// `[OUTER:]PORT`.
#[derive(Clone, Copy, PartialEq)]
pub struct Mapping {
    pub outer: u16,
    pub inner: u16,
}

impl FromStr for Mapping {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (outer, inner) = text.split_once(':').unwrap_or((text, text));
        let port =
            |text| parse_port(text).map_err(|why| format!("{why}; a port is published only on loopback"));
        Ok(Self { outer: port(outer)?, inner: port(inner)? })
    }
}

impl fmt::Display for Mapping {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "localhost:{} leads to the agent's port {}", self.outer, self.inner)
    }
}

pub struct Publisher {
    /// None if the agent is not isolated, and so shares this machine's loopback.
    capture: Option<Arc<Capture>>,
    published: Mutex<Vec<Mapping>>,
    connections: Arc<Semaphore>,
    closed: CancellationToken,
}

impl Publisher {
    pub fn start(run: &str, capture: Option<Arc<Capture>>) -> Arc<Self> {
        let (connections, closed) =
            (Semaphore::new(MAX_CONNECTIONS as usize).into(), CancellationToken::new());
        let publisher = Arc::new(Self { capture, published: Mutex::default(), connections, closed });
        if publisher.capture.is_some() {
            match UnixListener::bind(socket_of(run)) {
                Ok(listener) => publisher.spawn(publisher.clone().take_requests(listener)),
                Err(error) => tracing::warn!("`tollgate runs publish` will not reach this run: {error}"),
            }
        }
        publisher
    }

    pub fn publish(self: &Arc<Self>, mapping: Mapping) -> Result<()> {
        let (Mapping { outer, inner }, mut published) = (mapping, self.published.lock());
        if published.contains(&mapping) || (self.capture.is_none() && outer == inner) {
            return Ok(());
        }
        ensure!(
            !self.capture.as_ref().is_some_and(|capture| capture.network.has_loopback_port(inner)),
            "cannot publish port {inner}: in the run it leads to Tollgate, for the proxy or for a rule that names it, so \
             the agent cannot listen there"
        );
        let listeners = bind_loopback(outer).map_err(|error| {
            anyhow!("cannot publish on port {outer}: {error}. To use another, give it as OUTER:{inner}")
        })?;
        for listener in listeners {
            let publisher = self.clone();
            self.spawn(accept_each(listener, move |client| {
                drop(tokio::spawn(publisher.clone().relay(client, inner)))
            }));
        }
        published.push(mapping);
        self.capture.iter().for_each(|capture| capture.exit.published(mapping));
        tracing::info!("{mapping}");
        Ok(())
    }

    /// Returns what was published.
    pub async fn close(&self) -> Vec<Mapping> {
        self.closed.cancel();
        drop(tokio::time::timeout(LAST_REPLIES_WITHIN, self.connections.acquire_many(MAX_CONNECTIONS)).await);
        self.published.lock().clone()
    }

    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        tokio::spawn(self.closed.clone().run_until_cancelled_owned(task));
    }

    async fn relay(self: Arc<Self>, mut client: TcpStream, port: u16) {
        if let Ok(_permit) = self.connections.try_acquire()
            && let Some(mut server) = self.connect(port).await
        {
            for socket in [&client, &server] {
                socket.set_nodelay(true).ok();
            }
            if copy_bidirectional(&mut client, &mut server).await.is_ok() {
                return;
            }
        }
        // A reset, which is as near to a closed port as an accepted connection gets.
        client.set_zero_linger().ok();
    }

    async fn connect(&self, port: u16) -> Option<TcpStream> {
        let Some(capture) = &self.capture else {
            return TcpStream::connect(&LOOPBACK.map(|ip| SocketAddr::new(ip, port))[..]).await.ok();
        };
        match capture.network.clone().own_server(LOOPBACK.to_vec(), port).await {
            LocalPort::Own(server) => Some(server),
            LocalPort::Captured | LocalPort::Closed => None,
        }
    }

    async fn take_requests(self: Arc<Self>, listener: UnixListener) {
        loop {
            match listener.accept().await {
                Ok((stream, _)) => drop(tokio::time::timeout(ANSWER_WITHIN, self.answer(stream)).await),
                // Out of descriptors, for now.
                Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
            }
        }
    }

    async fn answer(self: &Arc<Self>, mut stream: UnixStream) -> Result<()> {
        let outcome = async {
            let user = stream.peer_cred()?.uid();
            ensure!([0, rustix::process::geteuid().as_raw()].contains(&user), "the run is another user's");
            self.publish(read_message(&mut stream).await?.parse().map_err(anyhow::Error::msg)?)
        };
        let reply = outcome.await.map_or_else(|error| format!("{error:#}"), |()| "ok".into());
        Ok(stream.write_all(reply.as_bytes()).await?)
    }
}

/// Asks the `tollgate run` of that run to publish a port.
pub async fn request(run: &str, Mapping { outer, inner }: Mapping) -> Result<()> {
    let mut stream = UnixStream::connect(socket_of(run)).await.ok().with_context(|| {
        format!(
            "{run} has no isolated agent on this machine. One that is not isolated needs no port published"
        )
    })?;
    let asking = async {
        stream.write_all(format!("{outer}:{inner}").as_bytes()).await?;
        stream.shutdown().await?;
        read_message(&mut stream).await
    };
    let reply = tokio::time::timeout(ANSWER_WITHIN, asking).await.ok().and_then(Result::ok);
    let reply = reply.filter(|reply| !reply.is_empty());
    let reply =
        reply.with_context(|| format!("{run} does not answer; it may be suspended, or another user's"))?;
    ensure!(reply == "ok", "{reply}");
    Ok(())
}

/// An abstract name. It belongs to this machine's network namespace, so no isolated agent can reach it.
fn socket_of(run: &str) -> String {
    format!("\0tollgate/{run}/publish")
}

async fn read_message(stream: &mut UnixStream) -> Result<String> {
    let mut text = String::new();
    stream.take(MAX_MESSAGE).read_to_string(&mut text).await?;
    Ok(text)
}

/// On both addresses, since `localhost` can be either. A machine may have no IPv6.
fn bind_loopback(port: u16) -> std::io::Result<Vec<TcpListener>> {
    let mut listeners = Vec::new();
    for ip in LOOPBACK {
        match std::net::TcpListener::bind((ip, port)) {
            Ok(listener) => {
                listener.set_nonblocking(true)?;
                listeners.push(TcpListener::from_std(listener)?);
            }
            Err(error) if ip.is_ipv6() && error.kind() != ErrorKind::AddrInUse => {}
            Err(error) => return Err(error),
        }
    }
    Ok(listeners)
}
