//! Whether the clients on this machine follow the variables that `run` sets: to the proxy, and to its CA.

use std::net::{IpAddr, Ipv4Addr};
use std::path::Path;

use anyhow::{Result, anyhow};
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;

use super::listener::{self, Arrival};
use super::{Check, Status, bare_command, finish};
use crate::base::text::shorten;
use crate::config::secret::find_program;
use crate::run::variables::{self, Variables};
use crate::store::Store;
use crate::tls::{Authority, PYTHON_HOOK};

struct Client {
    name: &'static str,
    programs: &'static [&'static str],
    /// The URL follows them.
    arguments: &'static [&'static str],
    fix: &'static str,
}

/// curl and git are kept from their own config files, which could name a proxy beyond loopback.
const CLIENTS: [Client; 5] = [
    Client {
        name: "python",
        programs: &["python3", "python"],
        arguments: &["-I", "-c", "import sys, urllib.request as r; r.urlopen(sys.argv[1])"],
        fix: "Use a Python whose `ssl` module is built on OpenSSL and reads SSL_CERT_FILE, as from python.org or uv",
    },
    // As an SDK that brings its own roots does it.
    Client {
        name: "python bundles",
        programs: &["python3", "python"],
        arguments: &[
            "-c",
            "import ssl, sys, urllib.request as r; r.urlopen(sys.argv[1], context=ssl.create_default_context(capath='.'))",
        ],
        fix: "Use a Python 3 that reads PYTHONPATH, or give the SDK the file in SSL_CERT_FILE",
    },
    Client {
        name: "node",
        programs: &["node"],
        arguments: &[
            "-e",
            "fetch(process.argv[1]).catch(e => { console.error(String(e.cause ?? e)); process.exit(1) })",
        ],
        fix: "Use Node 22.21 or later, which reads both NODE_EXTRA_CA_CERTS and the proxy variables",
    },
    Client {
        name: "curl",
        programs: &["curl"],
        arguments: &["--disable", "--silent", "--show-error"],
        fix: "Use a curl that reads CURL_CA_BUNDLE, or give it --cacert \"$SSL_CERT_FILE\"",
    },
    Client {
        name: "git",
        programs: &["git"],
        arguments: &["ls-remote"],
        fix: "Use a git that has HTTPS support and reads GIT_SSL_CAINFO",
    },
];

pub async fn check(scratch: &Path, is_isolated: bool) -> Result<Vec<Check>> {
    let store = Store::open(scratch, None)?;
    let authority = Authority::open(&store).await?;
    store.close().await?;
    let tls = TlsAcceptor::from(authority.server_for(&IpAddr::from(Ipv4Addr::LOCALHOST).into())?);
    std::fs::write(scratch.join(PYTHON_HOOK.0), PYTHON_HOOK.1)?;
    let trial = Trial { tls, trust: authority.publish(scratch)?.variables(), scratch, is_isolated };
    let mut checks = futures_util::future::join_all(CLIENTS.iter().map(|client| trial.check(client))).await;
    checks.extend(super::stores::check(scratch, &authority, is_isolated).await);
    Ok(checks)
}

struct Trial<'a> {
    tls: TlsAcceptor,
    trust: Variables,
    scratch: &'a Path,
    is_isolated: bool,
}

impl Trial<'_> {
    async fn check(&self, client: &Client) -> Check {
        let Client { name, fix, .. } = *client;
        let Some(program) = client.programs.iter().find_map(|name| find_program(name)) else {
            return Check::new(name, Status::Skipped, "it is not on PATH, outside the working directory");
        };
        let trusts = format!("{} trusts the CA", program.display());
        match self.fetch(&program, client.arguments).await {
            Ok(Arrival::ByProxy) => Check::new(name, Status::Ok, format!("{trusts} and uses the proxy")),
            Ok(Arrival::Direct) if self.is_isolated => Check::new(
                name,
                Status::Ok,
                format!("{trusts}; it ignores the proxy variables, which isolation covers"),
            ),
            Ok(Arrival::Direct) => {
                Check::new(name, Status::Failed, format!("{trusts}, but goes round the proxy")).fix(fix)
            }
            Err(error) => {
                Check::failed(name, &error.context(format!("{} did not get through", program.display())), fix)
            }
        }
    }

    /// The URL has the listener's own address, so a client that ignores the proxy stays on loopback too.
    async fn fetch(&self, program: &Path, arguments: &[&str]) -> Result<Arrival> {
        let socket = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let (address, (arrived, way)) = (socket.local_addr()?, watch::channel(None));
        let mut command = bare_command(program);
        command.args(arguments).arg(format!("https://{address}/")).current_dir(self.scratch);
        command.envs(&self.trust).envs(variables::of_proxy(&format!("http://{address}")));
        command.env("PYTHONPATH", self.scratch);
        command.env("GIT_CONFIG_GLOBAL", "/dev/null").env("GIT_CONFIG_NOSYSTEM", "1");
        let output = tokio::select! {
            output = finish(&mut command) => output?,
            never = listener::serve(socket, self.tls.clone(), arrived) => match never {},
        };
        let way = *way.borrow();
        way.filter(|_| output.status.success()).ok_or_else(|| {
            let said = String::from_utf8_lossy(&output.stderr);
            // curl gives the cause first, and the others last.
            let cause = said.lines().rfind(|line| line.starts_with("curl: ")).or(said.trim().lines().last());
            anyhow!(
                "{}",
                cause.map_or(format!("it ended with {}", output.status), |line| shorten(line, 300).into())
            )
        })
    }
}
