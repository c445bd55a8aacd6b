//! The admin API, its OpenAPI document, and the commands that use it under `TOLLGATE_URL`.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::mcp::fake::Fake;
use crate::support::schema::check_schema;
use crate::support::*;

/// Calls the API, and holds each reply against the document.
struct Documented {
    admin: Admin,
    document: Value,
    untried: BTreeSet<String>,
}

impl Documented {
    async fn new(admin: Admin) -> Self {
        let document = admin.get("/v1/openapi.json").await.json();
        let paths = document["paths"].as_object().unwrap().values();
        let operations = paths.flat_map(|methods| methods.as_object().unwrap().values());
        let untried = operations.map(|operation| operation["operationId"].to_string()).collect();
        Self { admin, document, untried }
    }

    /// A call with no body is a GET. `id` may end in a query.
    async fn call(&mut self, template: &str, id: &str, body: Option<Value>) -> Value {
        let path =
            if template.contains("{id}") { template.replace("{id}", id) } else { format!("{template}{id}") };
        let (method, reply) = match &body {
            Some(body) => ("post", self.admin.post(&path, body.clone()).await),
            None => ("get", self.admin.get(&path).await),
        };
        let operation = &self.document["paths"][template][method];
        if let Some(body) =
            body.filter(|body| *body != json!({}) || operation["requestBody"]["required"] == true)
        {
            self.assert_fits(&body, &operation["requestBody"]);
        }
        let query = path.split_once('?').map_or("", |(_, query)| query);
        for (name, _) in form_urlencoded::parse(query.as_bytes()) {
            assert!(
                operation["parameters"].as_array().unwrap().iter().any(|known| known["name"] == *name),
                "{name}"
            );
        }
        let described = &operation["responses"][reply.status.to_string()];
        assert!(described.is_object(), "{path}: {} {}", reply.status, reply.text());
        self.untried.remove(&operation["operationId"].to_string());
        if reply.status == 204 {
            return Value::Null;
        }
        self.assert_fits(&reply.json(), described);
        reply.json()
    }

    #[track_caller]
    fn assert_fits(&self, value: &Value, described: &Value) {
        check_schema(&self.document, &described["content"]["application/json"]["schema"], value).unwrap();
    }
}

#[tokio::test]
async fn the_document_names_each_thing_once_and_refuses_a_wrong_reply() {
    let mut gate = Tollgate::new("").start().await;
    let api = Documented::new(gate.admin().await).await;
    let mut operations = 0;
    for (path, methods) in api.document["paths"].as_object().unwrap() {
        for operation in methods.as_object().unwrap().values() {
            operations += 1;
            assert_eq!(operation["parameters"][0]["in"] == "path", path.contains("{id}"), "{path}");
        }
    }
    assert_eq!(api.untried.len(), operations, "two operations have one id");
    for name in api.document["components"]["schemas"].as_object().unwrap().keys() {
        assert!(!name.ends_with(char::is_numeric), "two types have one name, so rename one: {name}");
    }
    api.assert_fits(
        &api.admin.get("/v1/nope").await.json(),
        &api.document["components"]["responses"]["Problem"],
    );

    let run = api.admin.get("/v1/runs").await.json()[0].take();
    let fits =
        |run: &Value| check_schema(&api.document, &json!({"$ref": "#/components/schemas/Run"}), run).is_ok();
    assert!(fits(&run));
    for (name, wrong) in
        [("state", json!("over")), ("spent_usd", json!("1")), ("id", Value::Null), ("new", json!(1))]
    {
        let mut changed = run.clone();
        changed[name] = wrong;
        assert!(!fits(&changed), "{name}");
    }
    let mut shorter = run;
    shorter.as_object_mut().unwrap().remove("ended_at");
    assert!(!fits(&shorter));
}

