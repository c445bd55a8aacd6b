//! `tollgate health`, for a container's health check: the image has no HTTP client.

use std::time::Duration;

use anyhow::{Result, ensure};
use http::Method;
use serde_json::json;

use super::output::Output;
use crate::config::Options;
use crate::config::file::{File, Upstream};
use crate::control::client::Client;
use crate::control::reachable;

const TIMEOUT: Duration = Duration::from_secs(4);

pub async fn execute(options: &Options, output: Output) -> Result<u8> {
    let admin = reachable(options.read()?.parse::<File>()?.admin.listen.0);
    let client = Client::new(&Upstream::default(), TIMEOUT)?;
    let status = client.send(Method::GET, &admin, "/readyz", &[], None).await?.status();
    ensure!(status.is_success(), "not ready: {admin}/readyz answered {status}");
    output.show(&json!({"ready": true}), |_| "ready".into())
}
