//! The warning that a daily or monthly budget has passed 80%.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use futures_util::future::join_all;

use super::*;

const KEY: &[u8] = b"thirty-two bytes for the webhook";
const WARNING: &str = "has passed 80%";
const PAY: &str = "request GET http://api.test/";

/// Each call costs a dollar.
fn config(budgets: &str) -> String {
    format!(
        "rule = [{{ action = 'allow', host = 'api.test', price_usd = 1 }}]
         limits.budget_usd = 100
         budget = [{budgets}]
         admin.public_url = 'https://gate.test'
         approvals.webhook = {{ url = 'https://hooks.test/', secret.env = 'HOOK' }}
         approvals.slack = {{ token.env = 'BOT', signing_secret.env = 'SIGNING', channel = '#money', approvers = 'U1' }}"
    )
}

struct Services {
    api: Origin,
    receiver: Origin,
    slack: Slack,
}

impl Services {
    async fn start() -> Self {
        stay_clear_of_midnight().await;
        let api = Origin::ok_over(Transport::Plain).await;
        Self { api, receiver: Origin::ok().await, slack: Slack::start().await }
    }

    fn tollgate(&self, budgets: &str) -> Tollgate {
        (self.slack.serve(Tollgate::new(&config(budgets))))
            .route("api.test:80", &self.api)
            .route("hooks.test:443", &self.receiver)
            .env("HOOK", &format!("whsec_{}", BASE64_STANDARD.encode(KEY)))
            .env("USER", "kim")
    }

    /// Each as its account, its kind and its budget.
    fn events(&self) -> Value {
        let facts = |data: &Value| json!([data["of"], data["kind"], data["budget_usd"]]);
        self.receiver.requests().iter().map(|event| facts(&event.json()["data"])).collect()
    }
}

async fn pay(agent: &Agent) {
    agent.send(get("http://api.test/")).await.assert_ok();
}

async fn stop(server: &mut Server) -> String {
    server.process.signal(Signal::TERM);
    server.process.finish().await.stderr
}

#[tokio::test]
async fn the_run_that_passes_the_mark_is_warned_before_it_ends_and_later_runs_are_not() {
    let services = Services::start().await;
    let tollgate = services.tollgate("{ owner = '*', daily_usd = 5, monthly_usd = 100 }");
    let run = async |script: &str| tollgate.run(&[], script).finish().await.assert_success().stderr;

    assert_lacks(run(&[PAY; 3].join("\n")).await, WARNING);
    let warned = run(PAY).await;
    assert_lacks(run(PAY).await, WARNING);

    let text =
        "daily budget of owner kim has passed 80%: $4.00 of $5.00 is spent, and it starts again at midnight";
    assert_contains(&warned, text);
    assert_eq!(warned.matches(WARNING).count(), 1);
    let [message] = &services.slack.calls("chat.postMessage")[..] else { panic!("not one message") };
    assert_eq!(message["channel"], "#money");
    assert_contains(message.to_string(), text);
    let [event] = &services.receiver.requests()[..] else { panic!("{}", services.events()) };
    let (id, at) = (event.header("webhook-id").unwrap(), event.header("webhook-timestamp").unwrap());
    let signature = BASE64_STANDARD.encode(hmac_sha256(KEY, &format!("{id}.{at}.{}", event.text())));
    assert_eq!(event.header("webhook-signature").unwrap(), format!("v1,{signature}"));
    let data = json!({
        "id": id.strip_suffix("_warning"), "of": "owner kim", "kind": "daily", "period": now()[..10], "budget_usd": 5.0, "spent_usd": 4.0,
        "url": "https://gate.test/spend",
    });
    assert_eq!((&event.json()["type"], &event.json()["data"]), (&json!("budget.warning"), &data));
}

#[tokio::test]
async fn replicas_warn_once_for_each_budget() {
    let services = Services::start().await;
    let budgets = "{ owner = 'kim', daily_usd = 20 }, { profile = 'default', monthly_usd = 22 }";
    let mut gate = services.tollgate(budgets).start().await;
    let mut second = gate.serve().await;
    let agents = [gate.agent.clone(), gate.agent.via(&second)];

    join_all(agents.iter().cycle().take(20).map(pay)).await;
    until("both events", || services.receiver.requests().len() >= 2).await;
    let logs = stop(&mut gate.server).await + &stop(&mut second).await + &stop(&mut gate.serve().await).await;

    let mut events = services.events();
    events.as_array_mut().unwrap().sort_by_key(Value::to_string);
    assert_eq!(events, json!([["owner kim", "daily", 20.0], ["profile default", "monthly", 22.0]]));
    assert_eq!((services.slack.calls("chat.postMessage").len(), logs.matches(WARNING).count()), (2, 2));
}

#[tokio::test]
async fn a_run_at_a_gateway_is_warned_while_it_goes_on_and_at_its_end() {
    let services = Services::start().await;
    let mut gate = services.tollgate("{ owner = '*', daily_usd = 2.5, monthly_usd = 3.75 }").start().await;
    let dev = gate.admin().await.with_token("dev", "launcher").await;
    let laptop = Tollgate::new("").env("TOLLGATE_URL", &dev.url("/")).env("TOLLGATE_TOKEN", &dev.token);
    let mut run = laptop.run(&[], &format!("{PAY}; {PAY}; read -r; {PAY}"));

    run.stderr.wait_for("the daily budget of owner dev has passed 80%: $2.00 of $2.50").await;
    gate.reconfigure(&config("{ owner = '*', monthly_usd = 3.75 }")).await;
    run.type_in("\n").await;

    let shown = run.finish().await.assert_success().stderr;
    assert_contains(&shown, "the monthly budget of owner dev has passed 80%: $3.00 of $3.75");
    assert_eq!(shown.matches(WARNING).count(), 2);
}

#[tokio::test]
async fn a_failed_event_is_repeated_and_a_raised_budget_is_warned_of_again() {
    let is_up = Arc::new(AtomicBool::new(false));
    let receiver = Origin::new(Transport::Tls, move |_| {
        std::future::ready(respond(if is_up.swap(true, Ordering::SeqCst) { 204 } else { 503 }, &[], full("")))
    });
    let services = Services { receiver: receiver.await, ..Services::start().await };
    let mut gate = services.tollgate("{ owner = '*', daily_usd = 1 }").start().await;
    pay(&gate.agent).await;
    until("the second attempt", || services.receiver.requests().len() == 2).await;

    gate.reconfigure(&config("{ owner = '*', daily_usd = 2.5 }")).await;
    pay(&gate.agent).await;
    stop(&mut gate.server).await;

    let daily = |budget: f64| json!(["owner kim", "daily", budget]);
    assert_eq!(services.events(), json!([daily(1.0), daily(1.0), daily(2.5)]));
    let sent = services.receiver.requests();
    assert_eq!(
        (sent[0].header("webhook-id"), sent[0].text()),
        (sent[1].header("webhook-id"), sent[1].text())
    );
}
