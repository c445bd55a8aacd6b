//! One installation of Tollgate: a home, a configuration, a store, and the commands that use them.

use std::ffi::OsStr;
use std::fs;
use std::net::SocketAddr;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use serde_json::Value;
use tempfile::TempDir;
use tokio::process::Command;
use toml::Table;

use super::secrets::RealKeys;
use super::{Dns, Finished, Origin, Process, eventually, origin_ca};

/// What is tested unless `TOLLGATE_BIN` names another.
const CARGOS_BINARY: &str = env!("CARGO_BIN_EXE_tollgate");

pub struct Tollgate {
    pub dns: Dns,
    pub binary: PathBuf,
    pub real_keys: RealKeys,
    /// The URL of its store, unless that is SQLite.
    pub postgres: Option<String>,
    root: TempDir,
    /// The settings that keep a test on loopback, and its routes.
    base: Table,
    config: String,
    env: Vec<(String, String)>,
}

impl Tollgate {
    /// `config` is TOML, and is laid over the settings that every test needs.
    pub fn new(config: &str) -> Self {
        let tollgate = Self::on_sqlite(config);
        match Self::new_schema() {
            Some(url) => tollgate.on_postgres(&url),
            None => tollgate,
        }
    }

    /// For a test of SQLite's own files.
    pub fn on_sqlite(config: &str) -> Self {
        let (root, dns) = (TempDir::new().unwrap(), Dns::start());
        for directory in ["home", "work"] {
            fs::create_dir(root.path().join(directory)).unwrap();
        }
        let ca = root.path().join("origin-ca.pem");
        fs::write(&ca, origin_ca()).unwrap();
        let base = format!(
            "proxy.listen = '127.0.0.1:0'
             admin.listen = '127.0.0.1:0'
             upstream = {{ ca_files = [{ca:?}], dns = ['{}'] }}",
            dns.address
        );
        let binary = std::env::var_os("TOLLGATE_BIN").unwrap_or(CARGOS_BINARY.into()).into();
        let mut base = base.parse().unwrap();
        if !can_isolate() {
            merge(&mut base, "isolation.mode = 'off'");
        }
        let real_keys = RealKeys::default();
        let mut tollgate = Self {
            dns,
            binary,
            postgres: None,
            real_keys,
            root,
            base,
            config: String::new(),
            env: Vec::new(),
        };
        tollgate.configure(config);
        tollgate
    }

    pub fn on_postgres(mut self, url: &str) -> Self {
        fs::write(self.path("shared.key"), "the key that the replicas of a test share").unwrap();
        merge(&mut self.base, &format!("store = {{ url = '{url}', key.file = 'shared.key' }}"));
        self.write_config(self.config_text());
        self.postgres = Some(url.to_owned());
        self
    }

    /// Sends `host:port` to `origin`, through `upstream.connect_to`.
    pub fn route(mut self, target: &str, origin: &Origin) -> Self {
        self.real_keys.watch(origin);
        self.route_to(target, origin.address)
    }

    pub fn route_to(mut self, target: &str, address: SocketAddr) -> Self {
        merge(&mut self.base, &format!("upstream.connect_to.'{target}' = '{address}'"));
        self.write_config(self.config_text());
        self
    }

    /// Adds settings that stay when the configuration is replaced.
    pub fn always(&mut self, config: &str) {
        merge(&mut self.base, config);
        self.write_config(self.config_text());
    }

    /// Adds a variable to the otherwise empty environment of every command.
    pub fn env(mut self, name: &str, value: &str) -> Self {
        if name == "LD_PRELOAD" {
            // The packaged binary is static, and would ignore it.
            self.binary = CARGOS_BINARY.into();
        }
        self.real_keys.add_variable(name, value);
        self.env.push((name.to_owned(), value.to_owned()));
        self
    }

    /// Replaces the configuration. The routes stay.
    pub fn configure(&mut self, config: &str) {
        config.clone_into(&mut self.config);
        self.write_config(self.config_text());
    }

    pub fn config_text(&self) -> String {
        let mut merged = self.base.clone();
        merge(&mut merged, &self.config);
        merged.to_string()
    }

    /// Replaces the file with exactly `text`, in one step, so that a reload never sees half of it.
    pub fn write_config(&self, text: impl AsRef<[u8]>) {
        fs::write(self.path("tollgate.new"), text).unwrap();
        fs::rename(self.path("tollgate.new"), self.path("tollgate.toml")).unwrap();
    }

    /// A path beside the configuration. `home/`, `state/` and the working directory `work/` are there.
    pub fn path(&self, relative: &str) -> PathBuf {
        self.root.path().join(relative)
    }

