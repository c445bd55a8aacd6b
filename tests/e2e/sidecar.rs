//! `serve --sidecar`.

use std::collections::BTreeMap;
use std::fs;

use crate::support::*;

struct Sidecar {
    server: Server,
    admin: Admin,
    agent: Agent,
}

/// The agent's environment is what a shell makes of the file.
async fn start_in(tollgate: &Tollgate, directory: &str) -> Sidecar {
    let mut process = tollgate.spawn(&["serve", "--sidecar", directory]);
    let address = process.stderr.wait_for("proxy listening on http://").await.parse().unwrap();
    let admin =
        Admin { address: process.stderr.wait_for("admin listening on http://").await, token: String::new() };
    let mut shell =
        tollgate.other_command("sh", &["-ec", "set -a; . \"$0/env\"; exec /usr/bin/env", directory]);
    shell.env_clear().env("PATH", "/usr/bin:/bin");
    let agent = Agent::from_env(variables(&Process::spawn(shell).finish().await.assert_success().stdout));
    Sidecar { server: Server { process, address }, admin, agent }
}

async fn start(tollgate: &Tollgate) -> Sidecar {
    start_in(tollgate, "shared/run").await
}

fn variables(text: &str) -> BTreeMap<String, String> {
    text.lines()
        .map(|line| line.split_once('=').unwrap())
        .map(|(name, value)| (name.into(), value.into()))
        .collect()
}

impl Sidecar {
    fn run(&self) -> &str {
        &self.agent.env["TOLLGATE_RUN"]
    }

    async fn is_ready(&self) -> bool {
        self.admin.get("/readyz").await.status == 200
    }

    async fn restart(mut self, tollgate: &Tollgate) -> Self {
        self.server.process.signal(Signal::KILL);
        self.server.process.finish().await;
        start(tollgate).await
    }

    async fn assert_ended(&self) {
        eventually("/readyz to fail", async || (!self.is_ready().await).then_some(())).await;
        self.admin.get("/healthz").await.assert_ok();
        self.agent.send(get("https://api.test/")).await.assert_refused(403, "run_ended");
    }
}

const KEY: &str = "real-key-0123456789";

fn with_key(config: &str, origin: &Origin) -> Tollgate {
    let policy = "rule = [{ action = 'allow', host = 'api.test', marks = 'untrusted' }]
        credential = [{ name = 'api', env = 'API_KEY', host = 'api.test', secret = { env = 'REAL' } }]";
    Tollgate::new(&format!("{config}\n{policy}")).route("api.test:443", origin).env("REAL", KEY)
}

#[tokio::test]
async fn the_directory_is_all_that_an_agent_needs_and_the_token_is_required() {
    let origin = Origin::ok().await;
    let tollgate = with_key("", &origin);
    let Sidecar { agent, server: _server, .. } = start(&tollgate).await;

    agent.send(get("https://api.test/").bearer(&agent.env["API_KEY"])).await.assert_ok();
    assert_eq!(origin.only_request().header("authorization"), Some(&*format!("Bearer {KEY}")));
    let anonymous = "CONNECT api.test:443 HTTP/1.1\r\nHost: api.test:443\r\n\r\n";
    agent.dial().await.exchange(anonymous).await.assert_refused(407, "unknown_run");

    // Read as `docker run --env-file` does, with no quoting, it gives the same.
    let text = fs::read_to_string(tollgate.path("work/shared/run/env")).unwrap();
    assert!(variables(&text).iter().all(|(name, value)| agent.env[name] == *value), "{text}");
    assert_lacks(text, KEY);
    let ca = fs::read_to_string(tollgate.path("work/shared/run/ca.pem")).unwrap();
    assert_eq!(ca.trim(), tollgate.cli(&["ca"]).await.stdout.trim());
}

#[tokio::test]
async fn last_is_the_run_of_the_only_sidecar() {
    let mut tollgate = Tollgate::new("sidecar.name = 'first'");
    let first = start(&tollgate).await;
    assert_eq!(tollgate.json(&["runs", "show", "last"]).await["id"], first.run());

    tollgate.configure("sidecar.name = 'second'");
    let _second = first.restart(&tollgate).await;
    tollgate.cli(&["runs", "stop", "last"]).await.assert_failure(&["no run yet"]);
}

#[tokio::test]
async fn a_restart_resumes_the_run_with_what_it_has_spent() {
    let mut tollgate = Tollgate::with_providers("", &Origin::new(Transport::Tls, bill_the_limit).await);
    let first = start(&tollgate).await;
    let agent = first.agent.clone();
    agent.send(Api::Chat.hello(&agent)).await.assert_ok();
    tollgate.audited_requests(1).await;
    let before = tollgate.json(&["runs", "list"]).await[0].clone();
    assert!(before["spent_usd"].as_f64().unwrap() > 0.0);

    // The directory is the agent's, so nothing may depend on it.
    fs::remove_dir_all(tollgate.path("work/shared")).unwrap();
    let added = "[[credential]]\nname = 'new'\nenv = 'NEW'\nhost = 'new.test'\nsecret = { env = 'REAL' }";
    tollgate = tollgate.env("REAL", KEY);
    tollgate.write_config(format!("{}\n{added}", tollgate.config_text()));
    let second = first.restart(&tollgate).await;

    assert_eq!(tollgate.json(&["runs", "list"]).await, serde_json::json!([before]));
    assert!(second.is_ready().await && second.agent.env.contains_key("NEW"));
    agent.via(&second.server).send(Api::Chat.hello(&agent)).await.assert_ok();
}

