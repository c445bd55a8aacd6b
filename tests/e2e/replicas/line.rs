//! An unreliable line between a replica and its database.

use std::net::SocketAddr;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::support::Postgres;

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Fault {
    #[default]
    None,
    /// The server gets every second commit, and the connection closes in place of its answer.
    LosesAnswers,
    /// The connection closes in place of every second commit.
    LosesCommits,
    /// Nothing passes, and nothing is closed.
    Silent,
}

#[derive(Default)]
struct State {
    fault: Fault,
    commits: usize,
    losses: usize,
}

pub struct Line {
    pub url: String,
    state: Arc<Mutex<State>>,
}

impl Line {
    pub async fn to(postgres: &Postgres) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let line = Self { url: Postgres::url_at(listener.local_addr().unwrap()), state: Arc::default() };
        let (server, state) = (postgres.address, line.state.clone());
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(relay(client, server, state.clone()));
            }
        });
        line
    }

    pub fn set(&self, fault: Fault) {
        self.state.lock().fault = fault;
    }

    pub fn losses(&self) -> usize {
        self.state.lock().losses
    }
}

async fn relay(mut client: TcpStream, server: SocketAddr, state: Arc<Mutex<State>>) -> std::io::Result<()> {
    const COMMIT: &[u8] = b"COMMIT\0";
    let mut server = TcpStream::connect(server).await?;
    client.set_nodelay(true).and(server.set_nodelay(true))?;
    let (mut buffer, mut answer, mut loses_answer) = (vec![0; 1 << 16], vec![0; 1 << 16], false);
    loop {
        let (data, is_request) = tokio::select! {
            read = client.read(&mut buffer) => (&buffer[..read?], true),
            read = server.read(&mut answer) => (&answer[..read?], false),
        };
        let (fault, has_commit) = (state.lock().fault, memchr::memmem::find(data, COMMIT).is_some());
        if fault == Fault::Silent {
            return std::future::pending().await;
        }
        if has_commit && is_request && fault != Fault::None {
            let mut state = state.lock();
            state.commits += 1;
            loses_answer = state.commits.is_multiple_of(2);
            state.losses += usize::from(loses_answer);
        }
        if data.is_empty() || (has_commit && loses_answer && (!is_request || fault == Fault::LosesCommits)) {
            return Ok(());
        }
        if is_request { &mut server } else { &mut client }.write_all(data).await?;
    }
}
