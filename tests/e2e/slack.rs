//! Approving in Slack.

use serde_json::{Value, json};

use crate::support::*;

const APPROVER: &str = "U024BE7LH";

fn config(clicks: &str) -> String {
    let slack =
        format!("token = {{ env = 'BOT' }}, channel = '#approvals', approvers = '{APPROVER}', {clicks}");
    ASK_TO_DELETE.replace("approvals.unattended = 'wait'", &format!("approvals.slack = {{ {slack} }}"))
}

struct Workspace {
    slack: Slack,
    origin: Origin,
    gate: Gateway,
    admin: Admin,
}

impl Workspace {
    async fn start(more: &str) -> Self {
        let (slack, origin) = (Slack::start().await, Origin::ok().await);
        let tollgate = Tollgate::new(&format!("{more}\n{}", config("signing_secret = { env = 'SIGNING' }")));
        let mut gate = slack.serve(tollgate).route("api.test:443", &origin).start().await;
        Self { slack, origin, admin: gate.admin().await, gate }
    }

    fn delete(&self, body: &str) -> tokio::task::JoinHandle<Reply> {
        self.gate.agent.spawn(call("DELETE", "https://api.test/doc").body(full(body.to_owned())))
    }

    async fn deliver(&self, click: &Value, secret: &str, seconds_ago: u64) -> u16 {
        self.admin
            .send(signed_click(&self.admin.url("/slack/interactions"), click, secret, seconds_ago))
            .await
            .status
    }
}

#[tokio::test]
async fn only_a_signed_fresh_click_of_a_listed_person_approves() {
    let at = Workspace::start("").await;
    at.delete(SIGNING_SECRET).await.unwrap().assert_refused(403, "secret_leak");
    let held = at.delete("all");
    let message = at.slack.call("chat.postMessage", 0).await;
    let approve = click(&message, "Approve once", APPROVER, None);

    assert_eq!(at.deliver(&approve, "another secret", 0).await, 401);
    assert_eq!(at.deliver(&approve, SIGNING_SECRET, 400).await, 401);
    assert_eq!(at.deliver(&click(&message, "Approve once", "U999", None), SIGNING_SECRET, 0).await, 200);
    let note = at.slack.call("chat.postEphemeral", 0).await;
    assert!(note["user"] == "U999" && note.to_string().contains("not among those"), "{note}");
    assert_eq!((at.gate.approvals().await.len(), at.origin.connections()), (1, 0));
    assert_eq!(at.deliver(&approve, SIGNING_SECRET, 0).await, 200);

    held.await.unwrap().assert_ok();
    let updated = at.slack.call("chat.update", 0).await;
    assert_contains(updated.to_string(), "approved by approver (U024BE7LH) (slack)");
    assert!(buttons(&updated).is_empty());
    at.deliver(&approve, SIGNING_SECRET, 0).await;
    assert_contains(at.slack.call("chat.postEphemeral", 1).await.to_string(), "no longer pending");
    at.origin.only_request();
}

#[tokio::test]
async fn a_denial_carries_its_reason_and_an_approval_can_cover_the_run() {
    let at = Workspace::start("").await;
    let held = at.delete("one");
    let deny = click(&at.slack.call("chat.postMessage", 0).await, "Deny", APPROVER, Some("archive it"));
    at.deliver(&deny, SIGNING_SECRET, 0).await;
    assert_contains(held.await.unwrap().assert_refused(403, "approval_denied").message(), "archive it");

    let held = at.delete("two");
    let for_run = click(&at.slack.call("chat.postMessage", 1).await, "Approve for the run", APPROVER, None);
    at.deliver(&for_run, SIGNING_SECRET, 0).await;

    held.await.unwrap().assert_ok();
    at.delete("two").await.unwrap().assert_ok();
}

#[tokio::test]
async fn always_makes_a_grant_for_the_project() {
    let at = Workspace::start("").await;
    let held = at.delete("one");
    let always = click(&at.slack.call("chat.postMessage", 0).await, "Always", APPROVER, None);

    at.deliver(&always, SIGNING_SECRET, 0).await;

    held.await.unwrap().assert_ok();
    assert_contains(at.slack.call("chat.update", 0).await.to_string(), "always in this project");
    assert_eq!(at.gate.json(&["grants", "list"]).await[0]["covers"], json!(["DELETE /doc on api.test"]));
    let (_, later) = at.gate.create_run(&at.gate.server, &[]).await;
    later.send(call("DELETE", "https://api.test/doc")).await.assert_ok();
}

#[tokio::test]
async fn the_message_is_posted_once_by_many_processes_and_updated_however_it_ends() {
    let mut at = Workspace::start("").await;
    let _others = [at.gate.serve().await, at.gate.serve().await];

    let _held = at.delete("decided elsewhere");
    at.slack.call("chat.postMessage", 0).await;
    at.gate.approve(&at.gate.pending_approval().await).await;
    assert_contains(at.slack.call("chat.update", 0).await.to_string(), "(cli)");
    let held = at.delete("void");
    at.slack.call("chat.postMessage", 1).await;
    held.abort();
    at.gate.restart(Signal::TERM).await;
    at.gate.cli(&["runs", "stop", &at.gate.run]).await.assert_success();

    assert_contains(at.slack.call("chat.update", 1).await.to_string(), "its run ended");
    assert_eq!(at.slack.api.requests().len(), 4);
}

#[tokio::test]
async fn the_message_says_when_it_has_expired() {
    let at = Workspace::start("approvals.expire = '3s'").await;

    at.delete("").await.unwrap().assert_refused(403, "approval_expired");

    let is_final =
        |message: &Value| message.to_string().contains("it expired") && buttons(message).is_empty();
    until("the update", || at.slack.api.requests().last().is_some_and(|seen| is_final(&seen.json()))).await;
}

