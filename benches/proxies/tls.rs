//! Certificates, and the one way in which the client and the origin speak TLS.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, KeyUsagePurpose};
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::version::TLS13;
use rustls::{ClientConfig, RootCertStore, ServerConfig};

use crate::payload::{API_HOST, MODEL_HOST};

pub const CA: &str = "ca.pem";
/// The CA's key and certificate, for the peers that intercept.
pub const SIGNER: &str = "signer.pem";
/// The key and certificate of the origin, and of the peers that are servers.
pub const SERVER: &str = "server.pem";

pub fn write_certificates(directory: &Path) -> Result<()> {
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    params.distinguished_name.push(DnType::CommonName, "Benchmark");
    let ca = CertifiedIssuer::self_signed(params, KeyPair::generate()?)?;

    let mut params = CertificateParams::new(["localhost", API_HOST, MODEL_HOST].map(String::from))?;
    params.distinguished_name.push(DnType::CommonName, "localhost");
    params.use_authority_key_identifier_extension = true;
    let key = KeyPair::generate()?;
    let server = params.signed_by(&key, &ca)?;

    fs::write(directory.join(CA), ca.pem())?;
    fs::write(directory.join(SIGNER), ca.key().serialize_pem() + &ca.pem())?;
    Ok(fs::write(directory.join(SERVER), key.serialize_pem() + &server.pem())?)
}

pub fn client(ca: &str) -> Result<Arc<ClientConfig>> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(CertificateDer::pem_slice_iter(ca.as_bytes()).flatten());
    let mut config = ClientConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&TLS13])?
        .with_root_certificates(roots)
        .with_no_client_auth();
    config.alpn_protocols = vec![b"http/1.1".into()];
    Ok(Arc::new(config))
}

pub fn server(directory: &Path) -> Result<Arc<ServerConfig>> {
    let pem = directory.join(SERVER);
    let mut config = ServerConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&TLS13])?
        .with_no_client_auth()
        .with_single_cert(vec![CertificateDer::from_pem_file(&pem)?], PrivateKeyDer::from_pem_file(&pem)?)?;
    config.alpn_protocols = vec![b"http/1.1".into()];
    Ok(Arc::new(config))
}

/// With one cipher on offer at both ends, every proxy does the same cryptography whatever it prefers.
fn provider() -> Arc<CryptoProvider> {
    Arc::new(CryptoProvider {
        cipher_suites: vec![aws_lc_rs::cipher_suite::TLS13_AES_128_GCM_SHA256],
        kx_groups: vec![aws_lc_rs::kx_group::X25519],
        ..aws_lc_rs::default_provider()
    })
}
