//! `store.url`: where the server is, and how it proves who it is.

use std::net::IpAddr;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use percent_encoding::percent_decode_str;
use tokio_postgres::Config;
use tokio_postgres::config::{Host, SslMode, TargetSessionAttrs};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::session::CONNECT_WITHIN;
use super::tls::{Check, Roots};

/// It holds a password, so it has no `Debug`, and no error quotes the URL.
#[derive(Clone)]
pub struct Address {
    pub(super) config: Arc<Config>,
    pub(super) tls: MakeRustlsConnect,
}

impl Address {
    pub fn parse(url: &str) -> Result<Self> {
        let (rest, TlsOptions { mode, root_file }) = take_tls_options(url)?;
        let mut config: Config =
            rest.parse().map_err(|_| anyhow!("it has a malformed port, or an option that is unknown"))?;
        let hosts = u32::try_from(config.get_hosts().len())?;
        ensure!(hosts > 0, "it names no host");
        let (ssl_mode, check) = match (mode.as_deref(), root_file.as_deref()) {
            (Some("disable"), _) => (SslMode::Disable, Check::NoTls),
            (None, None) if is_on_this_machine(&config) => (SslMode::Disable, Check::NoTls),
            (Some("verify-ca"), Some(file)) if file != "system" => {
                (SslMode::Require, Check::Chain(Roots::load(Some(file))?))
            }
            // Unlike libpq, `require` verifies: whoever passes for the database gets its password and can approve calls.
            // And anybody can get a certificate from a public CA, so without the name that would prove nothing.
            (None | Some("require" | "verify-ca" | "verify-full"), file) => {
                (SslMode::Require, Check::ChainAndName(Roots::load(file)?))
            }
            (Some(_), _) => bail!("its `sslmode` must be verify-full, verify-ca or disable"),
        };
        // As libpq does, since a server offers no TLS on a Unix socket.
        let is_socket = config.get_hostaddrs().is_empty()
            && config.get_hosts().iter().all(|host| matches!(host, Host::Unix(_)));
        config
            .ssl_mode(if is_socket { SslMode::Disable } else { ssl_mode })
            .target_session_attrs(TargetSessionAttrs::ReadWrite)
            .connect_timeout(CONNECT_WITHIN / hosts);
        if config.get_application_name().is_none() {
            config.application_name("tollgate");
        }
        let tls = check.into_client_config()?;
        Ok(Self { config: config.into(), tls: MakeRustlsConnect::new(tls) })
    }
}

impl std::fmt::Display for Address {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let hosts = self.config.get_hosts().iter().map(|host| match host {
            Host::Tcp(name) => name.clone(),
            Host::Unix(directory) => directory.display().to_string(),
        });
        write!(f, "PostgreSQL at {}", hosts.collect::<Vec<_>>().join(","))
    }
}

/// The two options of libpq that the driver leaves to its caller.
#[derive(Default)]
struct TlsOptions {
    mode: Option<String>,
    root_file: Option<String>,
}

fn take_tls_options(url: &str) -> Result<(String, TlsOptions)> {
    let rest = url.strip_prefix("postgres://").or(url.strip_prefix("postgresql://"));
    let rest = rest.context("expected a URL such as postgres://user:password@host/database")?;
    // Otherwise part of the password would be taken for a host, and be looked up and shown.
    ensure!(
        rest.rsplit_once('@').is_none_or(|(login, _)| !login.contains(['@', '/', '?'])),
        "in its user, password and options, write @ as %40, / as %2F and ? as %3F"
    );
    let (base, query) = url.split_once('?').unwrap_or((url, ""));
    let (mut options, mut kept) = (TlsOptions::default(), Vec::new());
    for field in query.split('&').filter(|field| !field.is_empty()) {
        let decoded = |value| Some(percent_decode_str(value).decode_utf8_lossy().into_owned());
        match field.split_once('=') {
            Some(("sslmode", value)) => options.mode = decoded(value),
            Some(("sslrootcert", value)) => options.root_file = decoded(value),
            _ => kept.push(field),
        }
    }
    Ok((format!("{base}?{}", kept.join("&")), options))
}

fn is_on_this_machine(config: &Config) -> bool {
    let is_local = |host: &Host| match host {
        Host::Tcp(name) => name == "localhost" || name.parse().is_ok_and(|ip: IpAddr| ip.is_loopback()),
        Host::Unix(_) => true,
    };
    config.get_hosts().iter().all(is_local) && config.get_hostaddrs().iter().all(IpAddr::is_loopback)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_this_machine_is_reached_without_tls_unless_the_url_says_so() {
        for (url, expected) in [
            ("postgres://u:p@localhost/db", SslMode::Disable),
            ("postgres://u:p@[::1]:5433/db", SslMode::Disable),
            ("postgres:///db?host=/run/postgresql", SslMode::Disable),
            ("postgresql://u:p@db.test/db", SslMode::Require),
            ("postgres://u:p@localhost,db.test/db", SslMode::Require),
            ("postgres://u:p@localhost/db?hostaddr=192.0.2.1", SslMode::Require),
            ("postgres://u:p@localhost/db?sslmode=verify-full&application_name=x", SslMode::Require),
            ("postgres:///db?host=/run/postgresql&sslmode=require", SslMode::Disable),
            ("postgres://u:p@db.test/db?sslmode=disable", SslMode::Disable),
        ] {
            assert_eq!(Address::parse(url).unwrap().config.get_ssl_mode(), expected, "{url}");
        }
    }

    #[test]
    fn a_bad_url_is_explained_and_not_quoted() {
        for (url, cause) in [
            ("mysql://u:hunter2@db.test/db", "postgres://"),
            ("postgres://u:a@hunter2@db.test/db", "%40"),
            ("postgres://db.test/db?password=a@hunter2", "%40"),
            ("postgres://u:hunter2/db", "port"),
            ("postgres://u:p@db.test/db?hunter2=1", "option"),
            ("postgres://u:hunter2@db.test/db?sslmode=strict", "verify-full"),
            ("postgres://u:hunter2@db.test/db?sslrootcert=ca.pem", "absolute"),
            ("postgres://u:hunter2@/db", "no host"),
        ] {
            let error = format!("{:#}", Address::parse(url).err().unwrap());
            assert!(error.contains(cause) && !error.contains("hunter2"), "{url}: {error}");
        }
    }
}