#[tokio::test]
async fn every_operation_works_as_the_document_says() {
    let server = Fake::start().await;
    let mut gate = Gateway::with(ASK_TO_DELETE, &server.origin).await;
    let mut api = Documented::new(gate.admin().await).await;
    let held = gate.agent.spawn(call("DELETE", "https://api.test/x").body(full("gone")));
    let id = gate.pending_approval().await;

    assert_eq!(api.call("/v1/approvals", "", None).await[0]["id"], id);
    assert_eq!(api.call("/v1/runs/{id}/held", &gate.run, None).await[0]["id"], id);
    assert_eq!(api.call("/v1/approvals/{id}", &id, None).await["request"]["body"], "gone");
    let decided = api.call("/v1/approvals/{id}/decision", &id, Some(json!({"answer": "approve"}))).await;
    assert_eq!((&decided["decision"]["via"], &decided["decision"]["scope"]), (&json!("api"), &json!("once")));
    held.await.unwrap().assert_ok();
    let card = api.call("/v1/approvals/{id}", &format!("{id}?view=presentation"), None).await;
    assert_eq!(card["presentation"]["parts"][1], json!({"title": "Body", "kind": "text", "text": "gone"}));
    let _held = gate.agent.spawn(call("DELETE", "https://api.test/y"));
    let always = json!({"answer": "approve", "scope": "always"});
    api.call("/v1/approvals/{id}/decision", &gate.pending_approval().await, Some(always)).await;
    let grant = api.call("/v1/grants", "", None).await[0]["id"].take();
    api.call("/v1/grants/{id}/revoke", grant.as_str().unwrap(), Some(json!({}))).await;
    api.call("/v1/runs/{id}/extend", &gate.run, Some(json!({"duration": "1h"}))).await;

    let created = api.call("/v1/runs", "", Some(json!({"budget_usd": 2, "ttl": "1h", "by": "ci"}))).await;
    let run = created["id"].as_str().unwrap();
    assert_contains(created["env"]["HTTPS_PROXY"].as_str().unwrap(), &gate.server.address.to_string());
    assert_eq!(api.call("/v1/runs/{id}", run, None).await["owner"], "ci");
    assert_eq!(
        api.call("/v1/runs/{id}/top-up", run, Some(json!({"amount_usd": 0.5}))).await["budget_usd"],
        2.5
    );
    assert_eq!(api.call("/v1/runs/{id}/spend", run, None).await[1]["budget_usd"], 2.5);
    assert_eq!(api.call("/v1/runs/{id}/stop", run, Some(json!({}))).await["end_reason"], "stopped");
    assert_eq!(api.call("/v1/runs", "", None).await[1]["id"], run);

    assert_eq!(api.call("/v1/runs", "?label=a&label=b&state=ended", None).await, json!([]));
    assert_eq!(api.call("/v1/caller", "", None).await, json!({"name": null, "roles": ["admin"]}));

    assert_eq!(api.call("/v1/spend", "?by=owner&by=day", None).await["total"]["spent_usd"], 0.0);
    assert_eq!(api.call("/v1/budgets", "", None).await, json!([]));
    assert_eq!(api.call("/v1/runs/{id}/budget-warnings", run, None).await, json!([]));

    server.show_descriptions(&gate, &["Reads.", "Writes."]).await;
    let change = api.call("/v1/tools", "", None).await[0]["change"].take();
    let trusted =
        api.call("/v1/tools/trust", "", Some(json!({"server": "api.test/mcp", "change": change}))).await;
    assert_eq!(trusted["tools"][0]["state"], "changed");

    let files = json!({"files": [{"path": "a", "change": "added"}]});
    api.call("/v1/runs/{id}/files", &gate.run, Some(files)).await;
    assert_eq!(api.call("/v1/audit/erase", "", Some(json!({"older_than": "1h"}))).await["records"], 0);
    assert_eq!(api.call("/v1/runs/{id}/account", &gate.run, None).await["steps"][1]["outcome"], "approved");
    assert_eq!(
        api.call("/v1/runs/{id}/account/summary", &gate.run, None).await["hosts"][0]["name"],
        "api.test"
    );
    assert_eq!(api.call("/v1/audit", "", None).await[0]["run"], gate.run);
    assert_eq!(api.call("/v1/audit/verification", "", None).await["ok"], true);
    assert_eq!(api.call("/v1/ca", "", None).await, gate.json(&["ca"]).await);
    let asked = json!({"method": "DELETE", "url": "https://api.test/x", "tool": "pay"});
    assert_eq!(api.call("/v1/explain", "", Some(asked)).await["verdict"], "ask");
    api.call("/v1/openapi.json", "", None).await;
    let link = api.call("/v1/sign-in-links", "", Some(json!({"by": "ci"}))).await;
    let code = link["url"].as_str().unwrap().split_once("#code=").unwrap().1;
    assert_eq!(api.call("/v1/sign-in", "", Some(json!({"code": code}))).await["user"], "ci");
    api.call("/v1/sign-out", "", Some(json!({}))).await;
    assert_eq!(api.call("/v1/sign-in", "", None).await["oidc"], false);

    let new = json!({"name": "ci", "role": "launcher", "profiles": ["default"], "max_budget_usd": 1.5});
    let token = api.call("/v1/tokens", "", Some(new)).await;
    api.call("/v1/tokens/{id}/revoke", token["id"].as_str().unwrap(), Some(json!({}))).await;
    assert_eq!(api.call("/v1/tokens", "", None).await[0]["state"], "revoked");
    assert_eq!(api.call("/v1/offboard", "", Some(json!({"name": "nobody"}))).await["tokens"], json!([]));
    // These need a provider, and `access::oidc` has one.
    assert_eq!(api.untried, ["beginOidc", "createOwnToken"].map(|id| json!(id).to_string()).into());
}

