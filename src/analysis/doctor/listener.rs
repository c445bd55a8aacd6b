//! A listener on loopback that is both the proxy and the server for a client on trial.

use std::convert::Infallible;

use anyhow::Result;
use http::{Request, Response};
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio_rustls::TlsAcceptor;

use crate::base::body;
use crate::tls::listener::TLS_HANDSHAKE;

/// How a request arrived.
#[derive(Clone, Copy, PartialEq)]
pub enum Arrival {
    ByProxy,
    Direct,
}

/// Answers each request with nothing, which to git is an empty repository. It never returns.
pub async fn serve(
    socket: TcpListener,
    tls: TlsAcceptor,
    arrived: watch::Sender<Option<Arrival>>,
) -> Infallible {
    let mut connections = JoinSet::new();
    while let Ok((stream, _)) = socket.accept().await {
        connections.spawn(answer(stream, tls.clone(), arrived.clone()));
    }
    std::future::pending().await
}

async fn answer(stream: TcpStream, tls: TlsAcceptor, arrived: watch::Sender<Option<Arrival>>) -> Result<()> {
    let mut stream = BufReader::new(stream);
    let way = if stream.fill_buf().await?.first() == Some(&TLS_HANDSHAKE) {
        Arrival::Direct
    } else {
        Arrival::ByProxy
    };
    if way == Arrival::ByProxy {
        // The head of a CONNECT, up to its empty line.
        let mut head = tokio::io::AsyncReadExt::take(&mut stream, 16 << 10);
        while head.read_until(b'\n', &mut Vec::new()).await? > 2 {}
        stream.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
    }
    let service = service_fn(move |_: Request<Incoming>| {
        arrived.send_replace(Some(way));
        std::future::ready(Ok::<_, Infallible>(Response::new(body::whole(""))))
    });
    let stream = TokioIo::new(tls.accept(stream).await?);
    auto::Builder::new(TokioExecutor::new()).serve_connection(stream, service).await.ok();
    Ok(())
}
