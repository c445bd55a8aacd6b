//! The CA in the formats of clients that read no PEM: Java's keystore and Chromium's NSS database.

use std::path::Path;
use std::sync::LazyLock;

use anyhow::Result;
use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY as SHA1, digest};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use x509_cert::Certificate;
use x509_cert::der::{Decode, Encode};

use crate::upstream::roots::SYSTEM_ROOTS;

/// A JKS file with the certificates in `pem` and those of the keystore `original`, or else the system's roots. Every
/// Java reads this format as `cacerts`, also one that ships PKCS #12.
pub fn java_keystore(pem: &str, original: &[u8]) -> Vec<u8> {
    let (own, mut roots) = (parse(pem), certificates_in(original));
    if roots.is_empty() {
        roots.extend(SYSTEM_ROOTS.iter().map(|root| &**root));
    }
    let all: Vec<_> = own.iter().map(|it| &**it).chain(roots).collect();
    let number = |value: usize| u32::try_from(value).unwrap_or(u32::MAX).to_be_bytes();
    let text = |value: &str| [&number(value.len())[2..], value.as_bytes()].concat();
    let (magic, version, trusted_entry, date) = (0xFEED_FEED_u32.to_be_bytes(), number(2), number(2), [0; 8]);
    let mut store = [magic, version, number(all.len())].concat();
    for (index, der) in all.into_iter().enumerate() {
        let alias = text(&format!("root-{index}"));
        store.extend([&trusted_entry[..], &alias, &date, &text("X.509"), &number(der.len()), der].concat());
    }
    // The format's checksum, under the password that every `cacerts` has.
    let password: Vec<_> = "changeit".encode_utf16().flat_map(u16::to_be_bytes).collect();
    let checksum = digest(&SHA1, &[&password[..], b"Mighty Aphrodite", &store].concat());
    [&store, checksum.as_ref()].concat()
}

/// JKS, and the PKCS #12 that JDKs ship, both hold their certificates as plain DER.
fn certificates_in(store: &[u8]) -> Vec<&[u8]> {
    // Two nested sequences and then the version: how every X.509 v3 certificate starts.
    static START: LazyLock<Option<regex::bytes::Regex>> = LazyLock::new(|| {
        regex::bytes::Regex::new(r"(?s-u)\x30\x82..\x30(?:\x81.|\x82..)\xA0\x03\x02\x01\x02").ok()
    });
    let whole = |start: usize| {
        let length = u16::from_be_bytes(*store.get(start + 2..)?.first_chunk()?);
        store.get(start..start + 4 + usize::from(length))
    };
    START.iter().flat_map(|start| start.find_iter(store)).filter_map(|found| whole(found.start())).collect()
}

/// Writes a `cert9.db` that trusts the certificates in `pem` for servers. NSS adds its other files and columns itself.
pub fn write_nss_database(pem: &str, path: &Path) -> Result<()> {
    // A column is named after its PKCS #11 attribute, and a number is four bytes.
    const TABLE: &str = "
        PRAGMA journal_mode = OFF;
        PRAGMA synchronous = OFF;
        CREATE TABLE nssPublic (id PRIMARY KEY UNIQUE ON CONFLICT ABORT, a0, a1, a2, a3, a11, a80, a81, a82, a101, a102,
            a170, ace536358, ace536359, ace53635a, ace53635b, ace536360, ace5363b4, ace5363b5)";
    // Class, token, private, modifiable, label, issuer, serial number; then type, value, subject and id.
    const CERTIFICATE: &str = "
        INSERT INTO nssPublic (id, a0, a1, a2, a170, a3, a81, a82, a80, a11, a101, a102)
        VALUES (?1, x'00000001', x'01', x'00', x'01', ?2, ?3, ?4, x'00000000', ?5, ?6, ?7)";
    // The same first seven; then the hash, 'trusted CA' for servers, 'must verify' for other uses, and no step-up.
    const TRUST: &str = "
        INSERT INTO nssPublic (id, a0, a1, a2, a170, a3, a81, a82,
            ace5363b4, ace536358, ace536359, ace53635a, ace53635b, ace536360)
        VALUES (?1, x'ce534353', x'01', x'00', x'01', ?2, ?3, ?4,
            ?5, x'ce534352', x'ce534353', x'ce534353', x'ce534353', x'00')";
    let database = rusqlite::Connection::open(path)?;
    database.execute_batch(TABLE)?;
    for (id, der) in (1_i64..).step_by(2).zip(parse(pem)) {
        // One of the user's own may be too odd to parse, and must not keep the run from starting.
        let Ok(Certificate { tbs_certificate: fields, .. }) = Certificate::from_der(&der) else { continue };
        let (issuer, serial) = (fields.issuer.to_der()?, fields.serial_number.to_der()?);
        let (label, hash) = (format!("Tollgate {id}").into_bytes(), digest(&SHA1, &der));
        let subject = fields.subject.to_der()?;
        database.execute(CERTIFICATE, (id, &label, &issuer, &serial, &*der, subject, hash.as_ref()))?;
        database.execute(TRUST, (id + 1, &label, &issuer, &serial, hash.as_ref()))?;
    }
    Ok(())
}

fn parse(pem: &str) -> Vec<CertificateDer<'static>> {
    CertificateDer::pem_slice_iter(pem.as_bytes()).flatten().collect()
}