#[tokio::test]
async fn bad_input_is_named_and_changes_nothing() {
    let mut gate = Gateway::with(ASK_TO_DELETE, &Origin::ok().await).await;
    let admin = gate.admin().await;
    let _held = gate.agent.spawn(call("DELETE", "https://api.test/"));
    let decide = format!("/v1/approvals/{}/decision", gate.pending_approval().await);
    let top_up = format!("/v1/runs/{}/top-up", gate.run);

    for (path, body, status, named) in [
        (&*decide, json!({}), 400, "answer"),
        (&decide, json!({"answer": "approve", "scpe": "run"}), 400, "scpe"),
        (&decide, json!({"answer": "approve", "via": "slack"}), 400, "via"),
        (&decide, json!({"answer": "approve", "by": "a\u{1b}[2J"}), 400, "by"),
        (&decide, json!({"answer": "deny", "reason": "x".repeat(2001)}), 400, "2000"),
        ("/v1/approvals/nope/decision", json!({"answer": "deny"}), 404, "nope"),
        (&top_up, json!({"amount_usd": -1}), 400, "amount"),
        (&top_up, json!({"amount_usd": 0}), 400, "amount"),
        ("/v1/runs", json!({"profile": "nope"}), 400, "nope"),
        ("/v1/runs", json!({"budget": 1}), 400, "budget"),
        ("/v1/runs/nope/stop", json!({}), 404, "nope"),
        ("/v1/nope", json!({}), 404, "route"),
    ] {
        let reply = admin.post(path, body).await;
        assert_eq!(reply.status, status, "{path}: {}", reply.text());
        assert_contains(reply.json()["message"].as_str().unwrap(), named);
    }

    assert_eq!(admin.get("/v1/audit?limit=many").await.json()["code"], "bad_request");
    let deny = || admin.post(&decide, json!({"answer": "deny"}));
    let (first, second) = tokio::join!(deny(), deny());
    assert_eq!(BTreeSet::from([first.status, second.status]), [200, 409].into());
    gate.json(&["runs", "stop", &gate.run]).await;
    assert_eq!(admin.post(&top_up, json!({"amount_usd": 1})).await.status, 409);
    assert_eq!(gate.show_run().await["budget_usd"], 5.0);
}

#[tokio::test]
async fn a_top_up_with_an_idempotency_key_is_made_once() {
    let mut gate = Tollgate::new("").start().await;
    let admin = gate.admin().await;
    let top_up = async |key: &str, amount: u32| {
        let request =
            post_json(&admin.url(&format!("/v1/runs/{}/top-up", gate.run)), json!({"amount_usd": amount}));
        admin.send(request.bearer(&admin.token).header("idempotency-key", key)).await
    };

    for reply in futures_util::future::join_all((0..8).map(|_| top_up("first", 2))).await {
        assert_usd(&reply.assert_ok().json()["budget_usd"], 7.0);
    }

    assert_eq!(top_up("first", 3).await.status, 409);
    assert_eq!(top_up(&"k".repeat(129), 3).await.status, 400);
    assert_usd(&top_up("second", 2).await.json()["budget_usd"], 9.0);
    gate.json(&["runs", "stop", &gate.run]).await;
    assert_usd(&top_up("second", 2).await.assert_ok().json()["budget_usd"], 9.0);
    assert_eq!(gate.audit().await.iter().filter(|record| record["kind"] == "topped_up").count(), 2);
}

