//! `tollgate spend`, the Spend page, warnings about budgets, and the metrics of spend.

mod metrics;
mod page;
mod totals;
mod warnings;

use std::time::{Duration, SystemTime};

use http::Response;
use serde_json::{Value, json};

use crate::support::*;

/// At [`provider`], a call to `big` costs $0.00234, and one to `small` 1,207 nano-dollars.
const PRICES: &str = "
    price = [
        { model = 'big', input_per_mtok = 3, cache_read_per_mtok = 0.3, output_per_mtok = 15, max_output_tokens = 100 },
        { model = 'small', input_per_mtok = 0.001, cache_read_per_mtok = 0.001, output_per_mtok = 0.00207, max_output_tokens = 100 },
    ]
    policy.presets = ['openai', 'anthropic']
    rule = [{ action = 'allow', host = 'api.test', price_usd = 0.25 }]
    credential = [{ name = 'login', env = 'LOGIN', secret.login = 'claude-code', host = 'api.anthropic.com' }]
    profile.ci.policy.presets = ['openai', 'anthropic']
    profile.ci.rule = [{ action = 'allow', host = 'api.test', price_usd = 0.25 }]
";
const BUDGETS: &str = "budget = [{ owner = '*', daily_usd = 2 }, { profile = 'ci', monthly_usd = 10 }]";

/// Every call reads 1,000 tokens, 800 of them from a cache, and writes 100.
async fn provider(seen: Seen) -> Response<Body> {
    let usage = match seen.target.as_str() {
        "/timeout" => return respond(504, &[], full("")),
        "/v1/messages" => json!({"input_tokens": 200, "cache_read_input_tokens": 800, "output_tokens": 100}),
        _ => {
            json!({"prompt_tokens": 1000, "prompt_tokens_details": {"cached_tokens": 800}, "completion_tokens": 100})
        }
    };
    let reply = json!({"id": "1", "type": "message", "content": [], "choices": [], "usage": usage});
    respond(200, &[("content-type", "application/json")], full(reply.to_string()))
}

fn installation(config: &str, origin: &Origin) -> Tollgate {
    let tollgate = Tollgate::new(&format!("{config}\n{PRICES}"));
    let hosts = ["api.openai.com:443", "api.anthropic.com:443", "api.test:443"];
    let tollgate = hosts.iter().fold(tollgate, |tollgate, host| tollgate.route(host, origin));
    Login::Claude.write(&tollgate, 1);
    tollgate.env("OPENAI_API_KEY", OPENAI_KEY).env("ANTHROPIC_API_KEY", ANTHROPIC_KEY).env("USER", "kim")
}

fn request(api: Api, model: &str) -> Value {
    let mut request = api.request(false);
    request["model"] = model.into();
    request
}

async fn ask(agent: &Agent, api: Api, model: &str) {
    agent.send(api.call(agent, &request(api, model))).await.assert_ok();
}

async fn ask_on_subscription(agent: &Agent, model: &str) {
    let call = post_json("https://api.anthropic.com/v1/messages", request(Api::Messages, model));
    agent.send(call.bearer(&agent.env["LOGIN"])).await.assert_ok();
}

async fn pay(agent: &Agent) {
    agent.send(get("https://api.test/")).await.assert_ok();
}

pub async fn stay_clear_of_midnight() {
    let left = 86_400 - SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs() % 86_400;
    if left < 120 {
        tokio::time::sleep(Duration::from_secs(left)).await;
    }
}

fn now() -> String {
    humantime::format_rfc3339_millis(SystemTime::now()).to_string()
}

/// Each row of `spend --json` as its fields, its calls and its amount.
pub async fn spend(tollgate: &Tollgate, by: &[&str]) -> Value {
    spend_with(tollgate, by, &[]).await
}

async fn spend_with(tollgate: &Tollgate, by: &[&str], flags: &[&str]) -> Value {
    let fields = by.iter().flat_map(|field| ["--by", field]);
    let words: Vec<_> = ["spend"].into_iter().chain(fields).chain(flags.iter().copied()).collect();
    let columns = [by, &["calls", "spent_usd"]].concat();
    let cells = |row: &Value| columns.iter().map(|name| row.get(name).unwrap().clone()).collect::<Value>();
    tollgate.json(&words).await.as_array().unwrap().iter().map(cells).collect()
}

/// Two owners' work, $0.507021207 in all.
struct Books {
    gate: Gateway,
    /// Kim's, for the team red: `big` twice, and once more on a subscription.
    parent: String,
    /// Its child, under the profile ci: `small`, and a call for 25 cents.
    child: String,
    /// Lee's, for the team blue, under the profile ci: `big`, and a call for 25 cents that timed out.
    other: String,
    _origin: Origin,
}

impl Books {
    async fn new() -> Self {
        stay_clear_of_midnight().await;
        let origin = Origin::new(Transport::Tls, provider).await;
        let mut gate = installation(BUDGETS, &origin).start().await;
        let (parent, agent) =
            gate.create_run(&gate.server, &["--label", "team=red", "--label", "job=1"]).await;
        ask(&agent, Api::Messages, "big").await;
        ask(&agent, Api::Chat, "big").await;
        ask_on_subscription(&agent, "big").await;
        let (child, agent) = gate.create_run(&gate.server, &["--parent", &parent, "--profile", "ci"]).await;
        ask(&agent, Api::Chat, "small").await;
        pay(&agent).await;
        agent.send(get("https://other.test/")).await.assert_refused(403, "policy_denied");

        gate.tollgate = gate.tollgate.env("USER", "lee");
        let (other, agent) =
            gate.create_run(&gate.server, &["--profile", "ci", "--label", "team=blue"]).await;
        ask(&agent, Api::Messages, "big").await;
        assert_eq!(agent.send(get("https://api.test/timeout")).await.status, 504);
        gate.audited_requests(8).await;
        Self { gate, parent, child, other, _origin: origin }
    }
}
