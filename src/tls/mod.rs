//! The certificate authority whose leaves let Tollgate read an agent's TLS. It is never installed system-wide.

pub mod keys;
pub mod listener;
pub mod stores;
mod trust_files;

use std::collections::HashMap;
use std::io::Write;
use std::path::Path;
use std::sync::Arc;

use anyhow::Context;
use arc_swap::ArcSwap;
use base64::Engine;
use parking_lot::Mutex;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer,
    KeyPair, KeyUsagePurpose, SerialNumber,
};
use rustls::ServerConfig;
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer};
use rustls::server::{ServerSessionMemoryCache, StoresServerSessions};
use time::{Duration, OffsetDateTime};

use self::keys::{CA_CHANGED, Stored};
pub use self::trust_files::TrustFiles;
use crate::base::clock::Timestamp;
use crate::base::crypto::{self, random_bytes, random_text};
use crate::base::files::make_private_directory;
use crate::base::target::Host;
use crate::config::file::Upstream;
use crate::store::Store;
use crate::upstream::dial::read_roots;
use crate::upstream::roots::{self, SYSTEM_ROOTS};

const CA_LIFE: Duration = Duration::days(3650);
const LEAF_LIFE: Duration = Duration::days(30);
const LEAF_REUSE: Duration = Duration::days(1);
/// For clients whose clock is behind.
const BACKDATE: Duration = Duration::days(1);
const MAX_LEAVES: usize = 4096;

/// The name and text of the script that makes Python trust the CA. It goes beside the CA's files.
pub const PYTHON_HOOK: (&str, &str) = ("sitecustomize.py", include_str!("sitecustomize.py"));
/// The remedy for a handshake that a client broke off.
pub const IF_UNTRUSTED: &str = "It may not trust Tollgate's CA (`tollgate ca`). If it pins certificates, give a rule for that host `intercept = false`.";

pub struct Authority {
    /// The oldest first.
    keys: ArcSwap<Vec<Key>>,
    /// One key for all leaves, apart from the CA's own and never stored.
    leaf_key: KeyPair,
    sessions: Arc<dyn StoresServerSessions>,
}

struct Key {
    certificate: String,
    signs_from: Timestamp,
    issuer: Issuer<'static, KeyPair>,
    leaves: Mutex<HashMap<Host, (OffsetDateTime, Arc<ServerConfig>)>>,
}

impl Key {
    async fn load_all(store: &Store) -> anyhow::Result<Vec<Self>> {
        let all = store.write(keys::lock(), keys::load).await?.into_iter().map(|stored| {
            let Stored { name, certificate, key, signs_from } = stored;
            let issuer = Issuer::new(ca_params(&name), KeyPair::from_pem(&key)?);
            Ok(Self { certificate, signs_from, issuer, leaves: Mutex::default() })
        });
        all.collect()
    }

    /// The one that signs, and then any that is about to.
    fn in_force(all: &[Self]) -> &[Self] {
        &all[keys::signing(all.iter().map(|key| key.signs_from))..]
    }
}

impl Authority {
    /// Makes the CA on first use. Its key is kept sealed in the store.
    pub async fn open(store: &Store) -> anyhow::Result<Self> {
        Ok(Self {
            keys: ArcSwap::from_pointee(Key::load_all(store).await?),
            leaf_key: KeyPair::generate()?,
            sessions: ServerSessionMemoryCache::new(1024),
        })
    }

    /// Reloads the CAs when they are rotated.
    pub async fn follow(&self, store: &Store) {
        let mut changes = store.subscribe(CA_CHANGED);
        loop {
            match Key::load_all(store).await {
                Ok(keys) => {
                    self.keys.store(keys.into());
                    changes.changed().await;
                }
                Err(_) => tokio::time::sleep(std::time::Duration::from_secs(1)).await,
            }
        }
    }

    /// What a client should trust, in PEM: two certificates during a rotation.
    pub fn certificate(&self) -> String {
        Key::in_force(&self.keys.load()).iter().map(|key| key.certificate.as_str()).collect()
    }