#[tokio::test]
async fn what_is_left_is_the_least_of_all_the_budgets_that_a_run_is_under() {
    let rule = "rule = [{ action = 'allow', host = 'api.test', price_usd = 1 }]";
    let origin = Origin::ok().await;
    let mut gate = Tollgate::new(rule).env("USER", "kim").route("api.test:443", &origin).start().await;
    let admin = gate.admin().await;
    let (child, _) = gate.create_run(&gate.server, &["--parent", &gate.run, "--budget", "4.5"]).await;
    let (far, path) = (remote(&admin), format!("/v1/runs/{child}"));
    let left = async || {
        let run = admin.get(&path).await.json();
        assert_eq!(far.json(&["runs", "show", &child]).await, run);
        (run["remaining_usd"].as_f64(), run["limited_by"].clone())
    };
    let limit = |kind, of: &str, budget: f64| json!({"kind": kind, "of": of, "budget_usd": budget});
    assert_eq!(left().await, (Some(4.5), limit("own", &child, 4.5)));

    gate.agent.send(get("https://api.test/")).await.assert_ok();
    assert_eq!(left().await, (Some(4.0), limit("parent", &gate.run, 5.0)));

    gate.reconfigure(&format!("{rule}\nbudget = [{{ profile = 'default', monthly_usd = 3 }}]")).await;
    assert_eq!(left().await, (Some(2.0), limit("monthly", "profile default", 3.0)));

    gate.reconfigure(&format!("{rule}\nbudget = [{{ owner = '*', daily_usd = 1.0049 }}]")).await;
    assert_eq!(left().await, (Some(0.0049), limit("daily", "owner kim", 1.0049)));
    let shown = gate.cli(&["runs", "show", &child]).await.stdout;
    assert_contains(shown, "$0.0049, limited by the $1.0049 daily budget of owner kim");

    gate.json(&["runs", "stop", &child]).await;
    assert_eq!(left().await, (None, Value::Null));
}

#[tokio::test]
async fn a_listing_waits_for_the_queue_to_change() {
    let mut gate = Gateway::with(ASK_TO_DELETE, &Origin::ok().await).await;
    let admin = gate.admin().await;
    let tag = admin.get("/v1/approvals").await.header("etag").unwrap().to_owned();
    let since = |path| admin.send(get(&admin.url(path)).bearer(&admin.token).header("if-none-match", &tag));
    assert_eq!(since("/v1/approvals").await.status, 304);

    let _held = gate.agent.spawn(call("DELETE", "https://api.test/"));

    assert_eq!(since("/v1/approvals?wait=25").await.assert_ok().json()[0]["run"], gate.run);
}

#[tokio::test]
async fn spend_over_time_adds_up_to_the_ledger() {
    let origin = Origin::new(Transport::Tls, bill_the_limit).await;
    let mut gate = Tollgate::with_providers("", &origin).start().await;
    let admin = gate.admin().await;
    let (_, child) = gate.create_run(&gate.server, &["--parent", &gate.run, "--budget", "1"]).await;
    let (_, stranger) = gate.create_run(&gate.server, &[]).await;
    for agent in [&gate.agent, &child, &stranger] {
        agent.send(Api::Chat.hello(agent)).await.assert_ok();
    }
    gate.audited_requests(3).await;

    let points = admin.get(&format!("/v1/runs/{}/spend", gate.run)).await.json();

    let last = points.as_array().unwrap().last().unwrap();
    assert_usd(&points[0]["spent_usd"], 0.0);
    assert_usd(&last["spent_usd"], 2.0 * CALL_USD);
    assert_usd(&last["budget_usd"], 5.0);
}

fn remote(admin: &Admin) -> Tollgate {
    Tollgate::on_sqlite("")
        .env("TOLLGATE_URL", &admin.url("/"))
        .env("TOLLGATE_TOKEN", &admin.token)
        .env("USER", "far")
}

