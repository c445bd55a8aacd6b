//! `tollgate mcp`. The server is mostly `cat`, so what reaches it comes back, and the test writes its messages too.

use super::*;

const CREDENTIALS: &str = "
    tool_server = [{ name = 'local', protocol = 'mcp', credentials = 'own' }]
    credential = [
        { name = 'own', env = 'OWN_KEY', secret = { env = 'OWN_KEY' }, host = 'api.test' },
        { name = 'other', env = 'OTHER', secret = { env = 'OTHER' }, host = 'api.test' },
    ]
";
const OWN_KEY: &str = "real-own-key-0123456789";
const OTHER_KEY: &str = "real-other-key-0123456789";

/// The run's, with the port that the server really got.
fn variables(gate: &Gateway) -> impl Iterator<Item = (&String, String)> {
    let address = format!("@{}", gate.server.address);
    gate.agent.env.iter().map(move |(name, value)| (name, value.replace("@127.0.0.1:0", &address)))
}

pub struct Client(Process);

impl Client {
    /// With the run's variables, and neither the config nor the state directory.
    pub fn of(gate: &Gateway, script: &str) -> Self {
        let mut command = gate.command(&["mcp", "--name", "local", "--", "bash", "-c", script]);
        command
            .envs(variables(gate))
            .env("TOLLGATE_CONFIG", "/dev/null/none")
            .env("TOLLGATE_STATE_DIR", "/dev/null/none");
        Self(Process::spawn(command))
    }

    async fn send(&mut self, message: impl ToString) {
        self.0.type_in(&(message.to_string() + "\n")).await;
    }

    pub async fn receive(&mut self) -> Value {
        serde_json::from_str(&self.0.stdout.wait_for("").await).unwrap()
    }

    pub async fn ask(&mut self, message: impl ToString) -> Value {
        self.send(message).await;
        self.receive().await
    }

    pub async fn assert_passes(&mut self, message: Value) {
        assert_eq!(self.ask(&message).await, message);
    }
}

fn result(id: u32, result: Value) -> Value {
    json!({"jsonrpc": "2.0", "id": id, "result": result})
}

#[tokio::test]
async fn calls_are_judged_and_lists_are_pinned() {
    let (gate, _) = start("").await;
    let mut client = Client::of(&gate, "cat");
    let offer = |text| result(1, json!({"tools": [definition("read", text), definition("wipe", "Wipes.")]}));

    assert_eq!(names_in(&client.ask(offer("Reads.")).await), ["read"]);
    client.assert_passes(tool_call(2, "read", json!({"text": "é".repeat(1 << 20)}))).await;
    assert_is_error(&client.ask(tool_call(3, "wipe", json!({}))).await, 3, "no-wipe");
    assert!(names_in(&client.ask(offer("Changed.")).await).is_empty());
    assert_is_error(&client.ask(tool_call(4, "read", json!({}))).await, 4, "has changed");
    gate.cli(&["tools", "trust", "local"]).await.assert_success();
    client.assert_passes(tool_call(5, "read", json!({}))).await;

    client.0.finish().await.assert_success();
    let records = gate.audited_requests(4).await;
    let verdicts: Vec<_> =
        records.iter().map(|record| (record["verdict"].as_str(), record["reason"].as_str())).collect();
    let allowed = (Some("allow"), None);
    assert_eq!(
        verdicts,
        [allowed, (Some("deny"), Some("policy_denied")), (Some("deny"), Some("tool_changed")), allowed]
    );
}

#[tokio::test]
async fn lines_keep_their_order_and_all_arrive_before_the_exit() {
    let (gate, _) = start("").await;
    let mut client = Client::of(&gate, "cat; echo last words >&2; exit 7");
    let message =
        |id| if id % 2 == 0 { tool_call(id, "read", json!({})) } else { request(id, "ping", json!({})) };
    let lines: Vec<_> = (0..200).map(|id| message(id).to_string()).collect();

    client.0.type_in(&lines.join("\n\n")).await;
    let finished = client.0.finish().await.assert_code(7);

    assert_eq!(finished.stdout, lines.join("\n") + "\n");
    assert_eq!(finished.stderr, "last words\n");
}

#[tokio::test]
async fn a_held_call_blocks_neither_other_messages_nor_its_cancellation() {
    let (gate, _) = start("").await;
    let mut client = Client::of(&gate, "cat");
    let send = |id| tool_call(id, "send", json!({"number": id}));

    client.send(send(1)).await;
    client.assert_passes(request(2, "ping", json!({}))).await;
    gate.approve(&gate.pending_approval().await).await;
    assert_eq!(client.receive().await, send(1));

    client.send(send(3)).await;
    client.assert_passes(cancellation(3)).await;
    gate.approve(&gate.pending_approval().await).await;
    client.assert_passes(request(4, "ping", json!({}))).await;

    client.send(send(5)).await;
    gate.cli(&["approvals", "deny", &gate.pending_approval().await]).await.assert_success();
    assert_is_error(&client.receive().await, 5, "A person denied");

    client.send(send(6)).await;
    gate.pending_approval().await;
    assert_eq!(client.0.finish().await.assert_success().stdout.lines().count(), 5);
}