    pub fn server_for(&self, host: &Host) -> anyhow::Result<Arc<ServerConfig>> {
        let (now, keys) = (OffsetDateTime::now_utc(), self.keys.load());
        let Key { issuer, leaves, .. } = Key::in_force(&keys).first().context("the stored CA is damaged")?;
        if let Some((_, config)) =
            leaves.lock().get(host).filter(|(made, _)| (now - *made).abs() < LEAF_REUSE)
        {
            return Ok(config.clone());
        }
        let mut params = CertificateParams::new([host.as_str().to_owned()])?;
        // A common name holds at most 64 bytes, and clients read only the alternative name.
        describe(&mut params, "Tollgate leaf", LEAF_LIFE);
        params.is_ca = IsCa::ExplicitNoCa;
        params.use_authority_key_identifier_extension = true;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let leaf = params.signed_by(&self.leaf_key, issuer)?;
        let key = PrivatePkcs8KeyDer::from(self.leaf_key.serialize_der());
        let mut config = ServerConfig::builder_with_provider(crypto::tls_provider())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(vec![leaf.into()], key.into())?;
        config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec(), b"http/1.0".to_vec()];
        config.session_storage = self.sessions.clone();
        let (config, mut leaves) = (Arc::new(config), leaves.lock());
        if leaves.len() >= MAX_LEAVES {
            leaves.clear();
        }
        leaves.insert(host.clone(), (now, config.clone()));
        Ok(config)
    }

    pub fn publish(&self, directory: &Path) -> anyhow::Result<TrustFiles> {
        publish(&self.certificate(), directory)
    }
}

/// Writes the public files that clients are pointed at.
pub fn publish(certificate: &str, directory: &Path) -> anyhow::Result<TrustFiles> {
    make_private_directory(directory).with_context(|| format!("cannot make {}", directory.display()))?;
    let files = TrustFiles::within(directory);
    for (path, text) in contents(certificate, &files) {
        replace(path, &text).with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(files)
}

pub fn contents<'a>(certificate: &str, files: &'a TrustFiles) -> [(&'a Path, String); 3] {
    let bundle = certificate.to_owned() + &as_pem(&SYSTEM_ROOTS);
    let wgetrc = format!("ca_certificate = {}\n", files.bundle.display());
    let for_node = certificate.to_owned() + &as_pem(&roots::of_node());
    [(&files.ca, for_node), (&files.bundle, bundle), (&files.wgetrc, wgetrc)]
}

/// The extra roots that an agent needs to reach a proxy with TLS. Tollgate's variables replace the agent's own roots,
/// so it would not otherwise trust a private issuer of `proxy.tls`.
pub fn proxy_issuers(proxy_has_tls: bool, upstream: &Upstream) -> anyhow::Result<String> {
    Ok(if proxy_has_tls { as_pem(&read_roots(&upstream.ca_files)?) } else { String::new() })
}

fn as_pem(certificates: &[CertificateDer<'_>]) -> String {
    let one = |certificate| {
        let text = base64::engine::general_purpose::STANDARD.encode(certificate);
        let lines: Vec<_> = text.as_bytes().chunks(64).map(String::from_utf8_lossy).collect();
        format!("-----BEGIN CERTIFICATE-----\n{}\n-----END CERTIFICATE-----\n", lines.join("\n"))
    };
    certificates.iter().map(one).collect()
}

/// Swaps the file in whole, since other runs may be reading it.
pub fn replace(path: &Path, text: &str) -> std::io::Result<()> {
    if std::fs::read_to_string(path).is_ok_and(|old| old == text) {
        return Ok(());
    }
    let draft = path.with_extension(random_text(8));
    std::fs::File::create_new(&draft)?.write_all(text.as_bytes())?;
    std::fs::rename(draft, path)
}

fn generate(signs_from: Timestamp) -> Result<Stored, rcgen::Error> {
    let (name, key) = (format!("Tollgate CA {}", random_text(8)), KeyPair::generate()?);
    Ok(Stored {
        certificate: ca_params(&name).self_signed(&key)?.pem(),
        key: key.serialize_pem(),
        name,
        signs_from,
    })
}

fn ca_params(name: &str) -> CertificateParams {
    let mut params = CertificateParams::default();
    describe(&mut params, name, CA_LIFE);
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    params
}

fn describe(params: &mut CertificateParams, name: &str, life: Duration) {
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    params.serial_number = Some(SerialNumber::from_slice(&random_bytes::<16>()));
    params.not_before = OffsetDateTime::now_utc() - BACKDATE;
    params.not_after = OffsetDateTime::now_utc() + life;
}
