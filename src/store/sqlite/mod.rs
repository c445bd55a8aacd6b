//! SQLite, shared by any number of processes on one machine. Each has one thread that writes.

mod connection;
mod readers;
#[cfg(test)]
mod tests;
mod writer;

use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::{Arc, mpsc};

use anyhow::Context;

use self::connection::Connection;
use self::readers::Readers;
use self::writer::Writer;
use super::Shared;
use super::job::Job;
use super::key::StoreKey;
use super::presence::Presence;
use crate::base::files::make_private_directory;

const READERS_FOR_AGENTS: usize = 2;
const READERS_FOR_OPERATORS: usize = 4;

pub struct Sqlite {
    jobs: mpsc::Sender<Box<dyn Job>>,
    pub for_agents: Readers,
    pub for_operators: Readers,
}

impl Sqlite {
    pub(super) fn open(directory: &Path, key: Option<StoreKey>) -> anyhow::Result<(Arc<Shared>, Self)> {
        let path = directory.join("tollgate.db");
        let prepare = || {
            make_private_directory(directory)?;
            // SQLite gives its other files the mode of this one. An existing file is not opened here,
            // because closing it would drop the locks that this process holds on it.
            std::fs::OpenOptions::new().write(true).create_new(true).mode(0o600).open(&path).ok();
            Presence::by_lock(directory)
        };
        let presence =
            prepare().with_context(|| format!("cannot use the state directory {}", directory.display()))?;
        let key = key.map_or_else(|| StoreKey::of_directory(directory), Ok)?;
        let shared = Shared::new(key, presence);
        let sqlite =
            Self::start(&path, &shared).with_context(|| format!("cannot open {}", path.display()))?;
        Ok((shared, sqlite))
    }

    fn start(path: &Path, shared: &Arc<Shared>) -> anyhow::Result<Self> {
        let mut connection = Connection::open(path)?;
        connection.begin_write(true)?;
        let chain = shared.prepare(&mut connection)?;
        let seen_signal = connection.latest_signal()?;
        connection.commit()?;

        let (jobs, inbox) = mpsc::channel();
        let writer = Writer::new(connection, chain, shared.clone(), seen_signal);
        std::thread::Builder::new().name("store".into()).spawn(move || writer.serve(&inbox))?;
        // Those for agents are opened now, so that they work when no descriptor is left.
        let for_agents = Readers::new(path, READERS_FOR_AGENTS, READERS_FOR_AGENTS)?;
        let for_operators = Readers::new(path, READERS_FOR_OPERATORS, 0)?;
        Ok(Self { jobs, for_agents, for_operators })
    }

    pub fn submit(&self, job: Box<dyn Job>) {
        self.jobs.send(job).ok();
    }
}
