//! Making many calls at once.

use std::time::{Duration, Instant};

use anyhow::Result;
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::task::JoinSet;

use crate::call::Call;
use crate::client::{Connection, Route};
use crate::proxy::Proxy;

pub const CONNECTIONS: usize = 32;

/// Time for a proxy to do what it has put off, such as committing audit records.
pub const SETTLING: Duration = Duration::from_millis(100);

#[derive(Clone, Copy)]
pub enum Until {
    Time(Instant),
    CallsEach(usize),
}

/// One round: the proxy's CPU seconds for each call. Handshakes come before it.
pub async fn cpu_per_call(proxy: &Proxy, call: &Call, connections: usize, time: Duration) -> Result<f64> {
    let connections = open(&proxy.route, call, connections).await?;
    proxy.settle().await?;
    let before = proxy.process.cpu()?;
    let (calls, _still_open) = repeat(connections, call, Until::Time(Instant::now() + time)).await?;
    proxy.settle().await?;
    Ok(proxy.process.cpu()?.since(&before).as_secs_f64() / calls as f64)
}

/// Connections that have each made the call once.
pub async fn open(route: &Route, call: &Call, count: usize) -> Result<Vec<Connection>> {
    several(0..count, |_| call.first(route)).await
}

/// Does the step for each item, [`CONNECTIONS`] at a time.
pub async fn several<T, U, F: Future<Output = Result<U>>>(
    items: impl IntoIterator<Item = T>,
    step: impl FnMut(T) -> F,
) -> Result<Vec<U>> {
    stream::iter(items).map(step).buffer_unordered(CONNECTIONS).try_collect().await
}

/// Each connection makes its next call as soon as the last is answered. Gives the number of calls.
pub async fn repeat(
    connections: Vec<Connection>,
    call: &Call,
    until: Until,
) -> Result<(usize, Vec<Connection>)> {
    let mut tasks = JoinSet::new();
    for connection in connections {
        tasks.spawn(repeat_on(connection, call.clone(), until));
    }
    let done: Vec<_> = tasks.join_all().await.into_iter().collect::<Result<_>>()?;
    let (calls, connections): (Vec<_>, Vec<_>) = done.into_iter().unzip();
    Ok((calls.iter().sum(), connections))
}

async fn repeat_on(mut connection: Connection, call: Call, until: Until) -> Result<(usize, Connection)> {
    let mut calls = 0;
    loop {
        call.make(&mut connection).await?;
        calls += 1;
        let done = match until {
            Until::Time(end) => Instant::now() >= end,
            Until::CallsEach(count) => calls >= count,
        };
        if done {
            return Ok((calls, connection));
        }
    }
}
