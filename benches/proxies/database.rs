//! PostgreSQL, behind a relay that delays its answers and counts round trips.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::process::Command;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::process::{Process, free_address, output_of};
use crate::stage::Stage;

pub struct Database {
    /// Through the relay.
    pub url: String,
    direct: SocketAddr,
    round_trips: Arc<AtomicU64>,
    _server: Process,
}

impl Database {
    /// It has its default settings, so each commit waits for the disk.
    pub async fn start(stage: &Stage, delay: Duration) -> Result<Self> {
        let (directory, direct) = (stage.subdirectory()?, free_address()?);
        let tool = |program: &str, arguments: &str| {
            let mut command = stage.tool("postgres", &format!("bin/{program}"));
            command.current_dir(&directory).args(arguments.split(' '));
            command
        };
        output_of(&mut tool("initdb", "-D data --no-sync --auth=trust --username=bench --encoding=UTF8"))?;
        let serve = tool(
            "postgres",
            &format!("-D data -h 127.0.0.1 -p {} --unix_socket_directories=", direct.port()),
        );
        let _server = Process::serving("PostgreSQL", serve, &directory, direct).await?;

        let (listener, round_trips) = (TcpListener::bind("127.0.0.1:0")?, Arc::<AtomicU64>::default());
        let (url, counter) = (url_at(listener.local_addr()?), round_trips.clone());
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                relay(client, direct, delay, counter.clone()).ok();
            }
        });
        let database = Self { url, direct, round_trips, _server };
        for _ in (0..100).take_while(|_| database.execute(stage, "SELECT 1").is_err()) {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        Ok(database)
    }

    /// How often a client has spoken after hearing from the database, for any purpose.
    pub fn round_trips(&self) -> u64 {
        self.round_trips.load(Relaxed)
    }

    pub fn execute(&self, stage: &Stage, sql: &str) -> Result<()> {
        let mut psql: Command = stage.tool("postgres", "bin/psql");
        output_of(psql.args(["-X", "-c", sql, &url_at(self.direct)])).map(drop)
    }
}

fn url_at(address: SocketAddr) -> String {
    format!("postgres://bench@{address}/postgres")
}

/// With threads, since an async timer would add up to a millisecond.
fn relay(client: TcpStream, server: SocketAddr, delay: Duration, round_trips: Arc<AtomicU64>) -> Result<()> {
    let server = TcpStream::connect(server)?;
    client.set_nodelay(true).and(server.set_nodelay(true))?;
    let (mut to_client, mut to_server) = (client.try_clone()?, server.try_clone()?);
    let (has_heard, (answers, due)) =
        (Arc::new(AtomicBool::new(true)), mpsc::channel::<(Instant, Vec<u8>)>());
    let heard = has_heard.clone();
    thread::spawn(move || {
        each_read(client, |data| {
            round_trips.fetch_add(has_heard.swap(false, Relaxed).into(), Relaxed);
            to_server.write_all(data).is_ok()
        });
        to_server.shutdown(Shutdown::Both).ok();
    });
    thread::spawn(move || {
        each_read(server, |data| answers.send((Instant::now() + delay, data.to_vec())).is_ok())
    });
    thread::spawn(move || {
        for (at, data) in due {
            thread::sleep(at.saturating_duration_since(Instant::now()));
            heard.store(true, Relaxed);
            to_client.write_all(&data).ok();
        }
        to_client.shutdown(Shutdown::Both).ok();
    });
    Ok(())
}

fn each_read(mut socket: TcpStream, mut pass_on: impl FnMut(&[u8]) -> bool) {
    let mut buffer = vec![0; 1 << 16];
    while let Ok(length @ 1..) = socket.read(&mut buffer)
        && pass_on(&buffer[..length])
    {}
}
