//! What every scenario shares: a directory, certificates and the running origin.

use std::env;
use std::fs;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tempfile::TempDir;

use crate::client::Route;
use crate::options::{Options, earlier_binary};
use crate::process::{Process, free_address};
use crate::{origin, tls};

pub struct Stage {
    pub options: Options,
    /// Where `scripts/install-tools` put the peers.
    pub tools: PathBuf,
    pub tollgate: PathBuf,
    /// A release to compare it with.
    pub earlier_tollgate: Option<PathBuf>,
    pub origin: SocketAddr,
    _origin: Process,
    directory: TempDir,
}

impl Stage {
    pub async fn set(options: Options, tools: PathBuf) -> Result<Self> {
        // Calls are addressed to api.openai.com, and peers may call home.
        let routes = fs::read_to_string("/proc/self/net/route").context("the benchmark needs Linux")?;
        ensure!(routes.lines().count() <= 1, "this network has more than loopback; use scripts/bench");
        let files = getrlimit(Resource::Nofile);
        setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files })?;

        let tollgate = env::var_os("TOLLGATE_BIN").or(option_env!("CARGO_BIN_EXE_tollgate").map(Into::into));
        let tollgate = fs::canonicalize(tollgate.context("set TOLLGATE_BIN")?).context("TOLLGATE_BIN")?;
        let earlier_tollgate =
            earlier_binary().map(fs::canonicalize).transpose().context("TOLLGATE_EARLIER_BIN")?;
        let directory = TempDir::with_prefix("bench-")?;
        tls::write_certificates(directory.path())?;

        let origin = free_address()?;
        let mut command = Command::new(env::current_exe()?);
        command.env(origin::DIRECTORY, directory.path()).env(origin::ADDRESS, origin.to_string());
        let _origin = Process::serving("origin", command, directory.path(), origin).await?;
        Ok(Self { options, tools, tollgate, earlier_tollgate, origin, _origin, directory })
    }

    pub fn directory(&self) -> &Path {
        self.directory.path()
    }

    /// A new directory, which goes when the stage does.
    pub fn subdirectory(&self) -> Result<PathBuf> {
        Ok(TempDir::new_in(self.directory())?.keep())
    }

    pub fn ca(&self) -> Result<String> {
        Ok(fs::read_to_string(self.directory().join(tls::CA))?)
    }

    /// The way to the origin with no proxy.
    pub fn direct(&self) -> Result<Route> {
        Route::to_server(self.origin, &self.ca()?)
    }

    /// A program of an installed peer. It inherits no variable, as any could tune it or name a proxy.
    pub fn tool(&self, package: &str, program: &str) -> Command {
        let prefix = self.tools.join(package);
        let mut command = Command::new(prefix.join(program));
        let libraries = prefix.join(format!("usr/lib/{}-linux-gnu", env::consts::ARCH));
        command.env_clear().env("HOME", self.directory()).env("USER", "bench");
        command.env("LD_LIBRARY_PATH", libraries);
        command
    }
}
