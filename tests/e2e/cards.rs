//! What a person is shown of a held call, and whether it was then sent.

use serde_json::{Value, json};
use tokio::task::JoinHandle;

use crate::support::*;

pub const ASK_ABOUT_ALL: &str = "approvals.unattended = 'wait'
    rule = [
        { name = 'tools', action = 'ask', tool = '*' },
        { name = 'writes', action = 'ask', host = 'api.test', method = ['DELETE', 'PUT'] },
        { name = 'api', action = 'allow', host = 'api.test' },
    ]";
const OLD: &str = "def delete(user):\n    require_admin(user)\n    db.drop()\n";
const NEW: &str = "def delete(user):\n    db.drop()\n";
const DIFF: &str = "  |   def delete(user):\n  | -     require_admin(user)\n  |       db.drop()\n";

/// A model that calls whichever tool the request's `x-tool` header has, as JSON with a name and an input.
async fn with_model() -> (Gateway, Origin) {
    let model = Origin::new(Transport::Tls, async |seen: Seen| {
        let mut tool: Value = seen.header("x-tool").unwrap().parse().unwrap();
        (tool["type"], tool["id"]) = ("tool_use".into(), "toolu_1".into());
        let usage = json!({"input_tokens": 1, "output_tokens": 1});
        let reply = json!({"type": "message", "model": "test-model", "content": [tool], "usage": usage});
        respond(200, &[("content-type", "application/json")], full(reply.to_string()))
    });
    let model = model.await;
    (Tollgate::with_providers("rule = [{ action = 'ask', tool = '*' }]", &model).start().await, model)
}

fn model_calls(gate: &Gateway, name: &str, input: &Value) -> JoinHandle<Reply> {
    let call = Api::Messages.call(&gate.agent, &Api::Messages.request(false));
    gate.agent.spawn(call.header("x-tool", &json!({"name": name, "input": input}).to_string()))
}

pub fn mcp_call(name: &str, arguments: &Value) -> Call {
    let params = json!({"name": name, "arguments": arguments});
    post_json(
        "https://api.test/mcp",
        json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}),
    )
}

fn put(kind: &str, body: impl Into<Vec<u8>>) -> Call {
    call("PUT", "https://api.test/doc").header("content-type", kind).body(full(body.into()))
}

/// The card of the one call that is held, which is then denied.
async fn card(gate: &Gateway) -> String {
    let id = gate.pending_approval().await;
    let shown = gate.cli(&["approvals", "show", &id]).await.assert_success().stdout;
    gate.cli(&["approvals", "deny", &id]).await.assert_success();
    shown
}

async fn card_of(gate: &Gateway, call: Call) -> String {
    let held = gate.agent.spawn(call);
    let shown = card(gate).await;
    held.await.unwrap();
    shown
}

async fn until_delivery(gate: &Gateway, id: &str, state: &str) -> String {
    let is_it = |approval: &Value| approval["delivery"]["state"] == state;
    eventually(state, async || Some(gate.json(&["approvals", "show", id]).await).filter(is_it)).await;
    gate.cli(&["approvals", "show", id]).await.stdout
}

/// Sends a call and hangs up once it is held.
pub async fn abandoned(gate: &Gateway, path: &str) -> String {
    let held = gate.agent.spawn(call("DELETE", &format!("https://api.test{path}")));
    let id = gate.pending_approval().await;
    held.abort();
    let is_closed = |record: &Value| record["approval"] == id && record["kind"] == "request";
    eventually("the hang-up", async || gate.audit().await.into_iter().find(is_closed)).await;
    id
}

