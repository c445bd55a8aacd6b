//! Checking the server's certificate as libpq does.
//!
//! A database's certificate is often made by hand, as PostgreSQL's manual shows, or by a cloud's own CA. So it may sign
//! itself, have its name only in the CN, or be of X.509 version 1. rustls takes none of these, and here they count only
//! under a file in `sslrootcert`.

use std::net::IpAddr;
use std::sync::Arc;

use anyhow::{Context, ensure};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{
    WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature,
    verify_tls13_signature_with_raw_key,
};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, SignatureVerificationAlgorithm, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, OtherError, RootCertStore, SignatureScheme,
};
use x509_cert::der::oid::db::rfc4519::COMMON_NAME;
use x509_cert::der::{Decode, Encode};
use x509_cert::ext::pkix::name::GeneralName;
use x509_cert::ext::pkix::{NameConstraints, SubjectAltName};
use x509_cert::spki::SubjectPublicKeyInfoOwned;
use x509_cert::{Certificate, TbsCertificate, Version};

use crate::base::crypto::tls_provider;

const UNKNOWN_ISSUER: &str = "the server's certificate is not from a trusted CA (UnknownIssuer); name the PEM file \
                              of its CA in `sslrootcert`";
const WRONG_NAME: &str = "if it names no host, as at Cloud SQL, use `sslmode=verify-ca` with the server's own CA in \
                          `sslrootcert`";

/// What the certificate must prove.
#[derive(Debug)]
pub enum Check {
    /// No certificate is expected, and none is accepted.
    NoTls,
    Chain(Roots),
    ChainAndName(Roots),
}

#[derive(Debug)]
pub struct Roots {
    store: RootCertStore,
    /// Empty for the system's.
    from_file: Vec<Certificate>,
}

impl Check {
    pub fn into_client_config(self) -> Result<ClientConfig, Error> {
        let provider = tls_provider();
        let verifier = Verifier { check: self, algorithms: provider.signature_verification_algorithms };
        let builder = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
        Ok(builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier)).with_no_client_auth())
    }
}

impl Roots {
    /// `file` is `sslrootcert`.
    pub fn load(file: Option<&str>) -> anyhow::Result<Self> {
        let (certificates, from_file) = match file {
            None | Some("system") => (rustls_native_certs::load_native_certs().certs, Vec::new()),
            Some(path) => {
                ensure!(path.starts_with('/'), "its `sslrootcert` must be an absolute path");
                let found =
                    CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
                let found = found.with_context(|| format!("cannot read {path} (`sslrootcert`)"))?;
                let parsed = found.iter().filter_map(|der| parse(der).ok()).collect();
                (found, parsed)
            }
        };
        let mut store = RootCertStore::empty();
        let (usable, _) = store.add_parsable_certificates(certificates);
        ensure!(usable > 0, "there is no CA to check the server with; name a PEM file in `sslrootcert`");
        Ok(Self { store, from_file })
    }