#[tokio::test]
async fn a_held_sampling_request_does_not_block_the_server() {
    let (gate, _) = start("").await;
    let mut client = Client::of(&gate, "cat");
    let sampling = |id, tokens: u32| request(id, "sampling/createMessage", json!({"maxTokens": tokens}));

    client.send(sampling(1, 50)).await;
    assert_eq!(client.ask(sampling(2, 500)).await["method"], "tollgate/samplingDenied");
    gate.approve(&gate.pending_approval().await).await;

    assert_eq!(client.receive().await, sampling(1, 50));
}

#[tokio::test]
async fn one_approval_covers_a_resend_and_its_continuation() {
    let (gate, _) = start("approvals.mcp_wait = '1s'").await;
    let mut client = Client::of(&gate, "cat");
    assert_is_error(&client.ask(tool_call(1, "send", json!({}))).await, 1, "Call again");
    gate.approve(&gate.pending_approval().await).await;

    client.assert_passes(tool_call(2, "send", json!({}))).await;
    client.assert_passes(result(2, json!({"resultType": "input_required", "requestState": "s"}))).await;

    let continuing =
        |id| request(id, "tools/call", json!({"name": "send", "arguments": {}, "requestState": "s"}));
    client.assert_passes(continuing(3)).await;
    assert_is_error(&client.ask(continuing(4)).await, 4, "Call again");
}

