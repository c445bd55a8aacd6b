//! More time or money for a run.

use tollgate::base::clock::Timestamp;

use super::*;

const PAID: &str = "rule = [{ action = 'allow', host = 'api.test', price_usd = 1 }]";

fn deadline(run: &Value) -> Timestamp {
    serde_json::from_value(run["deadline"].clone()).unwrap()
}

#[tokio::test]
async fn an_extension_reaches_every_server_and_the_children_that_would_have_ended_too() {
    let gate = Gateway::to(&Origin::ok().await).await;
    let replica = gate.serve().await;
    let (id, agent) = gate.create_run(&gate.server, &["--ttl", "12s"]).await;
    let (child_id, child) = gate.create_run(&replica, &["--parent", &id]).await;
    let agents = [agent.via(&replica), agent, child];
    for agent in &agents {
        agent.send(at("GET", "/")).await.assert_ok();
    }
    let (mut open, before) =
        (agents[2].secure_tunnel("api.test:443", &[]).await, gate.json(&["runs", "show", &id]).await);

    let after = gate.json(&["runs", "extend", &id, "1h"]).await;

    assert_eq!(deadline(&after).since(deadline(&before)).as_secs(), 3600);
    gate.cli(&["runs", "extend", &child_id, "1m"]).await.assert_failure(&["cannot outlast its parent"]);
    deadline(&before).reached().await;
    for agent in &agents {
        agent.send(at("GET", "/")).await.assert_ok();
    }
    open.exchange("GET / HTTP/1.1\r\nHost: api.test\r\n\r\n").await.assert_ok();
    gate.cli(&["runs", "stop", &id]).await.assert_success();
    for (verb, amount) in [("extend", "1h"), ("top-up", "1")] {
        gate.cli(&["runs", verb, &id, amount]).await.assert_failure(&["has ended"]);
    }
}

#[tokio::test]
async fn a_top_up_works_on_the_store_and_at_a_gateway_for_an_admin_only() {
    let mut gate = Gateway::with(&format!("limits.budget_usd = 0.5\n{PAID}"), &Origin::ok().await).await;
    let admin = gate.admin().await;
    let laptop =
        |at: &Admin| Tollgate::new("").env("TOLLGATE_URL", &at.url("")).env("TOLLGATE_TOKEN", &at.token);
    gate.agent.send(at("GET", "/")).await.assert_refused(402, "budget_exhausted");

    assert_eq!(gate.json(&["runs", "top-up", "last", "0.25"]).await["budget_usd"], 0.75);
    assert_eq!(laptop(&admin).json(&["runs", "top-up", &gate.run, "0.25"]).await["budget_usd"], 1.0);
    laptop(&admin).json(&["runs", "extend", &gate.run, "1m"]).await;

    gate.agent.send(at("GET", "/")).await.assert_ok();
    gate.cli(&["runs", "top-up", "last", "0"]).await.assert_failure(&["more than zero"]);
    let launcher = laptop(&admin.with_token("kim", "launcher").await);
    launcher.cli(&["runs", "extend", &gate.run, "1h"]).await.assert_failure(&["needs the role admin"]);
}

#[tokio::test]
async fn a_run_on_a_terminal_offers_more_money_until_the_answer_is_no() {
    let origin = Origin::ok_over(Transport::Plain).await;
    let tollgate = Tollgate::new(&format!("limits.budget_usd = 1\n{PAID}")).route("api.test:80", &origin);
    let mut terminal = tollgate
        .on_terminal("agent", "for n in 1 2 3 4; do echo call $n: $(request GET http://api.test/); done");

    terminal.answer("Approve? [y/n/s]", "y").await;
    terminal.shows("call 2: 200").await;
    terminal.answer("Approve? [y/n/s]", "n").await;
    terminal.answer("(optional):", "").await;

    terminal.shows("call 4: 402").await;
    assert_contains(terminal.text(), "Raise the budget");
}

#[tokio::test]
async fn a_run_on_a_terminal_offers_more_time_and_its_command_goes_on() {
    let tollgate = Tollgate::new("limits.ttl = '16s'");
    let terminal = tollgate.on_terminal("agent; echo exit $?", "until [ -e done ]; do sleep 0.1; done");
    let id = tollgate.pending_approval().await;
    let before = tollgate.json(&["runs", "show", "last"]).await;
    terminal.shows("Give the run").await;

    tollgate.approve(&id).await;

    deadline(&before).after(std::time::Duration::from_secs(1)).reached().await;
    tollgate.put("work/done", "");
    terminal.shows("exit 0").await;
    assert_lacks(terminal.text(), "no answer reached");
}