#[tokio::test]
async fn commands_print_the_same_through_the_api_and_keep_no_store() {
    let origin = Origin::ok().await;
    let mut gate = Gateway::with(ASK_TO_DELETE, &origin).await;
    let far = remote(&gate.admin().await);
    let (run, agent) = far.create_run(&gate.server, &["--budget", "2", "--ttl", "90m"]).await;
    let held = agent.spawn(call("DELETE", "https://api.test/"));
    let id = far.pending_approval().await;

    let denied = far.cli(&["approvals", "deny", &id, "--reason", "not today"]).await.assert_success();

    assert_eq!(denied.stdout, format!("{id}: denied by far (cli)\n"));
    assert_contains(held.await.unwrap().message(), "not today");
    assert_eq!(far.json(&["runs", "stop", &run]).await["end_reason"], "stopped");
    gate.audited_requests(1).await;
    for command in [
        &["runs", "list"][..],
        &["runs", "show", &run, "--json"],
        &["runs", "show", "../no such?run"],
        &["approvals", "list"],
        &["approvals", "show", &id],
        &["approvals", "approve", &id],
        &["audit", "list", "--run", &run],
        &["audit", "export"],
        &["audit", "verify"],
        &["ca"],
    ] {
        let (here, there) = (gate.cli(command).await, far.cli(command).await);
        assert_eq!((here.code, here.stdout, here.stderr), (there.code, there.stdout, there.stderr));
    }
    assert_contains(far.cli(&["console"]).await.stdout, "/#code=");
    assert!(!far.path("state/tollgate.db").exists() && !far.path("state/store.key").exists());
}

#[tokio::test]
async fn a_gateway_that_cannot_be_used_is_explained() {
    let admin = Tollgate::new("").start().await.admin().await;
    let mut gate = Tollgate::new("").start().await;
    let other = Admin { token: admin.token, ..gate.admin().await };
    let stranger = Origin::ok_over(Transport::Plain).await;

    remote(&other).cli(&["runs", "list"]).await.assert_failure(&["does not accept", "TOLLGATE_TOKEN"]);
    remote(&other).env("TOLLGATE_TOKEN", "").cli(&["ca"]).await.assert_failure(&["tollgate tokens create"]);
    let wrong = Admin { address: stranger.address.to_string(), ..other.clone() };
    remote(&wrong).cli(&["ca"]).await.assert_failure(&["not as an admin listener"]);
    gate.server.process.signal(Signal::TERM);
    gate.server.process.finish().await;
    remote(&other).cli(&["ca"]).await.assert_failure(&["cannot reach", &other.address]);
}

#[tokio::test]
async fn callers_that_keep_polling_leave_room_for_the_probes() {
    let mut gate = Tollgate::new("").start().await;
    let admin = gate.admin().await;

    // More than the listener holds. Those that are told to close do so, as a client's pool would.
    let (mut kept, mut turned_away) = (Vec::new(), 0);
    for _ in 0..600 {
        let mut wire = admin.dial().await;
        let reply = wire.exchange("GET /readyz HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n").await;
        match reply.assert_ok().header("connection") {
            Some("close") => turned_away += 1,
            _ => kept.push(wire),
        }
    }
    assert!(!kept.is_empty() && turned_away > 0, "{} were kept", kept.len());
}

#[tokio::test]
async fn no_listing_ignores_a_query_parameter() {
    let mut gate = Tollgate::new("").start().await;
    let admin = gate.admin().await;
    let document = admin.get("/v1/openapi.json").await.json();

    for (path, _) in document["paths"].as_object().unwrap().iter().filter(|(_, it)| it["get"].is_object()) {
        let reply = admin.get(&format!("{}?rnu=x", path.replace("{id}", &gate.run))).await;
        assert_eq!(reply.status, 400, "{path}");
        assert_contains(reply.json()["message"].as_str().unwrap(), "there is no query parameter \"rnu\"");
    }
    assert_contains(admin.get("/v1/audit?limit=1&rnu=x").await.text(), "this route takes run, search, host,");
    assert_eq!(admin.get("/v1/audit?limit=1&run=x").await.assert_ok().json(), json!([]));
}
