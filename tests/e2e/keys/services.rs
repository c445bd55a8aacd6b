//! The presets for services, and rules on forms.

use crate::support::*;

const FORM: &str = "application/x-www-form-urlencoded";
const KEY: &str = "real-0123456789-abcdefghij";

fn form(target: &str, body: &str) -> Call {
    post(&format!("https://api.test{target}"), body.to_owned()).header("content-type", FORM)
}

/// Requests in which a server could find the amount 9999.
async fn doubtful_forms() -> Vec<Call> {
    let bodies = [
        "amount=9999",
        "%61mount=%39999",
        "amount=1&amount=9999",
        "amount=9999&amount=1",
        "amount=1&Amount=9999",
        "amount=1&amount[]=9999",
        "amount=1&%5Bamount%5D=9999",
        "amount=1&+amount=9999",
        "amount=1&amount%00x=9999",
        "amount=1&%u0061mount=9999",
        "amount=1&note=x;amount=9999",
        r#"{"amount":9999,"note":"&amount=1&"}"#,
    ];
    let typed = |kind: &str| post("https://api.test/", "amount=1").header("content-type", kind);
    let packed = post("https://api.test/", compressed("gzip", b"amount=1").await);
    let mut calls = Vec::from(bodies.map(|body| form("/", body)));
    calls.extend([
        form("/?amount=9999", "amount=1"),
        form("/?amount=9999", ""),
        form("/?Amount=9999", "amount=1"),
        form("/", &format!("{}amount=1", "a=&".repeat(1000))),
        post_json("https://api.test/", r#"{"amount":9999}"#),
        post("https://api.test/", "amount=1"),
        typed("multipart/form-data; boundary=x"),
        typed("application/x-www-form-urlencoded; charset=ibm037"),
        packed.header("content-type", FORM).header("content-encoding", "gzip"),
        get("https://api.test/").header("content-type", FORM).body(full("amount=1")),
    ]);
    calls
}

#[tokio::test]
async fn a_form_that_a_server_could_read_otherwise_never_loosens() {
    let deny =
        |when| format!("{{ action = 'deny', when = '{when}' }}, {{ action = 'allow', host = 'api.test' }}");
    for rules in [
        "{ action = 'allow', host = 'api.test', when = 'int(request.form.amount) <= 50' }".to_owned(),
        deny("has(request.form.amount) && int(request.form.amount) > 50"),
        deny(r#""amount" in request.form && request.form["amount"] == "9999""#),
        deny(r#"request.form.exists(name, request.form[name] == "9999")"#),
    ] {
        let origin = Origin::ok().await;
        let gate = Gateway::with(&format!("rule = [{rules}]"), &origin).await;

        for (index, call) in doubtful_forms().await.into_iter().enumerate() {
            assert_eq!(gate.agent.send(call).await.reason(), Some("policy_denied"), "{index} under {rules}");
        }
        let plain = "charge=ch_1&amount=50&metadata%5Bnote%5D=a+b%3B&amount_details[tip]=1";
        gate.agent.send(form("/?amount=50", plain)).await.assert_ok();

        assert_eq!(origin.only_request().text(), plain);
    }
}

#[tokio::test]
async fn stripe_asks_about_a_write_unless_a_rule_allows_its_amount() {
    let origin = Origin::ok().await;
    let config = "policy.presets = ['stripe']
        rule = [{ action = 'allow', host = 'api.stripe.com', method = 'POST', when = 'int(request.form.amount) <= 5000' }]";
    let gate = Tollgate::new(config)
        .env("STRIPE_SECRET_KEY", KEY)
        .route("api.stripe.com:443", &origin)
        .start()
        .await;
    let send = |path: &str, body: &'static str| {
        let call = post(&format!("https://api.stripe.com/v1/{path}"), body).header("content-type", FORM);
        gate.agent.spawn(call.bearer(&gate.agent.env["STRIPE_API_KEY"]))
    };

    send("refunds", "charge=ch_1&amount=5000&expand[]=a&expand[]=b").await.unwrap().assert_ok();
    // With no amount, all of the charge is refunded.
    for (path, body) in [("refunds", "amount=5001"), ("refunds", "charge=ch_1"), ("payouts", "amount=1")] {
        let held = send(path, body);
        gate.cli(&["approvals", "deny", &gate.pending_approval().await]).await.assert_success();
        assert_eq!(held.await.unwrap().status, 403);
    }

    assert_eq!(origin.only_request().header("authorization"), Some(&*format!("Bearer {KEY}")));
}

#[tokio::test]
async fn a_rule_for_many_hosts_does_not_let_stripes_writes_through() {
    for (rule, method, verdict) in [
        ("action = 'allow'", "POST", "ask"),
        ("action = 'allow', host = '*'", "DELETE", "ask"),
        ("action = 'allow', host = ['api.test', '*.stripe.com']", "POST", "ask"),
        ("action = 'allow', host = '*'", "GET", "allow"),
        ("action = 'allow', host = 'api.stripe.com'", "POST", "allow"),
        ("action = 'deny', host = '*'", "POST", "deny"),
    ] {
        let tollgate = Tollgate::new(&format!("policy.presets = ['stripe']\nrule = [{{ {rule} }}]"));
        let said = tollgate.cli(&["explain", method, "https://api.stripe.com/v1/refunds"]).await.stdout;
        assert!(said.starts_with(verdict), "{rule}: {said}");
    }
}

#[tokio::test]
async fn slack_asks_about_a_write_on_get_even_where_every_get_is_allowed() {
    let tollgate = Tollgate::new("policy.presets = ['web-read', 'slack']");

    for (path, verdict) in
        [("api/users.list", "allow"), ("api/chat.postMessage?text=hi", "ask"), ("API/chat.delete", "ask")]
    {
        assert_eq!(
            tollgate.explain("GET", &format!("https://slack.com/{path}")).await["verdict"],
            verdict,
            "{path}"
        );
    }
}

#[tokio::test]
async fn each_preset_swaps_its_key_where_the_sdk_puts_it() {
    for (preset, variable, method, host, path, header) in [
        ("slack", "SLACK_USER_TOKEN", "POST", "slack.com", "/api/auth.test", "authorization"),
        ("gitlab", "GITLAB_TOKEN", "GET", "gitlab.com", "/api/v4/projects/a%2Fb", "private-token"),
        ("huggingface", "HF_TOKEN", "GET", "huggingface.co", "/api/whoami-v2", "authorization"),
        (
            "brave",
            "BRAVE_API_KEY",
            "GET",
            "api.search.brave.com",
            "/res/v1/web/search",
            "x-subscription-token",
        ),
        ("tavily", "TAVILY_API_KEY", "POST", "api.tavily.com", "/search", "authorization"),
        ("exa", "EXA_API_KEY", "POST", "api.exa.ai", "/search", "x-api-key"),
        ("serper", "SERPER_API_KEY", "POST", "google.serper.dev", "/search", "x-api-key"),
        ("serpapi", "SERPAPI_KEY", "GET", "serpapi.com", "/search?api_key=KEY", "accept"),
    ] {
        let origin = Origin::ok().await;
        let tollgate = Tollgate::new(&format!("policy.presets = ['{preset}']")).env(variable, KEY);
        let gate = tollgate.route(&format!("{host}:443"), &origin).start().await;
        let stand_in = &gate.agent.env[variable];
        let url = format!("https://{host}{}", path.replace("KEY", stand_in));

        gate.agent.send(call(method, &url).header(header, stand_in)).await.assert_ok();

        let seen = origin.only_request();
        assert!(seen.header(header) == Some(KEY) || seen.target.ends_with(KEY), "{preset}");
        assert_lacks(gate.server.process.stderr.text(), "has no key");
    }
}

#[tokio::test]
async fn a_withheld_variable_is_named_with_its_preset() {
    let tollgate = Tollgate::new("").env("STRIPE_API_KEY", KEY).env("DB_PASSWORD", "0123456789-other");
    let script = "echo key=$STRIPE_API_KEY";

    let without = tollgate.run(&[], script).finish().await.assert_success();
    let with = tollgate.run(&["--preset", "stripe"], script).finish().await.assert_success();

    assert_contains(&without.stderr, "for a stand-in in STRIPE_API_KEY, add --preset stripe");
    assert_lacks(&without.stderr, "stand-in in DB_PASSWORD");
    assert_contains(&with.stdout, "key=sk_live_tollgate");
    assert_lacks(&with.stderr, "add --preset");
}
