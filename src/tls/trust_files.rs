//! The files and variables through which clients come to trust the CA.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

/// These replace a client's roots, so they get the system's as well.
const BUNDLE: [&str; 14] = [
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

/// Where a client finds the CA.
pub struct TrustFiles {
    pub ca: PathBuf,
    pub bundle: PathBuf,
    /// wget has no variable for its roots.
    pub wgetrc: PathBuf,
}

impl TrustFiles {
    pub fn within(directory: &Path) -> Self {
        Self {
            ca: directory.join("ca.pem"),
            bundle: directory.join("ca-bundle.pem"),
            wgetrc: directory.join("wgetrc"),
        }
    }

    pub fn names() -> impl Iterator<Item = &'static str> {
        ["NODE_EXTRA_CA_CERTS", "WGETRC"].into_iter().chain(BUNDLE)
    }

    pub fn variables(&self) -> BTreeMap<String, String> {
        let all =
            Self::names().zip([&self.ca, &self.wgetrc].into_iter().chain(std::iter::repeat(&self.bundle)));
        all.map(|(name, path)| (name.to_owned(), path.display().to_string())).collect()
    }
}
