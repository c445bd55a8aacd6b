//! The roots that the user trusts already: the system's, and those that the usual variables name.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::LazyLock;

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use crate::base::dir;

/// Each names a file that replaces some client's roots.
pub const BUNDLE_VARIABLES: [&str; 14] = [
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "PIP_CERT",
    "DENO_CERT",
    "CARGO_HTTP_CAINFO",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
    "AWS_CA_BUNDLE",
    "CODEX_CA_CERTIFICATE",
    "HTTPLIB2_CA_CERTS",
    "CLOUDSDK_CORE_CUSTOM_CA_CERTS_FILE",
    "NIX_SSL_CERT_FILE",
    "GIT_PROXY_SSL_CAINFO",
];
/// Names a file that adds to Node's roots.
pub const NODE_VARIABLE: &str = "NODE_EXTRA_CA_CERTS";
const MAX_FILE: u64 = 16 << 20;
const MAX_FILES_IN_DIRECTORY: usize = 4096;

pub static SYSTEM_ROOTS: LazyLock<Vec<CertificateDer<'static>>> = LazyLock::new(|| {
    let mut roots = rustls_native_certs::load_native_certs().certs;
    let mut known: HashSet<_> = roots.iter().map(|root| root.to_vec()).collect();
    roots.extend(named_paths().into_iter().flat_map(read).filter(|root| known.insert(root.to_vec())));
    roots
});

/// What Node trusts besides its own roots.
pub fn of_node() -> Vec<CertificateDer<'static>> {
    named_by(NODE_VARIABLE).map(read).unwrap_or_default()
}

/// The files and directories that the variables name.
pub fn named_paths() -> Vec<PathBuf> {
    let mut paths: Vec<_> =
        BUNDLE_VARIABLES.into_iter().chain([NODE_VARIABLE]).filter_map(named_by).collect();
    paths.sort();
    paths.dedup();
    paths
}

/// Not from a `.env` file, and no relative path: a cloned repository must not choose whom keys are sent to.
fn named_by(variable: &str) -> Option<PathBuf> {
    std::env::var_os(variable).map(PathBuf::from).filter(|path| path.is_absolute())
}

/// As clients do, it passes over what it cannot read. requests and pip also take a directory.
pub fn read(path: PathBuf) -> Vec<CertificateDer<'static>> {
    let files = match std::fs::read_dir(&path) {
        Ok(entries) => entries.flatten().take(MAX_FILES_IN_DIRECTORY).map(|entry| entry.path()).collect(),
        Err(_) => vec![path],
    };
    let texts = files.into_iter().filter_map(|file| dir::read(&file.canonicalize().ok()?, MAX_FILE).ok());
    texts.flat_map(|text| Vec::from_iter(CertificateDer::pem_slice_iter(&text).flatten())).collect()
}
