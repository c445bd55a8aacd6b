//! The real binary with everything on, and the proof that it was.

use std::collections::HashMap;
use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE, Engine};
use http::Request;
use http::header::{AUTHORIZATION, CONTENT_TYPE, HOST};
use http_body_util::BodyExt;
use rustls::ClientConfig;
use serde::Deserialize;
use serde_json::Value;
use tokio::net::TcpStream;

use super::peers::configure;
use super::{Kind, Proxy, rules};
use crate::call::{Call, get};
use crate::client::{Entry, Route, Service, speak_http, successful};
use crate::payload::{API_HOST, API_KEY, BINARY, INPUT_TOKENS, MODEL_HOST, MODEL_KEY, OUTPUT_TOKENS, whole};
use crate::process::{Process, free_address, output_of};
use crate::stage::Stage;
use crate::{load, tls};

pub const RULES: usize = 100;

const ADMIN_TOKEN: &str = "admin-3c9e71d04b8f4a62";
const STORE_KEY: &str = "the key that the replicas of a benchmark share";
/// At the prices in `config/tollgate.toml`.
const MICRODOLLARS_PER_CALL: u64 = INPUT_TOKENS + 4 * OUTPUT_TOKENS;

/// The binary, with a config and a state directory of its own.
pub struct Install {
    binary: PathBuf,
    directory: PathBuf,
    proxy: SocketAddr,
    admin: SocketAddr,
    other_keys: usize,
}

pub struct Tollgate {
    install: Install,
    /// The run that is measured.
    run: String,
    /// Each has made one request.
    other_runs: u64,
}

pub async fn start(stage: &Stage, rules: usize) -> Result<Proxy> {
    serve(Install::new(stage, rules, 0)?).await
}

pub async fn start_earlier(stage: &Stage) -> Result<Proxy> {
    let binary = stage.earlier_tollgate.as_ref().context("set TOLLGATE_EARLIER_BIN")?;
    Ok(Proxy { kind: Kind::Earlier, ..serve(Install::new(stage, RULES, 0)?.of(binary)).await? })
}

/// With this many keys to search for, the two that are used among them.
pub async fn start_with_keys(stage: &Stage, keys: usize) -> Result<Proxy> {
    serve(Install::new(stage, RULES, keys - 2)?).await
}

async fn serve(install: Install) -> Result<Proxy> {
    let process = install.serve().await?;
    let ca = String::from_utf8(output_of(&mut install.command(&["ca"]))?.stdout)?;
    let (run, route) = install.create_run(tls::client(&ca)?).await?;
    let tollgate = Some(Tollgate { install, run, other_runs: 0 });
    Ok(Proxy { kind: Kind::Tollgate, process, route, tollgate })
}

impl Install {
    pub fn new(stage: &Stage, rules: usize, other_keys: usize) -> Result<Self> {
        Self::with(stage, rules, other_keys, "")
    }

    /// `more` goes at the end of the config.
    pub fn with(stage: &Stage, rules: usize, other_keys: usize, more: &str) -> Result<Self> {
        let admin = free_address()?;
        let template = include_str!("../config/tollgate.toml").replace("@ADMIN@", &admin.to_string());
        let credential = |n| {
            format!(
                "[[credential]]\nname = 'other{n}'\nenv = 'KEY_{n}'\nsecret.env = 'KEY_{n}'\nhost = 'other{n}.test'\n"
            )
        };
        let config =
            template + &rules::rules(rules) + &String::from_iter((0..other_keys).map(credential)) + more;
        let (directory, proxy) = configure(stage, "config.toml", &config)?;
        Ok(Self { binary: stage.tollgate.clone(), directory, proxy, admin, other_keys })
    }

    /// With another binary in place of the one that is measured.
    pub fn of(self, binary: &Path) -> Self {
        Self { binary: binary.to_owned(), ..self }
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(&self.binary);
        command.args(arguments).stdin(Stdio::null()).env_clear().env("PATH", "/usr/bin:/bin");
        command.env("HOME", &self.directory).env("TOLLGATE_STATE_DIR", self.directory.join("state"));
        command.env("TOLLGATE_CONFIG", self.directory.join("config.toml"));
        command.envs([("API_KEY", API_KEY), ("OPENAI_API_KEY", MODEL_KEY), ("ADMIN_TOKEN", ADMIN_TOKEN)]);
        command.env("STORE_KEY", STORE_KEY);
        let keys = BINARY.chunks(30).map(|noise| format!("sk-{}", BASE64_URL_SAFE.encode(noise)));
        command.envs((0..self.other_keys).map(|n| format!("KEY_{n}")).zip(keys));
        command
    }

    pub async fn serve(&self) -> Result<Process> {
        Process::serving("Tollgate", self.command(&["serve"]), &self.directory, self.admin).await
    }