    /// Writes a file that can be run, and the directories above it.
    pub fn put(&self, relative: &str, text: &str) {
        let path = self.path(relative);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, text).unwrap();
        fs::set_permissions(path, fs::Permissions::from_mode(0o700)).unwrap();
    }

    pub fn text_of(&self, relative: &str) -> String {
        fs::read_to_string(self.path(relative)).unwrap_or_else(|error| panic!("{relative}: {error}"))
    }

    /// Runs a script in the working directory, as the user and not as an agent. Returns its output.
    pub async fn outside(&self, script: &str) -> String {
        let mut command = self.other_command("bash", &["-ec", script]);
        // A test may have given the files to another user.
        command.envs([
            ("GIT_CONFIG_COUNT", "1"),
            ("GIT_CONFIG_KEY_0", "safe.directory"),
            ("GIT_CONFIG_VALUE_0", "*"),
        ]);
        Process::spawn(command).finish().await.assert_success().stdout
    }

    /// Makes the working directory a repository, with all that is in it in one commit.
    pub async fn commit_all(&self) {
        self.put(
            "home/.gitconfig",
            "[user]\nname = Dev\nemail = dev@example.test\n[init]\ndefaultBranch = main\n",
        );
        self.outside("git init -q; git add -A; git commit -q --allow-empty -m first").await;
    }

    pub fn command(&self, args: &[impl AsRef<OsStr>]) -> Command {
        self.other_command(&self.binary, args)
    }

    /// Another program, with the environment and working directory that Tollgate gets.
    pub fn other_command(&self, program: impl AsRef<OsStr>, args: &[impl AsRef<OsStr>]) -> Command {
        let mut command = Command::new(program);
        command
            .args(args)
            .current_dir(self.path("work"))
            .env_clear()
            .env("PATH", std::env::var_os("PATH").unwrap())
            .env("HOME", self.path("home"))
            .env("TOLLGATE_CONFIG", self.path("tollgate.toml"))
            .env("TOLLGATE_STATE_DIR", self.path("state"))
            .envs(self.env.iter().cloned());
        command
    }

    pub fn spawn(&self, args: &[&str]) -> Process {
        Process::spawn(self.command(args))
    }

    pub async fn cli(&self, args: &[&str]) -> Finished {
        // A record may be committed up to 50 ms after its reply, and a command starts sooner than that.
        if matches!(
            args,
            ["audit" | "log" | "learn" | "replay" | "spend", ..] | ["runs", "show" | "list", ..]
        ) {
            tokio::time::sleep(std::time::Duration::from_millis(50)).await;
        }
        self.spawn(args).finish().await
    }

    /// Runs a command with `--json`, and expects it to succeed.
    pub async fn json(&self, args: &[&str]) -> Value {
        self.cli(&[args, &["--json"]].concat()).await.assert_success().json()
    }

    /// Starts `tollgate run FLAGS -- bash -c SCRIPT`. The script can call `request METHOD URL [BODY]`.
    pub fn run(&self, flags: &[&str], script: &str) -> Process {
        let script = format!("{}\n{script}", include_str!("../../clients/request.bash"));
        self.spawn(&[&["run"], flags, &["--", "bash", "-c", &script]].concat())
    }

    /// The file that `run --report report.json` wrote.
    pub fn report(&self) -> Value {
        serde_json::from_slice(&fs::read(self.path("work/report.json")).unwrap()).unwrap()
    }

    /// `{"verdict", "rule", "reason"}` for a request. Nothing is sent.
    pub async fn explain(&self, method: &str, url: &str) -> Value {
        self.cli(&["explain", method, url, "--json"]).await.json()
    }

    pub async fn approvals(&self) -> Vec<Value> {
        serde_json::from_value(self.json(&["approvals", "list"]).await).unwrap()
    }

    /// Waits for a call to be held, and returns the id of its approval.
    pub async fn pending_approval(&self) -> String {
        let approval = eventually("a pending approval", async || self.approvals().await.pop()).await;
        approval["id"].as_str().unwrap().to_owned()
    }

    pub async fn approve(&self, id: &str) {
        self.cli(&["approvals", "approve", id]).await.assert_success();
    }

    pub async fn audit(&self) -> Vec<Value> {
        serde_json::from_value(self.json(&["audit", "list"]).await).unwrap()
    }

    /// Waits until at least `count` requests have been closed in the log, and returns their records.
    pub async fn audited_requests(&self, count: usize) -> Vec<Value> {
        eventually("requests in the audit log", async || {
            let mut records = self.audit().await;
            records.retain(|record| record["kind"] == "request");
            records.sort_by_key(|record| record["seq"].as_u64());
            (records.len() >= count).then_some(records)
        })
        .await
    }

    pub async fn assert_audit_verifies(&self) {
        self.cli(&["audit", "verify"]).await.assert_success();
    }
}

impl Drop for Tollgate {
    fn drop(&mut self) {
        if std::thread::panicking() {
            return;
        }
        let config = fs::read_to_string(self.path("tollgate.toml")).unwrap_or_default();
        self.real_keys.add_files(&config.parse::<Table>().unwrap_or_default().into(), self.root.path());
        self.real_keys.assert_absent(&self.root.path().join("state"));
        if !self.real_keys.is_empty() {
            self.real_keys.assert_not_in(self.last_tables().as_bytes(), "PostgreSQL");
        }
    }
}

/// Whether this system has user namespaces for us. Where it has not, the tests that need none go on without.
fn can_isolate() -> bool {
    static CAN: std::sync::LazyLock<bool> = std::sync::LazyLock::new(|| {
        let mut trial = std::process::Command::new("unshare");
        trial.args(["--map-root-user", "--net", "--pid", "--fork", "--mount-proc", "true"]);
        trial.output().is_ok_and(|output| output.status.success())
    });
    *CAN
}

/// For `--isolation`, in a test that does without the harness's config.
pub fn best_isolation() -> &'static str {
    if can_isolate() { "auto" } else { "off" }
}

fn merge(base: &mut Table, toml: &str) {
    fn overlay(base: &mut Table, top: Table) {
        for (key, value) in top {
            match (base.get_mut(&key), value) {
                (Some(toml::Value::Table(base)), toml::Value::Table(top)) => overlay(base, top),
                (_, value) => drop(base.insert(key, value)),
            }
        }
    }
    overlay(base, toml.parse().unwrap());
}
