//! The certificate authority behind the test servers, and both sides of a handshake.

use std::io;
use std::sync::{Arc, LazyLock};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::server::Acceptor;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio::io::BufReader;
use tokio::net::TcpStream;
use tokio_rustls::{LazyConfigAcceptor, TlsConnector, client};

use super::{Io, Wire, patiently};

static CA: LazyLock<CertifiedIssuer<'static, KeyPair>> = LazyLock::new(|| {
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.distinguished_name.push(DnType::CommonName, "Test servers");
    CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap()
});

/// The certificate that the test servers chain to.
pub fn origin_ca() -> String {
    CA.pem()
}

/// A certificate from [`origin_ca`] and its key, in PEM.
pub fn certificate_for(name: &str) -> (String, String) {
    let key = KeyPair::generate().unwrap();
    let leaf = CertificateParams::new([name.to_owned()]).unwrap().signed_by(&key, &CA).unwrap();
    (leaf.pem(), key.serialize_pem())
}

/// What a server speaks, and which certificate it shows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Transport {
    Plain,
    /// HTTP/2 or HTTP/1.1, with a valid certificate for whichever name the client asks for.
    Tls,
    TlsHttp1Only,
    TlsSelfSigned,
    TlsWrongName,
}

impl Transport {
    pub(super) async fn accept(self, tcp: TcpStream) -> io::Result<Wire> {
        if self == Self::Plain {
            return Ok(Wire::new(tcp));
        }
        let handshake = LazyConfigAcceptor::new(Acceptor::default(), tcp).await?;
        let name = match self {
            Self::TlsWrongName => "somebody-else.test".to_owned(),
            _ => handshake.client_hello().server_name().unwrap_or("127.0.0.1").to_owned(),
        };
        let (params, key) = (CertificateParams::new([name]).unwrap(), KeyPair::generate().unwrap());
        let leaf = match self {
            Self::TlsSelfSigned => params.self_signed(&key),
            _ => params.signed_by(&key, &CA),
        };
        let mut config = ServerConfig::builder_with_provider(default_provider().into())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(vec![leaf.unwrap().into()], PrivateKeyDer::Pkcs8(key.serialize_der().into()))
            .unwrap();
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        config.alpn_protocols.retain(|protocol| self != Self::TlsHttp1Only || protocol != b"h2");
        Ok(Wire::new(handshake.into_stream(Arc::new(config)).await?))
    }
}

/// The roots that a client trusts.
#[derive(Clone)]
pub struct Trust(Arc<RootCertStore>);

impl Trust {
    pub fn pem(bundle: &str) -> Self {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(CertificateDer::pem_slice_iter(bundle.as_bytes()).flatten());
        Self(Arc::new(roots))
    }

    pub async fn handshake(
        &self,
        wire: Wire,
        name: &str,
        alpn: &[&str],
    ) -> io::Result<client::TlsStream<BufReader<Box<dyn Io>>>> {
        let mut config = ClientConfig::builder_with_provider(default_provider().into())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(self.0.clone())
            .with_no_client_auth();
        config.alpn_protocols = alpn.iter().map(|protocol| protocol.as_bytes().into()).collect();
        let name = ServerName::try_from(name.to_owned()).unwrap();
        patiently("a TLS handshake", TlsConnector::from(Arc::new(config)).connect(name, wire.0)).await
    }
}
