//! A field of a secret in the KV engine of Vault or OpenBao, in either version.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::Bytes;
use http::header::LOCATION;
use http::{Request, Response, StatusCode};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;
use secrecy::ExposeSecret;
use serde_json::Value;

use crate::base::crypto::tls_provider;
use crate::base::refusal::Refusal;
use crate::base::target::Target;
use crate::config::secret::{Endpoint, Vault, VaultTls};
use crate::config::source::read_text;
use crate::credential::broker::{Fetcher, MAX_REPLY, TIMEOUT};
use crate::credential::keyring::Secret;
use crate::upstream::dial::ServiceTls;
use crate::upstream::{Upstream, roots};

const MAX_REDIRECTS: usize = 3;
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'_').remove(b'.');

pub async fn read(fetcher: &Fetcher, config: &Vault) -> Result<String> {
    let path = config.path.trim_matches('/');
    let read = async {
        let client = Client::new(fetcher, config).await?;
        // As `vault kv get` does. Any token that may read below a mount may ask this.
        let mount = client.get(&format!("sys/internal/ui/mounts/{path}")).await?;
        let fields = if mount["options"]["version"] == "2" {
            let mount = mount["path"].as_str().unwrap_or_default();
            let name =
                path.strip_prefix(mount).context("the path must be a mount and then a secret's name")?;
            client.get(&format!("{mount}data/{name}")).await?["data"].clone()
        } else {
            client.get(path).await?
        };
        match &fields[&config.field] {
            Value::String(text) => Ok(text.clone()),
            Value::Null => bail!("it has no field {:?}", config.field),
            // Such as a service account's key file.
            other => Ok(other.to_string()),
        }
    };
    read.await.with_context(|| format!("cannot read {path} from Vault"))
}

struct Client<'a> {
    url: &'a Endpoint,
    namespace: Option<&'a str>,
    token: Secret,
    upstream: Arc<Upstream>,
}

impl<'a> Client<'a> {
    async fn new(fetcher: &Fetcher, config: &'a Vault) -> Result<Self> {
        let url = config.url.as_ref().context("set `url`, or VAULT_ADDR to an https:// or loopback URL")?;
        let mut upstream = fetcher.upstream();
        if url.target.tls {
            let (tls, key) = (service_tls(&config.tls, url)?, client_key(&config.tls)?);
            if tls != ServiceTls::default() || key.is_some() {
                upstream = upstream.for_service(tls, key).into();
            }
        }
        let namespace = config.namespace.as_deref().filter(|namespace| !namespace.is_empty());
        Ok(Self { url, namespace, token: fetcher.key(&config.token).await?, upstream })
    }

    /// The reply's `data`.
    async fn get(&self, path: &str) -> Result<Value> {
        let route = format!("v1/{}", utf8_percent_encode(path, ESCAPED));
        let mut at = Endpoint { target: self.url.target.clone(), path: self.url.join(&route) };
        for _ in 0..=MAX_REDIRECTS {
            let reply = self.send(&at).await?;
            match reply.status() {
                StatusCode::OK => {
                    let reply: Value =
                        serde_json::from_slice(reply.body()).ok().context("the reply is not JSON")?;
                    return Ok(reply["data"].clone());
                }
                StatusCode::TEMPORARY_REDIRECT => at = active_node(&at.target, &route, &reply)?,
                StatusCode::FORBIDDEN => bail!("the token has expired or may not read it (status 403)"),
                StatusCode::NOT_FOUND => bail!("there is no such secret (status 404)"),
                status => bail!("{} answered with status {}", at.target, status.as_u16()),
            }
        }
        bail!("it redirected more than {MAX_REDIRECTS} times; each node's `api_addr` must be its own address")
    }

    async fn send(&self, at: &Endpoint) -> Result<Response<Bytes>> {
        let mut request = Request::get(&at.path)
            .header("x-vault-token", self.token.expose_secret())
            .header("x-vault-request", "true");
        if let Some(namespace) = self.namespace {
            request = request.header("x-vault-namespace", namespace);
        }
        let reply = self.upstream.call(&at.target, request.body(Bytes::new())?, TIMEOUT, MAX_REPLY).await;
        reply.map_err(|error| match error.downcast_ref::<Refusal>() {
            Some(refusal) if refusal.message.contains("UnknownIssuer") => anyhow!(
                "{} Name its CA in VAULT_CACERT, by an absolute path, or in `upstream.ca_files`",
                refusal.message
            ),
            _ => error,
        })
    }
}

/// Where a standby sends its clients. It keeps the route, which a login page or another site's redirect would not.
fn active_node(from: &Target, route: &str, reply: &Response<Bytes>) -> Result<Endpoint> {
    let location = reply.headers().get(LOCATION).and_then(|value| value.to_str().ok()).unwrap_or_default();
    let next = location.parse::<Endpoint>().ok().filter(|next| next.target.tls || !from.tls);
    let next = next.with_context(|| {
        format!("{from} redirects to a URL that is not https://, so the token is not sent there")
    })?;
    let decoded = |path: &str| percent_decode_str(path).decode_utf8_lossy().into_owned();
    ensure!(
        !next.path.contains('?') && decoded(&next.path).ends_with(&format!("/{}", decoded(route))),
        "{from} redirects to another path, as no standby does, so the token is not sent there"
    );
    Ok(next)
}

fn service_tls(config: &VaultTls, url: &Endpoint) -> Result<ServiceTls> {
    let roots = match (&config.ca_pem, &config.ca_path) {
        (Some(pem), _) => Vec::from_iter(CertificateDer::pem_slice_iter(pem.as_bytes()).flatten()),
        (None, Some(path)) => roots::read(path.clone()),
        (None, None) => Vec::new(),
    };
    let has_ca = config.ca_pem.is_some() || config.ca_path.is_some();
    // Where the config names another server than the variables do, they only add to what is trusted.
    let is_described = config.url.as_ref().is_none_or(|described| described.target == url.target);
    ensure!(
        !(has_ca && is_described && roots.is_empty()),
        "no PEM certificate can be read from VAULT_CACERT, VAULT_CAPATH or VAULT_CACERT_BYTES"
    );
    let server_name = config.server_name.as_deref().filter(|_| is_described).map(str::parse).transpose();
    let server_name =
        server_name.map_err(|why: String| anyhow!("cannot use VAULT_TLS_SERVER_NAME: {why}"))?;
    Ok(ServiceTls { roots, distrusts_system_roots: has_ca && is_described, server_name })
}

fn client_key(config: &VaultTls) -> Result<Option<Arc<CertifiedKey>>> {
    let Some([certificate, key]) = &config.client else { return Ok(None) };
    let chain = roots::read(certificate.clone());
    // The parser's error could quote the key.
    let key = read_text(key).ok().and_then(|text| PrivateKeyDer::from_pem_slice(text.as_bytes()).ok());
    let key = key.context("no PEM key can be read from VAULT_CLIENT_KEY")?;
    let key = CertifiedKey::from_der(chain, key, &tls_provider());
    Ok(Some(key.context("cannot use VAULT_CLIENT_CERT with VAULT_CLIENT_KEY")?.into()))
}