    /// With a body it is a POST.
    pub async fn admin(&self, path: &str, body: Option<Value>) -> Result<bytes::Bytes> {
        let request = if body.is_some() { Request::post(path) } else { Request::get(path) }
            .header(HOST, self.admin.to_string())
            .header(AUTHORIZATION, format!("Bearer {ADMIN_TOKEN}"))
            .header(CONTENT_TYPE, "application/json")
            .body(whole(body.map(|json| json.to_string()).unwrap_or_default()))?;
        let reply = speak_http(TcpStream::connect(self.admin).await?).await?.send_request(request).await?;
        Ok(successful(reply).await?.collect().await?.to_bytes())
    }

    async fn create_run(&self, tls: Arc<ClientConfig>) -> Result<(String, Route)> {
        self.create_run_as(serde_json::json!({}), tls).await
    }

    pub async fn create_run_as(&self, request: Value, tls: Arc<ClientConfig>) -> Result<(String, Route)> {
        let Issued { id, env } = serde_json::from_slice(&self.admin("/v1/runs", Some(request)).await?)?;

        let variable = |name| env.get(name).with_context(|| format!("the run has no {name}"));
        let login =
            variable("HTTPS_PROXY")?.trim_start_matches("http://").split('@').next().unwrap_or_default();
        let entry = Entry::Tunnel(Some(format!("Basic {}", BASE64_STANDARD.encode(login))));
        let (api_key, model_key) = (variable("API_KEY")?, variable("OPENAI_API_KEY")?);
        ensure!(api_key != API_KEY && model_key != MODEL_KEY, "the run was given a real key");
        let (api, model) = (Service::new(API_HOST, 443, api_key)?, Service::new(MODEL_HOST, 443, model_key)?);
        Ok((id, Route { address: self.proxy, entry, tls, api, model }))
    }
}

impl Tollgate {
    /// Each makes a request, so that the proxy knows it and not only the store.
    pub async fn add_runs(&mut self, tls: &Arc<ClientConfig>, count: usize) -> Result<()> {
        let add = async |_| {
            let (_, route) = self.install.create_run(tls.clone()).await?;
            Call::Ping.first(&route).await.map(drop)
        };
        load::several(0..count, &add).await?;
        self.other_runs += count as u64;
        Ok(())
    }

    /// A search brings the log's index and the report of spend up to date.
    pub(super) async fn index_records(&self) -> Result<()> {
        self.install.admin("/v1/audit?verdict=deny&limit=1", None).await.map(drop)
    }

    /// Key swap needs no check here: the origin answers only to the real key.
    pub(super) async fn check(&self, route: &Route) -> Result<()> {
        let echo = get(&mut route.connect(&route.api).await?, "/v1/echo").await?;
        ensure!(echo == "x".repeat(API_KEY.len()), "an echoed key came back as {echo:?}");
        // Well past the 50 ms within which records are committed, in case the disk is slow.
        tokio::time::sleep(Duration::from_millis(300)).await;
        self.check_spend(route.model.answered())?;
        self.check_audit(route.api.answered() + self.other_runs, route.model.answered())
    }

    fn check_spend(&self, calls: u64) -> Result<()> {
        let shown = output_of(&mut self.install.command(&["runs", "show", &self.run, "--json"]))?;
        let run: Value = serde_json::from_slice(&shown.stdout)?;
        let microdollars = |field: &str| run[field].as_f64().map(|usd| (usd * 1e6).round() as u64);
        let found = (microdollars("spent_usd"), microdollars("reserved_usd"));
        ensure!(
            found == (Some(calls * MICRODOLLARS_PER_CALL), Some(0)),
            "wrong spend for {calls} calls: {run}"
        );
        Ok(())
    }

    fn check_audit(&self, allowed: u64, metered: u64) -> Result<()> {
        let mut export = self.install.command(&["audit", "export"]).stdout(Stdio::piped()).spawn()?;
        let mut found = (0, 0);
        for line in BufReader::new(export.stdout.take().context("no output")?).lines() {
            let Exported { record } = serde_json::from_str(&line?)?;
            let Record { kind, rule, cost_usd } = serde_json::from_str(&record)?;
            if kind == "request" {
                found.0 += u64::from(rule.as_deref() == Some(rules::LAST));
                found.1 += u64::from(cost_usd.is_some());
            }
        }
        ensure!(export.wait()?.success(), "`audit export` failed");
        let made = (allowed, metered);
        ensure!(found == made, "the audit log has {found:?} allowed and metered requests, of {made:?}");
        Ok(())
    }
}

#[derive(Deserialize)]
struct Issued {
    id: String,
    env: HashMap<String, String>,
}

#[derive(Deserialize)]
struct Exported {
    record: String,
}

#[derive(Deserialize)]
struct Record {
    kind: String,
    rule: Option<String>,
    cost_usd: Option<f64>,
}
