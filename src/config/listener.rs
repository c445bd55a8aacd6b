//! What `[proxy]` and `[admin]` have in common: TLS, or permission to do without it.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use schemars::JsonSchema;
use serde::Deserialize;

use super::Config;

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Tls {
    /// PEM: the certificate, then its intermediates.
    pub cert_file: PathBuf,
    pub key_file: PathBuf,
}

impl Tls {
    pub(super) fn paths_mut(&mut self) -> [&mut PathBuf; 2] {
        [&mut self.cert_file, &mut self.key_file]
    }
}

impl Config {
    /// Each listener's TLS files, with the key that names them.
    pub fn listener_tls(&self) -> impl Iterator<Item = (&'static str, &Tls)> {
        let both = [("proxy.tls", &self.proxy.tls), ("admin.tls", &self.admin.tls)];
        both.into_iter().filter_map(|(key, tls)| Some((key, tls.as_ref()?)))
    }

    /// Fails if `serve` would take tokens in the clear from other machines, and nobody has said that it may.
    pub fn check_listeners(&self) -> Result<()> {
        let (proxy, admin) = (&self.proxy, &self.admin);
        for (section, listen, is_settled) in [
            ("proxy", proxy.listen.0, proxy.tls.is_some() || proxy.allow_plaintext),
            ("admin", admin.listen.0, admin.tls.is_some() || admin.allow_plaintext),
        ] {
            ensure!(
                is_settled || listen.ip().to_canonical().is_loopback(),
                "`{section}.listen` is {listen}, beyond loopback, so tokens would cross the network in the clear. \
                 Set `{section}.tls`, or `{section}.allow_plaintext = true` if the network is private"
            );
        }
        Ok(())
    }
}
