//! Starting the other proxies. Their settings are in `config/`.

use std::fs;
use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::Result;

use crate::client::{Entry, Route, Service};
use crate::payload::{MODEL, MODEL_KEY};
use crate::process::{Process, free_address};
use crate::stage::Stage;
use crate::tls;

const LITELLM_KEY: &str = "sk-litellm-5f0c2b7e9d414a38b6c1e7a2d3f48c90";

pub async fn nginx(stage: &Stage) -> Result<(Process, Route)> {
    let (directory, address) = configure(stage, "nginx.conf", include_str!("../config/nginx.conf"))?;
    let mut command = stage.tool("nginx", "usr/sbin/nginx");
    command.args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(&directory);
    let process = Process::serving("nginx", command, &directory, address).await?;
    Ok((process, Route::to_server(address, &stage.ca()?)?))
}

pub async fn squid(stage: &Stage) -> Result<(Process, Route)> {
    let (directory, address) = configure(stage, "squid.conf", include_str!("../config/squid.conf"))?;
    fs::write(directory.join("hosts"), "127.0.0.1 localhost\n")?;
    let mut command = stage.tool("squid", "usr/sbin/squid");
    command.args(["-N", "-d1", "-f", "squid.conf"]);
    let process = Process::serving("Squid", command, &directory, address).await?;
    Ok((process, tunnel(stage, address)?))
}

pub async fn mitmproxy(stage: &Stage) -> Result<(Process, Route)> {
    let (directory, address) = configure(stage, "config.yaml", include_str!("../config/mitmproxy.yaml"))?;
    fs::copy(stage.directory().join(tls::SIGNER), directory.join("mitmproxy-ca.pem"))?;
    fs::write(directory.join("stream.py"), include_str!("../config/mitmproxy_stream.py"))?;
    let mut command = stage.tool("mitmproxy", "bin/mitmdump");
    command.args(["--set", "confdir=."]);
    let process = Process::serving("mitmproxy", command, &directory, address).await?;
    Ok((process, tunnel(stage, address)?))
}

pub async fn litellm(stage: &Stage) -> Result<(Process, Route)> {
    let (directory, address) = configure(stage, "litellm.yaml", include_str!("../config/litellm.yaml"))?;
    let server = stage.directory().join(tls::SERVER);
    let mut command = stage.tool("litellm", "bin/litellm");
    command.args(["--config", "litellm.yaml", "--host", "127.0.0.1", "--port", &address.port().to_string()]);
    command.args(["--keepalive_timeout", "600"]);
    command.arg("--ssl_keyfile_path").arg(&server).arg("--ssl_certfile_path").arg(&server);
    command.env("SSL_CERT_FILE", stage.directory().join(tls::CA)).envs([
        ("OPENAI_API_KEY", MODEL_KEY),
        ("LITELLM_MASTER_KEY", LITELLM_KEY),
        ("LITELLM_MODE", "PRODUCTION"),
        ("LITELLM_LOG", "ERROR"),
        ("LITELLM_LOCAL_MODEL_COST_MAP", "True"),
    ]);
    let process = Process::serving("LiteLLM", command, &directory, address).await?;
    let model = Service::new("localhost", address.port(), LITELLM_KEY)?;
    Ok((process, Route { model, ..Route::to_server(address, &stage.ca()?)? }))
}

fn tunnel(stage: &Stage, address: SocketAddr) -> Result<Route> {
    Route::with_real_keys(address, Entry::Tunnel(None), stage.origin.port(), &stage.ca()?)
}

/// Fills in a template and saves it in a new directory. Gives that, and the address to listen on.
pub(super) fn configure(stage: &Stage, file: &str, template: &str) -> Result<(PathBuf, SocketAddr)> {
    let (directory, address) = (stage.subdirectory()?, free_address()?);
    let text = template
        .replace("@PORT@", &address.port().to_string())
        .replace("@ORIGIN_PORT@", &stage.origin.port().to_string())
        .replace("@STAGE@", &stage.directory().to_string_lossy())
        .replace("@TOOLS@", &stage.tools.to_string_lossy())
        .replace("@MODEL@", MODEL);
    fs::write(directory.join(file), text)?;
    Ok((directory, address))
}
