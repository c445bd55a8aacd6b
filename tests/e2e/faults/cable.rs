//! A TCP relay whose connections can be reset. A socket that is merely dropped closes in good order.

use std::net::SocketAddr;
use std::time::Duration;

use rustix::net::sockopt::set_socket_linger;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

pub struct Cable {
    pub address: SocketAddr,
    resets: watch::Sender<()>,
}

impl Cable {
    /// It accepts until it is dropped.
    pub async fn to(server: SocketAddr) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (address, (resets, mut watcher)) = (listener.local_addr().unwrap(), watch::channel(()));
        tokio::spawn(async move {
            loop {
                tokio::select! {
                    biased;
                    changed = watcher.changed() => if changed.is_err() { return },
                    Ok((near, _)) = listener.accept() => drop(tokio::spawn(relay(near, server, watcher.clone()))),
                }
            }
        });
        Self { address, resets }
    }

    /// Sends RST to both ends of every open connection.
    pub fn reset(&self) {
        self.resets.send_replace(());
    }
}

async fn relay(mut near: TcpStream, server: SocketAddr, mut resets: watch::Receiver<()>) {
    let mut far = TcpStream::connect(server).await.unwrap();
    for socket in [&near, &far] {
        socket.set_nodelay(true).ok();
        set_socket_linger(socket, Some(Duration::ZERO)).ok();
    }
    tokio::select! {
        _ = tokio::io::copy_bidirectional(&mut near, &mut far) => {}
        _ = resets.changed() => {}
    }
}
