//! Whether the clients that read no variable trust the CA in an isolated run.

use std::net::Ipv4Addr;
use std::path::Path;

use anyhow::{Context, Result};
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;

use super::{Check, Status, finish, isolation, listener};
use crate::base::text::shorten;
use crate::config::secret::find_program;
use crate::tls::Authority;

const HOST: &str = "doctor.test";
const JAVA_SOURCE: &str = "class Get { public static void main(String[] url) throws Exception {
    java.net.URI.create(url[0]).toURL().openStream().close(); } }";

struct Client {
    name: &'static str,
    programs: &'static [&'static str],
    /// The URL follows them.
    arguments: &'static [&'static str],
    fix: &'static str,
}

const CLIENTS: [Client; 2] = [
    Client {
        name: "java",
        programs: &["java"],
        arguments: &["Get.java"],
        fix: "Set JAVA_HOME, or start Java with -Djavax.net.ssl.trustStore=/run/tollgate/cacerts. This trial needs JDK 11 or later",
    },
    Client {
        name: "chromium",
        programs: &["chromium", "chromium-browser", "google-chrome"],
        arguments: &["--headless", "--no-sandbox", "--disable-gpu", "--dump-dom"],
        fix: "Use a Chromium that is neither a snap nor a Flatpak, such as Playwright's",
    },
];

pub async fn check(scratch: &Path, authority: &Authority, is_isolated: bool) -> Vec<Check> {
    let check = async |client: &Client| {
        let Client { name, fix, .. } = *client;
        let Some(program) = client.programs.iter().find_map(|name| find_program(name)) else {
            return Check::new(name, Status::Skipped, "it is not on PATH, outside the working directory");
        };
        if !is_isolated {
            return Check::new(name, Status::Skipped, "it trusts the CA only in an isolated run");
        }
        match fetch(scratch, authority, client, &program).await {
            Ok(()) => {
                Check::new(name, Status::Ok, format!("{} trusts the CA when isolated", program.display()))
            }
            // Most agents use neither.
            Err(error) => {
                let detail = format!("{} did not get through: {error:#}", program.display());
                Check::new(name, Status::Warning, detail).fix(fix)
            }
        }
    };
    let mut checks = Vec::new();
    for client in &CLIENTS {
        checks.push(check(client).await);
    }
    checks
}

/// The run's policy allows one host, which is a listener on loopback.
async fn fetch(scratch: &Path, authority: &Authority, client: &Client, program: &Path) -> Result<()> {
    let socket = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    let tls = TlsAcceptor::from(authority.server_for(&HOST.parse().map_err(anyhow::Error::msg)?)?);
    let config = format!(
        "policy.default = 'deny'\nrule = [{{ action = 'allow', host = '{HOST}' }}]\n\
         upstream = {{ ca_files = ['ca.pem'], connect_to = {{ '{HOST}:443' = '{}' }} }}",
        socket.local_addr()?
    );
    let mut command = isolation::isolated(scratch, &config)?;
    std::fs::write(scratch.join(isolation::PROJECT).join("Get.java"), JAVA_SOURCE)?;
    command.envs(std::env::var_os("JAVA_HOME").map(|home| ("JAVA_HOME", home)));
    command.arg(program).args(client.arguments).arg(format!("https://{HOST}/"));
    let (arrived, way) = watch::channel(None);
    let output = tokio::select! {
        output = finish(&mut command) => output?,
        never = listener::serve(socket, tls, arrived) => match never {},
    };
    let has_arrived = way.borrow().is_some();
    has_arrived.then_some(()).with_context(|| {
        let said = String::from_utf8_lossy(&output.stderr);
        // Tollgate's own lines are JSON.
        let cause = said.lines().find(|line| !line.starts_with('{') && line.to_lowercase().contains("error"));
        let cause = said.lines().find(|line| line.starts_with("Exception")).or(cause);
        cause.map_or(format!("it ended with {}", output.status), |line| shorten(line, 300).into())
    })
}
