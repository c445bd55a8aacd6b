//! A field of a secret in the KV engine of Vault or OpenBao, in either version.

use anyhow::{Context, Result, bail};
use bytes::Bytes;
use http::{Request, StatusCode};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use secrecy::ExposeSecret;
use serde_json::Value;

use crate::config::secret::Vault;
use crate::credential::broker::Fetcher;

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'_').remove(b'.');

pub async fn read(fetcher: &Fetcher, config: &Vault) -> Result<String> {
    let path = config.path.trim_matches('/');
    let read = async {
        // As `vault kv get` does. Any token that may read below a mount may ask this.
        let mount = get(fetcher, config, &format!("sys/internal/ui/mounts/{path}")).await?;
        let fields = if mount["options"]["version"] == "2" {
            let mount = mount["path"].as_str().unwrap_or_default();
            let name =
                path.strip_prefix(mount).context("the path must be a mount and then a secret's name")?;
            get(fetcher, config, &format!("{mount}data/{name}")).await?["data"].clone()
        } else {
            get(fetcher, config, path).await?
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

/// The reply's `data`.
async fn get(fetcher: &Fetcher, config: &Vault, path: &str) -> Result<Value> {
    let url = config.url.as_ref().context("set `url`, or VAULT_ADDR to an https:// or loopback URL")?;
    let token = fetcher.key(&config.token).await?;
    let mut request = Request::get(url.join(&format!("v1/{}", utf8_percent_encode(path, ESCAPED))))
        .header("x-vault-token", token.expose_secret())
        .header("x-vault-request", "true");
    if let Some(namespace) = &config.namespace {
        request = request.header("x-vault-namespace", namespace);
    }
    let reply = fetcher.call(&url.target, request.body(Bytes::new())?).await?;
    match reply.status() {
        StatusCode::OK => {}
        StatusCode::FORBIDDEN => bail!("the token has expired or may not read it (status 403)"),
        StatusCode::NOT_FOUND => bail!("there is no such secret (status 404)"),
        status => bail!("{} answered with status {}", url.target, status.as_u16()),
    }
    let reply: Value = serde_json::from_slice(reply.body()).ok().context("the reply is not JSON")?;
    Ok(reply["data"].clone())
}
