//! TLS on Tollgate's own listeners, with the operator's certificate.

use std::path::Path;
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use arc_swap::ArcSwap;
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::net::TcpStream;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

use crate::base::crypto;
use crate::config::listener::Tls;
use crate::config::source::read_text;
use crate::upstream::dial::Duplex;

/// The first byte of a TLS connection.
pub const TLS_HANDSHAKE: u8 = 0x16;
/// Reading the files, unlike watching them, also works where certbot or Kubernetes swaps a link.
const LOOK_EVERY: Duration = Duration::from_secs(1);
const HANDSHAKE_WITHIN: Duration = Duration::from_secs(10);

pub struct ListenerTls(ArcSwap<ServerConfig>);

pub enum Greeting<S> {
    Tls(Box<TlsStream<S>>),
    /// The client did not begin with TLS. Nothing of it has been read.
    Plain(S),
}

impl ListenerTls {
    /// Follows the files until it is dropped. `key` names them in the config.
    pub fn open(key: &'static str, files: &Tls) -> Result<Arc<Self>> {
        let cannot = || format!("cannot use `{key}`");
        let pem = Pem::read(files).with_context(cannot)?;
        let tls = Arc::new(Self(ArcSwap::from_pointee(pem.server(files).with_context(cannot)?)));
        tokio::spawn(follow(Arc::downgrade(&tls), key, files.clone(), pem));
        Ok(tls)
    }

    /// None if the handshake fails or is slow.
    pub async fn greet<S: Duplex>(
        &self,
        socket: TcpStream,
        wrap: impl FnOnce(TcpStream) -> S,
    ) -> Option<Greeting<S>> {
        let greeting = async {
            let mut first = [0];
            socket.peek(&mut first).await.ok()?;
            let socket = wrap(socket);
            if first != [TLS_HANDSHAKE] {
                return Some(Greeting::Plain(socket));
            }
            Some(Greeting::Tls(TlsAcceptor::from(self.0.load_full()).accept(socket).await.ok()?.into()))
        };
        tokio::time::timeout(HANDSHAKE_WITHIN, greeting).await.ok()?
    }
}

async fn follow(tls: Weak<ListenerTls>, key: &str, files: Tls, loaded: Pem) {
    let (mut last, mut complaint) = (Some(loaded), None);
    loop {
        tokio::time::sleep(LOOK_EVERY).await;
        let Some(tls) = tls.upgrade() else { return };
        let now = Pem::read(&files);
        if now.as_ref().ok() == last.as_ref() {
            // The two files are not written at one instant, so a fault counts only once it has lasted.
            if let Some(error) = complaint.take() {
                tracing::error!("cannot use `{key}`: {error:#}; keeping the old certificate");
            }
            continue;
        }
        last = now.as_ref().ok().cloned();
        complaint = now.and_then(|pem| pem.server(&files)).map(|server| tls.0.store(server.into())).err();
        if complaint.is_none() {
            tracing::info!("the certificate of `{key}` was renewed");
        }
    }
}

#[derive(Clone, PartialEq)]
struct Pem {
    chain: String,
    key: String,
}

impl Pem {
    fn read(files: &Tls) -> Result<Self> {
        let read = |path: &Path| read_text(path).with_context(|| format!("cannot read {}", path.display()));
        Ok(Self { chain: read(&files.cert_file)?, key: read(&files.key_file)? })
    }

    /// The parser's own errors are not shown: they quote the file, which may hold the key.
    fn server(&self, files: &Tls) -> Result<ServerConfig> {
        let (cert_file, key_file) = (files.cert_file.display(), files.key_file.display());
        let chain: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(self.chain.as_bytes()).collect();
        let chain = chain.unwrap_or_default();
        ensure!(!chain.is_empty(), "{cert_file} is not a chain of PEM certificates");
        let key = PrivateKeyDer::from_pem_slice(self.key.as_bytes()).ok();
        let key = key.with_context(|| format!("{key_file} holds no unencrypted PEM private key"))?;
        let built = ServerConfig::builder_with_provider(crypto::tls_provider())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, key);
        let mut server = match built {
            Err(rustls::Error::InconsistentKeys(_)) => bail!("{key_file} is not the key of {cert_file}"),
            built => built.with_context(|| format!("{cert_file} and {key_file} make no identity"))?,
        };
        server.alpn_protocols = vec![b"http/1.1".to_vec(), b"http/1.0".to_vec()];
        Ok(server)
    }
}