#[tokio::test]
async fn the_agents_text_stays_text_and_a_long_request_cannot_be_approved_unseen() {
    let at = Workspace::start("").await;
    let _held = at.delete("<!channel> *EVIL* <https://evil.test|x>\x1b[2J\u{202e}\nApproved");
    let message = at.slack.call("chat.postMessage", 0).await;
    let _held = at.delete(&"<\"\n".repeat(5000));
    let long = at.slack.call("chat.postMessage", 1).await;

    let holders: Vec<_> =
        message["blocks"].as_array().unwrap().iter().filter(|it| it.to_string().contains("EVIL")).collect();
    assert_eq!((holders.len(), &holders[0]["text"]["type"]), (1, &json!("plain_text")));
    let expected = "| &lt;!channel&gt; *EVIL* &lt;https://evil.test|x&gt;\\u{1b}[2J\\u{202e}\n| Approved";
    assert_contains(holders[0]["text"]["text"].as_str().unwrap(), expected);
    assert_lacks(message["text"].as_str().unwrap(), "api.test");
    assert_contains(long.to_string(), "too long for Slack");
    assert_contains(long.to_string(), "Not shown: ");
    assert_contains(long.to_string(), &at.admin.url("/approvals/apr_"));
    assert_eq!(buttons(&long).iter().map(|button| &button["text"]["text"]).collect::<Vec<_>>(), ["Deny"]);
}

#[tokio::test]
async fn an_edit_is_a_diff_and_a_message_stays_within_slacks_total_size() {
    let at = Workspace::start("").await;
    let edit = |lines: usize| {
        json!({"old_string": "check()\nrun()", "new_string": "run()", "rest": "\"<>\"\n".repeat(lines)})
            .to_string()
    };
    let _held = at.delete(&edit(400));
    let message = at.slack.call("chat.postMessage", 0).await;
    assert_contains(message.to_string(), "| - check()\\n|   run()");
    assert_eq!(buttons(&message)[0]["text"]["text"], "Approve once");

    at.deliver(&click(&message, "Deny", APPROVER, Some(&"<".repeat(2000))), SIGNING_SECRET, 0).await;

    assert_contains(at.slack.call("chat.update", 0).await.to_string(), "Nothing was sent.");
}

#[tokio::test]
async fn the_message_says_that_an_approved_call_was_not_sent_and_later_that_it_was() {
    let at = Workspace::start("").await;
    let id = crate::cards::abandoned(&at.gate, "/doc").await;
    at.slack.call("chat.postMessage", 0).await;

    at.gate.approve(&id).await;

    assert_contains(at.slack.call("chat.update", 0).await.to_string(), "Approved, not sent yet");
    at.gate.agent.send(call("DELETE", "https://api.test/doc")).await.assert_ok();
    assert_contains(at.slack.call("chat.update", 1).await.to_string(), "Approved and sent");
}

#[tokio::test]
async fn run_takes_clicks_over_socket_mode_and_keeps_the_tokens_to_itself() {
    let (slack, origin) = (Slack::start().await, Origin::ok_over(Transport::Plain).await);
    let tollgate =
        slack.serve(Tollgate::new(&config("app_token = { env = 'APP' }"))).route("api.test:80", &origin);
    let script = "env; request DELETE http://api.test/one; request DELETE http://api.test/two & read";
    let mut run = tollgate.run(&[], script);
    let payload = click(&slack.call("chat.postMessage", 0).await, "Approve once", APPROVER, None);

    slack.push(json!({"type": "disconnect", "reason": "refresh_requested"}));
    slack.push(json!({"type": "interactive", "envelope_id": "e1", "payload": payload}));
    slack.call("chat.postMessage", 1).await;
    run.type_in("\n").await;

    let finished = run.finish().await.assert_success();
    assert_eq!((origin.targets(), slack.sockets.connections()), (vec!["/one".to_owned()], 2));
    assert_eq!(slack.acknowledged.all(), [json!({"envelope_id": "e1"})]);
    assert_contains(slack.calls("chat.update")[1].to_string(), "its run ended");
    for token in [BOT_TOKEN, APP_TOKEN] {
        assert_lacks(format!("{finished:?}{}", tollgate.stored_text()), token);
    }
}

#[tokio::test]
async fn a_token_that_slack_refuses_or_quotes_is_reported_and_not_shown() {
    let quoting = Origin::new(Transport::Tls, async |_| {
        ok(json!({"ok": false, "error": format!("bad {BOT_TOKEN}")}).to_string())
    })
    .await;
    let tollgate = Slack::start().await.serve(Tollgate::new(&config("signing_secret = { env = 'SIGNING' }")));
    let mut gate = tollgate.route("slack.com:443", &quoting).route("api.test:443", &quoting).start().await;

    let _held = gate.agent.spawn(call("DELETE", "https://api.test/"));

    assert_lacks(gate.server.process.stderr.wait_for("chat.postMessage failed with bad").await, BOT_TOKEN);
}

#[tokio::test]
async fn a_config_that_could_not_work_is_refused_at_start() {
    let good = config("app_token = { env = 'APP' }");
    for (config, complaint) in [
        (config(""), "`app_token`"),
        (good.replace(APPROVER, "@someone"), "member ids"),
        (good.replace("'BOT'", "'UNSET'"), "UNSET"),
    ] {
        Slack::start().await.serve(Tollgate::new(&config)).cli(&["serve"]).await.assert_failure(&[complaint]);
    }
}