    /// Only rustls enforces a CA's name constraints, and only on the names that it reads itself.
    fn allow_common_name(&self, intermediates: &[CertificateDer<'_>]) -> bool {
        let is_free = |ca: &Certificate| matches!(ca.tbs_certificate.get::<NameConstraints>(), Ok(None));
        !self.from_file.is_empty()
            && self.from_file.iter().all(is_free)
            && intermediates.iter().all(|der| parse(der).is_ok_and(|ca| is_free(&ca)))
    }
}

#[derive(Debug)]
struct Verifier {
    check: Check,
    algorithms: WebPkiSupportedAlgorithms,
}

impl Verifier {
    fn verify_chain(
        &self,
        roots: &Roots,
        der: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<(), Error> {
        let parsed = parse(der).ok();
        if let Some(leaf) = parsed.as_ref().filter(|leaf| roots.from_file.contains(leaf)) {
            return verify_validity(&leaf.tbs_certificate, now);
        }
        let Some(leaf) = version_1(der) else {
            let (leaf, algorithms) = (ParsedCertificate::try_from(der)?, self.algorithms.all);
            let verified = verify_server_cert_signed_by_trust_anchor(
                &leaf,
                &roots.store,
                intermediates,
                now,
                algorithms,
            );
            // Of one that signs itself, rustls says only that it is a CA.
            let signs_itself =
                parsed.is_some_and(|leaf| leaf.tbs_certificate.issuer == leaf.tbs_certificate.subject);
            return verified
                .map_err(|error| if signs_itself { CertificateError::UnknownIssuer.into() } else { error });
        };
        let tbs = &leaf.tbs_certificate;
        let (signed, signature) = (tbs.to_der().map_err(malformed)?, leaf.signature.raw_bytes());
        let has_signed = |ca: &Certificate| {
            let ca = &ca.tbs_certificate;
            ca.subject == tbs.issuer
                && is_signed(&ca.subject_public_key_info, self.algorithms.all, &signed, signature)
        };
        if !roots.from_file.iter().any(has_signed) {
            return Err(CertificateError::UnknownIssuer.into());
        }
        verify_validity(tbs, now)
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        der: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let (Check::Chain(roots) | Check::ChainAndName(roots)) = &self.check else {
            return Err(CertificateError::UnknownIssuer.into());
        };
        self.verify_chain(roots, der, intermediates, now).map_err(|error| match error {
            // A CA of the same name with another key gives a bad signature.
            Error::InvalidCertificate(CertificateError::UnknownIssuer | CertificateError::BadSignature) => {
                advice(UNKNOWN_ISSUER.into())
            }
            other => other,
        })?;
        if let Check::ChainAndName(roots) = &self.check {
            let has_name =
                ParsedCertificate::try_from(der).and_then(|leaf| verify_server_name(&leaf, name)).is_ok()
                    || (roots.allow_common_name(intermediates)
                        && has_common_name(&parse(der)?.tbs_certificate, name));
            if !has_name {
                let name = name.to_str();
                return Err(advice(format!(
                    "the server's certificate is not valid for name {name:?}; {WRONG_NAME}"
                )));
            }
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        der: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let Some(Certificate { tbs_certificate: leaf, .. }) = version_1(der) else {
            return verify_tls12_signature(message, der, signed, &self.algorithms);
        };
        let mut of_scheme = self.algorithms.mapping.iter().filter(|(scheme, _)| *scheme == signed.scheme);
        of_scheme
            .any(|(_, algorithms)| {
                is_signed(&leaf.subject_public_key_info, algorithms, message, signed.signature())
            })
            .then(HandshakeSignatureValid::assertion)
            .ok_or_else(|| CertificateError::BadSignature.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        der: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let Some(leaf) = version_1(der) else {
            return verify_tls13_signature(message, der, signed, &self.algorithms);
        };
        let key = leaf.tbs_certificate.subject_public_key_info.to_der().map_err(malformed)?;
        verify_tls13_signature_with_raw_key(message, &key.into(), signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

fn parse(der: &CertificateDer<'_>) -> Result<Certificate, Error> {
    Certificate::from_der(der).map_err(malformed)
}

fn version_1(der: &CertificateDer<'_>) -> Option<Certificate> {
    parse(der).ok().filter(|leaf| leaf.tbs_certificate.version == Version::V1)
}

fn malformed(_: x509_cert::der::Error) -> Error {
    CertificateError::BadEncoding.into()
}

fn advice(text: String) -> Error {
    OtherError(Arc::new(std::io::Error::other(text))).into()
}

fn verify_validity(leaf: &TbsCertificate, now: UnixTime) -> Result<(), Error> {
    match now.as_secs() {
        now if now < leaf.validity.not_before.to_unix_duration().as_secs() => {
            Err(CertificateError::NotValidYet.into())
        }
        now if now > leaf.validity.not_after.to_unix_duration().as_secs() => {
            Err(CertificateError::Expired.into())
        }
        _ => Ok(()),
    }
}

/// Under any of these algorithms that is for this kind of key.
fn is_signed(
    key: &SubjectPublicKeyInfoOwned,
    algorithms: &[&dyn SignatureVerificationAlgorithm],
    message: &[u8],
    signature: &[u8],
) -> bool {
    let parameters = key.algorithm.parameters.as_ref().map_or(Ok(Vec::new()), Encode::to_der);
    let (Ok(oid), Ok(parameters)) = (key.algorithm.oid.to_der(), parameters) else { return false };
    let kind = [oid, parameters].concat();
    algorithms.iter().any(|algorithm| {
        *algorithm.public_key_alg_id() == *kind
            && algorithm.verify_signature(key.subject_public_key.raw_bytes(), message, signature).is_ok()
    })
}

/// The CN counts only if no alternative name is of the host's kind: a DNS name, or an address.
fn has_common_name(leaf: &TbsCertificate, host: &ServerName<'_>) -> bool {
    let Ok(alternatives) = leaf.get::<SubjectAltName>() else { return false };
    let (is_address, host) = (matches!(host, ServerName::IpAddress(_)), host.to_str());
    let is_of_its_kind = |name: &GeneralName| match name {
        GeneralName::DnsName(_) => !is_address,
        GeneralName::IpAddress(_) => is_address,
        _ => false,
    };
    if alternatives.is_some_and(|(_, names)| names.0.iter().any(is_of_its_kind)) {
        return false;
    }
    let common = leaf.subject.0.iter().flat_map(|part| part.0.iter()).find(|part| part.oid == COMMON_NAME);
    let Some(common) = common.and_then(|part| str::from_utf8(part.value.value()).ok()) else { return false };
    match common.strip_prefix("*.") {
        _ if is_address => common.parse::<IpAddr>().is_ok_and(|own| host.parse() == Ok(own)),
        Some(domain) => host.split_once('.').is_some_and(|(_, rest)| rest.eq_ignore_ascii_case(domain)),
        None => common.eq_ignore_ascii_case(&host),
    }
}
