//! A PostgreSQL server that one test has to itself, to stop and to start.

use std::fs;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::os::unix::fs::PermissionsExt;
use std::sync::atomic::{AtomicU8, Ordering};

use tempfile::TempDir;
use tokio::process::Command;

use super::{Process, Signal, certificate_for, psql, tool, until};

pub const DATABASE_PASSWORD: &str = "database-password-7c1f";

pub struct Postgres {
    pub address: SocketAddr,
    server: Option<Process>,
    root: TempDir,
}

impl Postgres {
    /// It asks for a password, and offers TLS with a certificate from `origin_ca` for its address.
    pub async fn new() -> Self {
        let mut postgres = Self::placed();
        let (certificate, key) = certificate_for(&postgres.address.ip().to_string());

        postgres.write("password", DATABASE_PASSWORD);
        let options =
            "--no-sync --auth=scram-sha-256 --username=tollgate --pwfile=password --encoding=UTF8 --locale=C";
        postgres.spawn("initdb", options).finish().await.assert_success();
        postgres.write("data/server.crt", &certificate);
        postgres.write("data/server.key", &key);
        postgres.start().await;
        postgres
    }

    fn placed() -> Self {
        // On an address of its own, nothing takes its port while it is stopped.
        static LAST: AtomicU8 = AtomicU8::new(0);
        let ip = Ipv4Addr::new(127, 0, 54, LAST.fetch_add(1, Ordering::Relaxed) + 1);
        let address = TcpListener::bind((ip, 0)).unwrap().local_addr().unwrap();
        Self { address, server: None, root: TempDir::new().unwrap() }
    }

    /// From now on, no commit is confirmed before the standby has it.
    pub async fn synchronous_standby(&self) -> Self {
        let mut standby = Self::placed();
        let options = format!("--no-sync --checkpoint=fast --write-recovery-conf --dbname={}", self.url());
        standby.spawn("pg_basebackup", &options).finish().await.assert_success();
        standby.start().await;
        psql(&self.url(), "ALTER SYSTEM SET synchronous_standby_names = '*'");
        psql(&self.url(), "SELECT pg_reload_conf()");
        until("the standby", || {
            psql(&self.url(), "SELECT sync_state FROM pg_stat_replication").trim() == "sync"
        })
        .await;
        standby
    }

    /// What the server has printed since it started.
    pub fn log(&self) -> String {
        self.server.as_ref().unwrap().stderr.text()
    }

    /// With no TLS.
    pub fn url(&self) -> String {
        Self::url_at(self.address)
    }

    pub fn url_at(address: SocketAddr) -> String {
        format!("postgres://tollgate:{DATABASE_PASSWORD}@{address}/postgres")
    }

    pub async fn start(&mut self) {
        // Only processes crash here, never the machine, so fsync would add nothing but time.
        let (ip, port) = (self.address.ip(), self.address.port());
        let options = format!("-h {ip} -p {port} --unix_socket_directories= --ssl=on --fsync=off");
        let server = self.server.insert(self.spawn("postgres", &options));
        server.stderr.wait_for("ready to accept").await;
    }

    /// With no checkpoint, so that the next start has to recover.
    pub async fn crash(&mut self) {
        let mut server = self.server.take().unwrap();
        server.signal(Signal::QUIT);
        server.finish().await;
    }

    /// `protocol` is the newest version of TLS that it speaks.
    pub async fn restart_with(&mut self, certificate: &str, key: &str, protocol: &str) {
        self.crash().await;
        self.write("data/server.crt", certificate);
        self.write("data/server.key", key);
        self.write("data/postgresql.auto.conf", &format!("ssl_max_protocol_version = '{protocol}'"));
        self.start().await;
    }

    fn write(&self, name: &str, text: &str) {
        let path = self.root.path().join(name);
        fs::write(&path, text).unwrap();
        fs::set_permissions(path, fs::Permissions::from_mode(0o600)).unwrap();
    }

    /// PostgreSQL refuses to run as root, so it gets a user namespace in which it is somebody else.
    fn spawn(&self, program: &str, options: &str) -> Process {
        let mut command = Command::new("unshare");
        command.args(["--map-user=65534", "--map-group=65534", &tool("postgres", program), "-D", "data"]);
        command.args(options.split(' ')).current_dir(self.root.path()).env("LC_ALL", "C");
        Process::spawn(command)
    }
}

impl Drop for Postgres {
    /// Killed outright, it would leave its shared memory behind.
    fn drop(&mut self) {
        self.server.iter().for_each(|server| server.signal(Signal::QUIT));
        let lock = self.root.path().join("data/postmaster.pid");
        for _ in (0..500).take_while(|_| lock.exists()) {
            std::thread::sleep(std::time::Duration::from_millis(10));
        }
    }
}
