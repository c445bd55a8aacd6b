//! The files and variables through which clients come to trust the CA.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use crate::upstream::roots::{BUNDLE_VARIABLES, NODE_VARIABLE};

/// Where a client finds the CA.
pub struct TrustFiles {
    pub ca: PathBuf,
    /// For the variables that replace a client's roots, so it has the system's as well.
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
        [NODE_VARIABLE, "WGETRC"].into_iter().chain(BUNDLE_VARIABLES)
    }

    pub fn variables(&self) -> BTreeMap<String, String> {
        let all =
            Self::names().zip([&self.ca, &self.wgetrc].into_iter().chain(std::iter::repeat(&self.bundle)));
        all.map(|(name, path)| (name.to_owned(), path.display().to_string())).collect()
    }
}