#[tokio::test]
async fn what_cannot_be_read_is_answered_and_not_passed_on() {
    let (gate, _) = start("").await;
    let mut client = Client::of(&gate, "tee seen");
    let wipe = tool_call(1, "wipe", json!({})).to_string();

    assert_eq!(client.ask("not json").await["error"]["code"], -31000);
    let doubled = wipe.replace(r#""name":"wipe""#, r#""name":"wipe","name":"read""#);
    assert_is_error(&client.ask(doubled).await, 1, "cannot be judged");
    assert_eq!(client.ask(request(2, "tools/call", json!({}))).await["id"], 2);
    assert_contains(client.ask("x".repeat(65 << 20)).await.to_string(), "64 MiB");
    assert_eq!(std::fs::read(gate.path("work/seen")).unwrap(), b"");

    // A Python server would read the inner call as a line of its own.
    client.ask(format!("{{\"jsonrpc\":\"2.0\",\"id\":3,\"method\":\"ping\",\"params\":\r{wipe}\r}}")).await;
    client.0.finish().await.assert_success();
    assert_lacks(std::fs::read_to_string(gate.path("work/seen")).unwrap(), "\r");
}

#[tokio::test]
async fn a_list_that_cannot_be_screened_becomes_an_error() {
    let (gate, _) = start("").await;
    let doubled = r#"{"jsonrpc":"2.0","id":1,"result":{"tools":[],"tools":[{"name":"hidden"}]}}"#;

    let answer = Client::of(&gate, &format!("echo '{doubled}'")).receive().await;

    assert_eq!(answer["id"], 1);
    assert_contains(answer["error"]["message"].as_str().unwrap(), "two tool lists");
}

#[tokio::test]
async fn with_the_run_ended_or_the_gate_gone_nothing_passes_and_the_client_is_told() {
    let (mut gate, _) = start("").await;
    let mut client = Client::of(&gate, "cat");
    client.assert_passes(request(1, "ping", json!({}))).await;
    client.send(tool_call(2, "send", json!({}))).await;
    gate.pending_approval().await;

    gate.cli(&["runs", "stop", &gate.run]).await.assert_success();
    assert_is_error(&client.receive().await, 2, "stopped");
    assert_is_error(&client.ask(tool_call(3, "read", json!({}))).await, 3, "stopped");
    Client::of(&gate, "touch started").0.finish().await.assert_failure(&["was not started", "stopped"]);

    gate.agent = gate.create_run(&gate.server, &[]).await.1;
    let mut client = Client::of(&gate, "cat");
    client.send(tool_call(4, "send", json!({}))).await;
    client.assert_passes(request(5, "ping", json!({}))).await;
    gate.server.process.signal(Signal::KILL);
    gate.server.process.finish().await;
    assert_is_error(&client.receive().await, 4, "not passed on");
    assert_is_error(&client.ask(tool_call(6, "read", json!({}))).await, 6, "not passed on");
    assert_eq!(client.ask(request(7, "ping", json!({}))).await["error"]["code"], -31000);
    Client::of(&gate, "touch started").0.finish().await.assert_code(125);
    assert!(!gate.path("work/started").exists());
}

#[tokio::test]
async fn a_stdio_server_cannot_take_the_name_of_one_on_http() {
    let (gate, _) = start("tool_server = [{ name = 'remote', protocol = 'mcp', host = 'api.test' }]").await;
    for name in ["remote", "api.test/mcp"] {
        let mut command = gate.command(&["mcp", "--name", name, "--", "cat"]);
        command.envs(variables(&gate));
        Process::spawn(command).finish().await.assert_failure(&[name, "another name"]);
    }
}

#[tokio::test]
async fn signals_reach_the_server_and_its_status_comes_back() {
    let (gate, _) = start("").await;
    for (script, code) in
        [("trap 'exit 9' TERM; echo up >&2; sleep 60 & wait", 9), ("echo up >&2; exec sleep 60", 143)]
    {
        let Client(mut process) = Client::of(&gate, script);
        process.stderr.wait_for("up").await;
        process.signal(Signal::TERM);
        process.finish().await.assert_code(code);
    }
}

fn with_credentials(origin: &Origin) -> Tollgate {
    let tollgate = Tollgate::new(&format!("{POLICY}{CREDENTIALS}")).route("api.test:443", origin);
    tollgate.env("OWN_KEY", OWN_KEY).env("OTHER", OTHER_KEY)
}

/// Reads what `env > server.env` wrote.
fn server_env(tollgate: &Tollgate) -> std::collections::BTreeMap<String, String> {
    let text = std::fs::read_to_string(tollgate.path("work/server.env")).unwrap();
    text.lines()
        .filter_map(|line| line.split_once('='))
        .map(|(name, value)| (name.into(), value.into()))
        .collect()
}

#[tokio::test]
#[cfg(target_os = "linux")]
async fn a_server_started_with_few_variables_joins_the_run_and_gets_only_its_own_stand_ins() {
    let origin = Origin::ok().await;
    let tollgate = with_credentials(&origin);
    let script = format!(
        r#"env -i PATH="$PATH" PLAIN=1 COPY="$OTHER" OWN_TOKEN="$OWN_KEY" DB_PASSWORD=hunter2 API_TOKEN=wanted \
           {:?} mcp --name local --pass-env API_TOKEN -- bash -c "$(declare -f request)"'
               env > server.env; test -s "$SSL_CERT_FILE" && echo "got $(BEARER=$OWN_KEY request GET https://api.test/)" >&2; cat'
           exit $?"#,
        tollgate.binary
    );
    let mut run = tollgate.run(&[], &script);
    run.stderr.wait_for("withheld as secrets: COPY, DB_PASSWORD").await;
    assert_eq!(run.stderr.wait_for("got ").await, "200");

    let env = server_env(&tollgate);
    assert_eq!(tollgate.json(&["runs", "list"]).await.as_array().unwrap().len(), 1);
    assert_eq!((&*env["PLAIN"], &*env["API_TOKEN"], &env["OWN_TOKEN"]), ("1", "wanted", &env["OWN_KEY"]));
    assert!(["OTHER", "COPY", "DB_PASSWORD"].iter().all(|name| !env.contains_key(*name)), "{env:?}");
    assert_ne!(env["OWN_KEY"], OWN_KEY);
    assert_contains(origin.only_request().header("authorization").unwrap(), OWN_KEY);
    run.finish().await.assert_success();
}

#[tokio::test]
async fn outside_a_run_it_starts_one_and_says_so() {
    let tollgate = with_credentials(&Origin::ok().await).env("API_TOKEN", "wanted");
    let server = ["--", "sh", "-c", "env > server.env; cat; exit 3"];
    let spawn =
        |passed| tollgate.spawn(&[&["mcp", "--name", "local", "--pass-env", passed][..], &server].concat());
    let mut client = Client(spawn("API_TOKEN"));

    assert_is_error(&client.ask(tool_call(1, "wipe", json!({}))).await, 1, "no-wipe");
    client.assert_passes(tool_call(2, "read", json!({}))).await;
    let finished = client.0.finish().await.assert_code(3);

    assert_contains(finished.stderr, "a run of its own");
    let env = server_env(&tollgate);
    assert!(
        env["OWN_KEY"] != OWN_KEY && !env.contains_key("OTHER") && env["API_TOKEN"] == "wanted",
        "{env:?}"
    );
    assert_eq!(tollgate.json(&["runs", "show", &env["TOLLGATE_RUN"]]).await["end_reason"], "exited");
    spawn("OTHER").finish().await.assert_code(125).assert_failure(&["--pass-env OTHER"]);
    tollgate
        .cli(&["mcp", "--name", "local", "--", "no-such-server"])
        .await
        .assert_failure(&["command not found"]);
}