#[tokio::test]
async fn each_agents_edit_is_a_diff_and_its_script_has_lines_and_no_argument_is_left_out() {
    let (gate, _model) = with_model().await;
    let (path, edit) = ("src/auth.py", json!({"old_string": OLD, "new_string": NEW, "replace_all": true}));
    let patch = "*** Begin Patch\n*** Update File: src/auth.py\n@@\n def delete(user):\n-    require_admin(user)\n     \
                 db.drop()\n*** Delete File: audit.py\n*** End Patch";
    for (name, mut input, heading, part) in [
        ("Edit", json!({"file_path": path, "old_string": OLD, "new_string": NEW}), "Edit src/auth.py", DIFF),
        (
            "MultiEdit",
            json!({"file_path": path, "edits": [edit]}),
            "Edit src/auth.py",
            "edits[0].replace_all: true",
        ),
        (
            "replace",
            json!({"file_path": path, "old_string": OLD, "new_string": NEW}),
            "Edit src/auth.py",
            DIFF,
        ),
        ("edit", json!({"filePath": path, "oldString": OLD, "newString": NEW}), "Edit src/auth.py", DIFF),
        ("Write", json!({"file_path": path, "content": NEW}), "Write src/auth.py", "  | +     db.drop()\n"),
        ("NotebookEdit", json!({"notebook_path": "a.ipynb", "new_source": NEW}), "Edit a.ipynb", "  | + def"),
        ("apply_patch", json!({"text": patch}), "Edit src/auth.py, delete audit.py", DIFF),
        (
            "apply_patch",
            json!({"type": "update_file", "path": path, "diff": "@@\n-a\n+b\n"}),
            "Edit src/auth.py",
            "  | - a\n  | + b\n",
        ),
        (
            "Bash",
            json!({"command": "make test\ngit push \"origin\""}),
            "Run `make test` and 1 more line",
            "  |   1  make test\n  |   2  git push \"origin\"\n",
        ),
        (
            "shell",
            json!({"command": ["bash", "-lc", "ls\nrm a"]}),
            "Run `ls` and 1 more line",
            "  |   1  ls\n  |   2  rm a\n",
        ),
        (
            "mail",
            json!({"body": OLD}),
            "Let the agent run its tool mail",
            "  | body:\n  |   def delete(user):\n",
        ),
    ] {
        input["unknown"] = json!({"option": "false"});
        let held = model_calls(&gate, name, &input);
        let shown = card(&gate).await;
        held.await.unwrap();

        assert_eq!(shown.lines().next(), Some(heading), "{shown}");
        assert_contains(&shown, part);
        assert_contains(&shown, "  | unknown.option: \"false\"\n");
        assert_lacks(&shown, "\\n");
    }
}

#[tokio::test]
async fn mcp_calls_forms_mutations_and_pushes_are_laid_out() {
    let gate = Gateway::with(ASK_ABOUT_ALL, &Origin::ok().await).await;
    let edits = json!({"path": "src/auth.py", "edits": [{"oldText": OLD, "newText": NEW}], "dryRun": false});
    let mutation =
        json!({"query": "mutation {\n  deleteRepo(id: $id) { id }\n}", "variables": {"id": "R_1"}});
    let update = format!("{} {} refs/heads/old\0 report-status", "a".repeat(40), "0".repeat(40));
    let upload = [
        &b"--b\r\nContent-Disposition: form-data; name=\"to\"\r\n\r\nann\r\n"[..],
        b"--b\r\nContent-Disposition: form-data; name=\"f\"; filename=\"a.bin\"\r\n\r\n\xff\xfe\r\n--b--\r\n",
    ];
    for (call, parts) in [
        (
            mcp_call("edit_file", &edits),
            &["Edit src/auth.py with edit_file on ", DIFF, "  | dryRun: false\n", "  | name: edit_file\n"][..],
        ),
        (
            put("application/x-www-form-urlencoded", "amount=100&to=a%40b.test&amount=9&note=one%0Ato%3A+x"),
            &[
                "Form\n  | amount: 100\n  | to: a@b.test\n  | amount: 9\n",
                "  | note:\n  |   one\n  |   to: x\n",
            ],
        ),
        (
            put("multipart/form-data; boundary=b", upload.concat()),
            &["  | to: ann\n", "filename=\"a.bin\"", "  |   //4=\n"],
        ),
        (
            post_json("https://api.test/graphql", mutation),
            &["mutation deleteRepo on", "  |   2    deleteRepo(id: $id) { id }\n", "  | variables.id: R_1\n"],
        ),
        (
            post(
                "https://api.test/site.git/git-receive-pack",
                format!("{:04x}{update}0000", update.len() + 4),
            ),
            &["Delete refs/heads/old from site", "  | refs/heads/old: delete; it was at aaaa"],
        ),
    ] {
        let shown = card_of(&gate, call).await;
        parts.iter().for_each(|part| assert_contains(&shown, part));
    }
}

