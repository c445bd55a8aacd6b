//! Connections, to whichever of the URL's hosts accepts writes.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use deadpool::managed::{self, Manager, Metrics, Object, PoolError, QueueMode, RecycleError, RecycleResult};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tokio_postgres::config::Host;
use tokio_postgres::error::SqlState;
use tokio_postgres::{Client, Config};
use tokio_util::task::AbortOnDropHandle;

use super::Address;
use super::session::{CONNECT_WITHIN, no_answer};
use crate::store::{Result, StoreError, TURN_WITHIN};

/// How long a host has before the next is tried beside it.
const HEAD_START: Duration = Duration::from_millis(300);
const CLOSE_IDLE_AFTER: Duration = Duration::from_secs(60);
const SERVER_FULL_WAIT: Duration = Duration::from_millis(50);

pub struct Connection {
    pub client: Client,
    /// Aborted, since on a silent line it would wait for ever.
    _driver: AbortOnDropHandle<()>,
}

pub struct Hosts {
    pub address: Address,
    each: Vec<Config>,
    last_good: AtomicUsize,
}

pub enum ConnectError {
    /// The server has no connection to spare.
    Full(StoreError),
    Other(StoreError),
}

impl Hosts {
    pub fn of(address: Address) -> Arc<Self> {
        let each = (0..address.config.get_hosts().len()).map(|index| only_host(&address.config, index));
        Arc::new(Self { each: each.collect(), address, last_good: AtomicUsize::new(0) })
    }

    /// The driver would try the hosts in turn, and wait without end for one that accepts and then says nothing.
    async fn connect(&self) -> std::result::Result<Connection, ConnectError> {
        let in_order = self.each.iter().enumerate().cycle().skip(self.last_good.load(Relaxed));
        let mut attempts = FuturesUnordered::new();
        for ((index, config), turn) in in_order.take(self.each.len()).zip(0u32..) {
            attempts.push(async move {
                sleep(HEAD_START * turn).await;
                (index, timeout(CONNECT_WITHIN, config.connect(self.address.tls.clone())).await)
            });
        }
        let (mut errors, mut is_full) = (Vec::new(), false);
        while let Some((index, attempt)) = attempts.next().await {
            errors.push(match attempt {
                Ok(Ok((client, driver))) => {
                    self.last_good.store(index, Relaxed);
                    let driver = tokio::spawn(async move { drop(driver.await) });
                    return Ok(Connection { client, _driver: AbortOnDropHandle::new(driver) });
                }
                Ok(Err(error)) => {
                    is_full |= error.code() == Some(&SqlState::TOO_MANY_CONNECTIONS);
                    (index, StoreError::from(error).0)
                }
                Err(_) => (index, no_answer().0),
            });
        }
        errors.sort();
        let errors: Vec<_> = errors.into_iter().map(|(_, error)| error).collect();
        let error = StoreError::new(errors.join("; at the next host, "));
        Err(if is_full { ConnectError::Full(error) } else { ConnectError::Other(error) })
    }
}

/// A `Config` cannot drop a host, so the rest is copied.
fn only_host(all: &Config, index: usize) -> Config {
    let mut one = Config::new();
    match all.get_hosts().get(index) {
        Some(Host::Tcp(name)) => one.host(name),
        Some(Host::Unix(directory)) => one.host_path(directory),
        None => &mut one,
    };
    all.get_hostaddrs().get(index).map(|address| one.hostaddr(*address));
    all.get_ports().get(index).or(all.get_ports().first()).map(|port| one.port(*port));
    all.get_user().map(|user| one.user(user));
    all.get_password().map(|password| one.password(password));
    all.get_dbname().map(|name| one.dbname(name));
    all.get_options().map(|options| one.options(options));
    all.get_application_name().map(|name| one.application_name(name));
    all.get_connect_timeout().map(|limit| one.connect_timeout(*limit));
    all.get_tcp_user_timeout().map(|limit| one.tcp_user_timeout(*limit));
    all.get_keepalives_interval().map(|interval| one.keepalives_interval(interval));
    all.get_keepalives_retries().map(|count| one.keepalives_retries(count));
    one.keepalives(all.get_keepalives())
        .keepalives_idle(all.get_keepalives_idle())
        .ssl_mode(all.get_ssl_mode())
        .ssl_negotiation(all.get_ssl_negotiation())
        .channel_binding(all.get_channel_binding())
        .target_session_attrs(all.get_target_session_attrs());
    one
}

pub struct Connector(Arc<Hosts>);

impl Manager for Connector {
    type Type = Connection;
    type Error = ConnectError;

    async fn create(&self) -> std::result::Result<Connection, ConnectError> {
        self.0.connect().await
    }

    /// A test query would cost a round trip. A session replaces a connection that turns out to be dead.
    async fn recycle(&self, connection: &mut Connection, _: &Metrics) -> RecycleResult<ConnectError> {
        if connection.client.is_closed() { Err(RecycleError::message("closed")) } else { Ok(()) }
    }
}

#[derive(Clone)]
pub struct Pool(managed::Pool<Connector>);

impl Pool {
    /// Connections are made as they are needed, and the one used last is used next, so a quiet process keeps few.
    pub fn new(hosts: &Arc<Hosts>, size: usize) -> Result<Self> {
        let builder =
            managed::Pool::builder(Connector(hosts.clone())).max_size(size).queue_mode(QueueMode::Lifo);
        builder.build().map(Self).map_err(|error| StoreError::new(error.to_string()))
    }

    pub async fn get(&self) -> Result<Object<Connector>> {
        let deadline = Instant::now() + TURN_WITHIN;
        loop {
            match timeout_at(deadline, self.0.get()).await {
                Ok(Ok(connection)) => return Ok(connection),
                // One of those that this pool has will come free.
                Ok(Err(PoolError::Backend(ConnectError::Full(_)))) if self.0.status().size > 0 => {
                    sleep(SERVER_FULL_WAIT).await;
                }
                Ok(Err(PoolError::Backend(ConnectError::Full(error) | ConnectError::Other(error)))) => {
                    return Err(error);
                }
                _ => return Err(StoreError::busy()),
            }
        }
    }

    pub fn address(&self) -> &Address {
        &self.0.manager().0.address
    }

    pub fn close_idle(&self) {
        self.0.retain(|_, metrics| metrics.last_used() < CLOSE_IDLE_AFTER);
    }

    /// After one has failed, the others that lie idle probably lead to the same server.
    pub fn start_afresh(&self) {
        self.0.retain(|_, _| false);
    }
}
