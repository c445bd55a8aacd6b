//! Open connections, kept by name, TLS and vetted address, so that reuse skips no check.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::dial::Duplex;
use super::route::Addresses;
use crate::base::batching::BatchedTask;
use crate::base::body::Body;
use crate::base::files::Descriptors;
use crate::base::refusal::Refusal;
use crate::base::target::Target;
use crate::quota::memory;
use crate::quota::socket_buffers::BufferAccount;

/// Well under the minute after which most servers close, so that a request seldom meets a closing socket.
const KEEP_IDLE: Duration = Duration::from_secs(20);
const MAX_IDLE_PER_TARGET: usize = 256;
/// On one HTTP/2 connection, unless its server allows fewer.
const MAX_STREAMS: usize = 64;

pub enum Sender {
    /// Dropping it closes the connection. Otherwise hyper would keep the socket until the server had read all of the
    /// buffered request.
    H1(http1::SendRequest<Body>, Arc<BufferAccount>, BatchedTask<hyper::Result<()>>),
    /// The count of the `Arc` is the number of streams in use, plus one for the pool.
    H2(http2::SendRequest<Body>, Arc<Streams>),
}

type Driver = http2::Connection<TokioIo<Box<dyn Duplex>>, Body, TokioExecutor>;

/// How many streams an HTTP/2 server allows. hyper tells that only through the future that drives the connection.
pub struct Streams {
    driver: Weak<Mutex<Driver>>,
    /// For the moments when the driver is running.
    last_known: AtomicUsize,
}

impl Streams {
    /// Drives the connection until it closes.
    pub fn spawn(driver: Driver) -> Arc<Self> {
        let driver = Arc::new(Mutex::new(driver));
        let streams = Self { driver: Arc::downgrade(&driver), last_known: 1.into() };
        tokio::spawn(std::future::poll_fn(move |cx| Pin::new(&mut *driver.lock()).poll(cx)));
        streams.into()
    }

    fn limit(&self) -> usize {
        let Some(driver) = self.driver.upgrade() else { return 0 };
        if let Some(driver) = driver.try_lock() {
            self.last_known.store(driver.current_max_send_streams().min(MAX_STREAMS), Relaxed);
        }
        self.last_known.load(Relaxed)
    }
}

pub struct Connection {
    pub sender: Sender,
    pub address: Option<SocketAddr>,
    /// An HTTP/1 connection serves an HTTP/2 client only if the server was offered the choice.
    pub offered_h2: bool,
}

pub struct Pool {
    kept: Mutex<BTreeMap<Target, Vec<IdleConnection>>>,
    /// Bounds the whole pool, or calls to many hosts would fill the process's descriptors with idle connections.
    slots: Arc<Semaphore>,
}

/// An idle connection, the time of its last use, and its slot in the pool.
type IdleConnection = (Connection, Instant, OwnedSemaphorePermit);

impl Pool {
    /// A pool that closes what has been idle for too long.
    pub fn start() -> Arc<Self> {
        let slots = Semaphore::new(Descriptors::of_process().idle_upstream).into();
        let pool = Arc::new(Self { kept: Mutex::default(), slots });
        let weak = Arc::downgrade(&pool);
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(KEEP_IDLE / 4).await;
                let Some(pool) = weak.upgrade() else { return };
                pool.kept.lock().retain(|_, kept| {
                    kept.retain(|(_, used, _)| used.elapsed() < KEEP_IDLE);
                    !kept.is_empty()
                });
            }
        });
        pool
    }

    pub fn take(&self, vetted: &Addresses, wants_h2: bool) -> Option<Connection> {
        let mut all = self.kept.lock();
        let kept = all.get_mut(&vetted.target)?;
        let index = kept.iter().rposition(|(connection, ..)| {
            let is_vetted =
                connection.address.map_or(vetted.addresses.is_empty(), |at| vetted.addresses.contains(&at));
            is_vetted
                && match &connection.sender {
                    Sender::H1(sender, ..) => sender.is_ready() && connection.offered_h2 == wants_h2,
                    // Past the server's limit a request would queue inside hyper, where no policy reaches it.
                    Sender::H2(sender, streams) => {
                        wants_h2 && !sender.is_closed() && Arc::strong_count(streams) <= streams.limit()
                    }
                }
        })?;
        let shared = kept[index].0.share().inspect(|_| kept[index].1 = Instant::now());
        shared.or_else(|| Some(kept.remove(index).0))
    }

    pub fn put(&self, target: Target, connection: Connection) {
        let mut all = self.kept.lock();
        let kept = all.entry(target).or_default();
        if kept.len() >= MAX_IDLE_PER_TARGET || (self.slots.available_permits() == 0 && !kept.is_empty()) {
            drop(kept.remove(0));
        }
        let place = self.slots.clone().try_acquire_owned();
        kept.extend(place.ok().map(|place| (connection, Instant::now(), place)));
    }
}

impl Connection {
    /// None for HTTP/2, whose buffers serve many runs at once.
    pub fn account(&self) -> Option<&Arc<BufferAccount>> {
        if let Sender::H1(_, account, _) = &self.sender { Some(account) } else { None }
    }

    pub fn charge_to(&self, buffers: Option<&Arc<memory::Pool>>) -> Result<(), Refusal> {
        self.account().map_or(Ok(()), |account| account.charge_to(buffers.map(memory::Pool::empty)))
    }

    /// Another handle on an HTTP/2 connection.
    pub fn share(&self) -> Option<Self> {
        let Sender::H2(sender, streams) = &self.sender else { return None };
        Some(Self { sender: Sender::H2(sender.clone(), streams.clone()), ..*self })
    }
}