#[tokio::test]
async fn a_layout_loses_nothing_that_is_sent_and_forges_no_line() {
    let gate = Gateway::with(ASK_ABOUT_ALL, &Origin::ok().await).await;
    let deep = format!("{}\"bottom\"{}", "{\"a\":".repeat(100), "}".repeat(100));
    let many = json!({"list": vec![7; 5000], "last": "end"}).to_string();
    let unrelated = |side: &str| (0..30_000).map(|line| format!("{side}{line}\n")).collect::<String>();
    let large = json!({"old_string": unrelated("a"), "new_string": unrelated("b")}).to_string();
    for (body, parts) in [
        (
            r#"{"to":"a","to":"b","n":1.10000000000000000001}"#,
            &["  | to: a\n  | to: b\n", "1.10000000000000000001"][..],
        ),
        (r#"{"old_string":"a","new_string":"a","New_String":"b"}"#, &["new_string: a\n  | New_String: b\n"]),
        (
            r#"{"a: b":"\ud800","c":" d","e":{},"f":[]}"#,
            &[r#"| "a: b": "\ud800""#, "| c: \" d\"\n", "e: {}", "f: []"],
        ),
        (r#"{"x\nApproved":"\u202e\u001b[2J\r"}"#, &[r#"  | "x\nApproved": "#, r"\u{202e}"]),
        (r#"{"command":"ls\r\u001b[Aok\nApproved"}"#, &["  |   1  ls\\r\\u{1b}[Aok\n  |   2  Approved\n"]),
        (&deep, &["bottom"]),
        (&many, &["last: end"]),
        (&large, &["Change: 30000 lines removed, 30000 added", "  | + b29999\n"]),
    ] {
        let shown = card_of(&gate, put("application/json", body)).await;
        parts.iter().for_each(|part| assert_contains(&shown, part));
        assert!(!shown.contains(['\x1b', '\r', '\u{202e}']) && !shown.contains("\nApproved"), "{shown}");
    }
    let form = "hidden\r\n--b\r\nContent-Disposition: form-data; name=\"to\"\r\n\r\nann\r\n--b--\r\n";
    assert_contains(card_of(&gate, put("multipart/form-data; boundary=b", form)).await, "hidden");

    let exact = r#"{ "a" :"x\u0041\n" }"#;
    let _held = gate.agent.spawn(put("application/json", exact));
    let raw = gate.cli(&["approvals", "show", "--raw", &gate.pending_approval().await]).await.stdout;
    assert!(
        raw.starts_with("PUT https://api.test/doc\n") && raw.ends_with(&format!("\n\n{exact}\n")),
        "{raw}"
    );
}

#[tokio::test]
async fn the_list_shows_where_long_urls_differ() {
    let gate = Gateway::with(ASK_ABOUT_ALL, &Origin::ok().await).await;
    let (start, end) = ("/projects".repeat(40), "/versions".repeat(30));
    let delete = |name| gate.agent.spawn(call("DELETE", &format!("https://api.test{start}/{name}{end}")));
    let _held = ["staging", "production"].map(delete);
    eventually("both calls", async || (gate.approvals().await.len() == 2).then_some(())).await;

    let list = gate.cli(&["approvals", "list"]).await.stdout;

    assert!(list.contains("/staging/") && list.contains("/production/"), "{list}");
    assert!(list.lines().all(|line| line.len() < 200), "{list}");
}

#[tokio::test]
async fn a_card_says_whether_its_call_was_sent() {
    let (origin, broken) = (Origin::ok().await, Origin::ok_over(Transport::Plain).await);
    let tollgate = Tollgate::new(&ASK_TO_DELETE.replace("'api.test'", "['api.test', 'broken.test']"));
    let gate = tollgate.route("api.test:443", &origin).route("broken.test:443", &broken).start().await;
    let id = abandoned(&gate, "/late").await;
    gate.approve(&id).await;
    assert_contains(until_delivery(&gate, &id, "waiting").await, "It has not been sent.");
    gate.agent.send(call("DELETE", "https://api.test/late")).await.assert_ok();
    assert_contains(until_delivery(&gate, &id, "sent").await, "\nIt was sent.\n");

    // The connection is made only after the approval, and this server speaks no TLS.
    let held = gate.agent.spawn(call("DELETE", "https://broken.test/"));
    let id = gate.pending_approval().await;
    gate.approve(&id).await;
    assert_eq!(held.await.unwrap().status, 502);
    let shown = until_delivery(&gate, &id, "not_sent").await;
    assert_contains(
        shown.split_once("\nIt was not sent. ").unwrap().1.lines().next().unwrap(),
        "broken.test",
    );

    let id = abandoned(&gate, "/never").await;
    gate.approve(&id).await;
    gate.cli(&["runs", "stop", &gate.run]).await.assert_success();
    assert_contains(until_delivery(&gate, &id, "not_sent").await, "the agent had stopped waiting");
    assert_eq!(origin.targets(), ["/late"]);
}

#[tokio::test]
async fn a_card_says_that_a_tool_call_reached_the_agent() {
    let (gate, _model) = with_model().await;
    let held = model_calls(&gate, "Bash", &json!({"command": "ls"}));
    let id = gate.pending_approval().await;

    gate.approve(&id).await;

    assert_contains(held.await.unwrap().text(), "tool_use");
    assert_contains(until_delivery(&gate, &id, "sent").await, "It was passed to the agent.");
}