#[tokio::test]
async fn past_its_deadline_it_is_not_ready_until_it_gets_another_name() {
    let mut tollgate = with_key("limits.ttl = '1s'", &Origin::ok().await);
    let sidecar = start(&tollgate).await;
    sidecar.assert_ended().await;
    let sidecar = sidecar.restart(&tollgate).await;
    sidecar.assert_ended().await;
    tollgate.configure(&format!("admin.listen = '{}'", sidecar.admin.address));
    tollgate.cli(&["health"]).await.assert_failure(&["not ready"]);

    tollgate.configure(&format!("sidecar.name = 'second'\n{ALLOW_API}"));
    let sidecar = sidecar.restart(&tollgate).await;
    sidecar.agent.send(get("https://api.test/")).await.assert_ok();
    tollgate.configure(&format!("admin.listen = '{}'", sidecar.admin.address));
    tollgate.cli(&["health"]).await.assert_success();
}

#[tokio::test]
async fn renewal_keeps_the_token_the_stand_ins_and_the_marks() {
    let tollgate = with_key("sidecar.renew = '2s'", &Origin::ok().await);
    let sidecar = start(&tollgate).await;
    // A call that meets a renewal is refused or cut, so each is tried until one falls between two.
    let call = async || {
        let (agent, key) = (&sidecar.agent, &sidecar.agent.env["API_KEY"]);
        agent.spawn(get("https://api.test/").bearer(key)).await.ok().filter(|reply| reply.status == 200)
    };
    let newest = async || tollgate.json(&["runs", "list"]).await[0].take();
    eventually("a call", call).await;
    let marked = newest().await;

    let next =
        eventually("a renewal", async || Some(newest().await).filter(|run| run["id"] != marked["id"])).await;
    assert_eq!((&next["marks"][0], &next["requests"]), (&"untrusted".into(), &0.into()));
    eventually("a call in the next run", call).await;
    eventually("/readyz", async || sidecar.is_ready().await.then_some(())).await;
    let env = fs::read_to_string(tollgate.path("work/shared/run/env")).unwrap();
    assert_ne!(variables(&env)["TOLLGATE_RUN"], sidecar.run());
    tollgate.assert_audit_verifies().await;
}

#[tokio::test]
async fn the_directory_follows_a_rotation_of_the_ca() {
    let tollgate = Tollgate::new("");
    let _sidecar = start(&tollgate).await;
    tollgate.cli(&["ca", "rotate", "--overlap", "1h"]).await.assert_success();
    let published = || fs::read_to_string(tollgate.path("work/shared/run/ca.pem")).unwrap();
    until("both certificates", || published().matches("BEGIN CERTIFICATE").count() == 2).await;
}

#[tokio::test]
async fn a_stopped_run_is_not_renewed() {
    let tollgate = with_key("sidecar.renew = '1h'", &Origin::ok().await);
    let sidecar = start(&tollgate).await;
    assert!(sidecar.is_ready().await);
    tollgate.cli(&["runs", "stop", sidecar.run()]).await.assert_success();
    sidecar.assert_ended().await;
    sidecar.restart(&tollgate).await.assert_ended().await;
}

#[tokio::test]
async fn odd_directories_work_or_are_refused() {
    let tollgate = with_key("", &Origin::ok().await);
    let sidecar = start_in(&tollgate, "my $(run)").await;
    sidecar.agent.send(get("https://api.test/")).await.assert_ok();

    tollgate.cli(&["serve", "--sidecar", "it's"]).await.assert_failure(&["has a quote"]);
    tollgate.cli(&["serve", "--sidecar", ".."]).await.assert_failure(&["the agent gets this", "is in it"]);
    tollgate.cli(&["serve", "--sidecar", "../tollgate.toml"]).await.assert_failure(&["cannot use --sidecar"]);
}

#[tokio::test]
async fn a_created_run_is_written_for_the_place_where_its_directory_is_mounted() {
    let origin = Origin::ok().await;
    let gate = with_key("", &origin).start().await;
    let mounted = gate.path("mounted");
    let create = ["runs", "create", "--dir", "run", "--mount-path", mounted.to_str().unwrap()];
    gate.cli(&create).await.assert_success();
    let id = gate.cli(&create).await.assert_success().stdout;
    assert_eq!(gate.outside("ls -ld run | cut -c-10; ls run | wc -l | tr -d ' '").await, "drwx------\n4\n");
    fs::rename(gate.path("work/run"), &mounted).unwrap();

    let agent = Agent::from_env(variables(&gate.outside("set -a; . ../mounted/env; env").await));
    let agent = agent.via(&gate.server);
    agent.send(get("https://api.test/").bearer(&agent.env["API_KEY"])).await.assert_ok();
    assert_eq!(origin.only_request().header("authorization"), Some(&*format!("Bearer {KEY}")));
    assert_eq!(agent.env["TOLLGATE_RUN"], id.trim());
    assert_eq!(
        gate.text_of("mounted/wgetrc"),
        format!("ca_certificate = {}/ca-bundle.pem\n", mounted.display())
    );
}

#[tokio::test]
async fn no_run_is_created_for_a_directory_that_an_agent_should_not_get() {
    let tollgate = Tollgate::on_sqlite("");
    tollgate.put("work/notes.txt", "private");
    for (flags, complaint) in [
        (&["--dir", "."][..], "notes.txt is in it"),
        (&["--dir", "../state"], "the agent gets this directory"),
        (&["--dir", "run", "--mount-path", "run"], "absolute"),
        (&["--dir", "run", "--mount-path", "/it's"], "a quote"),
    ] {
        assert_eq!(tollgate.json(&["runs", "list"]).await, serde_json::json!([]));
        tollgate.cli(&[&["runs", "create"], flags].concat()).await.assert_failure(&[complaint]);
    }
    assert_eq!(tollgate.json(&["runs", "list"]).await, serde_json::json!([]));
}
