use std::os::unix::fs::MetadataExt;
use std::time::{Duration, SystemTime};

use serde_json::json;

use super::*;

const BOTH: [Login; 2] = [Login::Claude, Login::Codex];

async fn signed_in(login: Login, origin: &Origin) -> (Tollgate, Origin) {
    login.expired(with_source(&format!("secret.login = '{}'", login.name()), origin)).await
}

#[tokio::test]
async fn processes_refresh_a_login_once_and_leave_it_in_its_file() {
    for login in BOTH {
        let origin = Origin::ok().await;
        let (tollgate, auth) = signed_in(login, &origin).await;
        let inode = |tollgate: &Tollgate| login.file(tollgate).metadata().unwrap().ino();
        let (before, inode_before) = (login.read(&tollgate), inode(&tollgate));
        let gate = tollgate.start().await;
        let second = gate.serve().await;
        let at_second = gate.agent.via(&second);

        tokio::join!(burst(&gate.agent), burst(&at_second));

        assert!(origin.requests().iter().all(|seen| bearer_of(seen) == login.access_token(1)));
        assert_eq!(auth.requests().len(), 1);
        let after = login.read(&gate);
        assert_contains(after.to_string(), &Login::refresh_token(1));
        assert_eq!(
            (&after["mcpOAuth"], &after["tokens"]["id_token"]),
            (&before["mcpOAuth"], &before["tokens"]["id_token"])
        );
        assert_eq!(inode(&gate), inode_before);
    }
}

#[tokio::test]
async fn a_refresh_by_claude_code_itself_is_waited_for() {
    let origin = Origin::ok().await;
    let (tollgate, auth) = signed_in(Login::Claude, &origin).await;
    let lock = tollgate.path("home/.claude/.oauth_refresh.lock");
    std::fs::create_dir(&lock).unwrap();
    let gate = tollgate.start().await;

    let waiting = gate.agent.spawn(keyed_call(&gate.agent));
    tokio::time::sleep(Duration::from_millis(500)).await;
    Login::Claude.write(&gate, 5);
    std::fs::remove_dir(&lock).unwrap();

    waiting.await.unwrap().assert_ok();
    assert_eq!(bearer_of(&origin.only_request()), Login::Claude.access_token(5));
    assert_eq!(auth.connections(), 0);
}

#[tokio::test]
async fn a_lock_that_was_left_behind_is_taken_over() {
    let origin = Origin::ok().await;
    let (tollgate, _auth) = signed_in(Login::Claude, &origin).await;
    let lock = tollgate.path("home/.claude/.oauth_refresh.lock");
    std::fs::create_dir(&lock).unwrap();
    std::fs::File::open(&lock).unwrap().set_modified(SystemTime::now() - Duration::from_secs(600)).unwrap();

    assert_eq!(key_sent(&tollgate.start().await.agent, &origin).await, Login::Claude.access_token(1));
}

#[tokio::test]
async fn a_login_that_cannot_be_refreshed_is_left_as_it_was() {
    let origin = Origin::ok().await;
    let (tollgate, _auth) = signed_in(Login::Codex, &origin).await;
    let revoked = Login::Codex.read(&tollgate).to_string().replace("refresh-", "revoked-");
    std::fs::write(Login::Codex.file(&tollgate), &revoked).unwrap();
    let gate = tollgate.start().await;

    assert_unavailable(&gate, "codex login", LOGIN_MARK).await;

    assert_eq!(Login::Codex.read(&gate).to_string(), revoked);
}

#[tokio::test]
async fn a_gateways_presets_use_no_login() {
    let (tollgate, _auth) = Login::Claude.expired(Tollgate::new("policy.presets = 'claude-code'")).await;
    assert!(!tollgate.start().await.agent.env.contains_key("CLAUDE_CODE_OAUTH_TOKEN"));
}

#[tokio::test]
async fn without_isolation_the_programs_are_pointed_at_stand_ins() {
    let tollgate = Tollgate::new("");
    BOTH.iter().for_each(|login| login.write(&tollgate, 1));
    std::fs::write(tollgate.path("home/.codex/config.toml"), "model = 'mine'").unwrap();
    let script = "env; cat $CODEX_HOME/auth.json $CODEX_HOME/config.toml; touch $CODEX_HOME/sessions/new";

    let flags = ["--isolation", "off", "--preset", "claude-code,codex"];
    let finished = tollgate.run(&flags, script).finish().await.assert_success();

    for part in
        ["CLAUDE_CODE_OAUTH_TOKEN=sk-ant-oat01-tollgate", "\"access_token\":\"tollgate", "model = 'mine'"]
    {
        assert_contains(&finished.stdout, part);
    }
    assert_lacks(finished.stdout, LOGIN_MARK);
    assert_lacks(finished.stderr, "has no key");
    assert!(tollgate.path("home/.codex/sessions/new").exists());
    assert_eq!(tollgate.outside("ls -A ../state/codex/*").await, "sessions\n");
}

/// A login and an API key for the same host. Each call costs a dollar for every thousand tokens of its limit.
async fn paying(limits: &str) -> Gateway {
    let config = format!(
        "{TEST_PRICE}
         {limits}
         policy.presets = 'anthropic'
         credential = [{{ name = 'login', env = 'LOGIN', secret.login = 'claude-code', host = 'api.anthropic.com' }}]"
    );
    let origin = Origin::new(Transport::Tls, bill_the_limit).await;
    let tollgate = Tollgate::new(&config)
        .route("api.anthropic.com:443", &origin)
        .env("ANTHROPIC_API_KEY", ANTHROPIC_KEY);
    Login::Claude.write(&tollgate, 1);
    tollgate.start().await
}

fn four_dollar_call(agent: &Agent) -> Call {
    let request = json!({ "model": "test-model", "messages": [], "max_tokens": 4000 });
    post_json("https://api.anthropic.com/v1/messages", request).bearer(&agent.env["LOGIN"])
}

fn unpriced_call(agent: &Agent) -> Call {
    let request = json!({ "model": "too-new", "messages": [], "max_tokens": 10 });
    post_json("https://api.anthropic.com/v1/messages", request).bearer(&agent.env["LOGIN"])
}

#[tokio::test]
async fn a_model_with_no_price_works_on_a_subscription_and_is_flagged() {
    let gate = paying("spend.unlisted_models = 'refuse'").await;
    gate.agent.send(unpriced_call(&gate.agent)).await.assert_ok();
    assert_eq!(gate.show_run().await["flagged"], json!({ "unpriced": 1 }));
}

#[tokio::test]
async fn the_usual_budget_caps_keys_and_not_a_subscription() {
    let gate = paying("").await;
    for _ in 0..3 {
        gate.agent.send(four_dollar_call(&gate.agent)).await.assert_ok();
    }
    let with_key = four_dollar_call(&gate.agent).header("x-api-key", &gate.agent.env["ANTHROPIC_API_KEY"]);
    gate.agent.send(with_key).await.assert_ok();

    let run = gate.settled_run().await;
    assert_usd(&run["notional_usd"], 12.000_03);
    assert_usd(&run["spent_usd"], 4.000_01);
    assert_eq!((run["model_calls"].as_u64(), run["budget_usd"].as_f64()), (Some(4), Some(5.0)));
}

#[tokio::test]
async fn a_budget_that_was_set_caps_a_subscription_also_in_a_child() {
    let gate = paying("limits.budget_usd = 5\nspend.unlisted_models = 'refuse'").await;
    let (_, child) = gate.create_run(&gate.server, &["--parent", &gate.run]).await;
    child.send(four_dollar_call(&child)).await.assert_ok();
    // The limit is lowered for as long as anything is left.
    eventually("a refusal", async || {
        (child.send(four_dollar_call(&child)).await.status == 402).then_some(())
    })
    .await;
    child.send(unpriced_call(&child)).await.assert_refused(402, "unpriced_model");

    let run = gate.settled_run().await;
    assert_eq!(run["notional_usd"], run["spent_usd"]);
    assert!((4.5..=5.0).contains(&run["spent_usd"].as_f64().unwrap()), "{run}");
}

#[tokio::test]
async fn with_no_login_another_account_cannot_be_used() {
    let origin = Origin::ok().await;
    let gate = Tollgate::new("policy.presets = 'codex'").route("chatgpt.com:443", &origin).start().await;
    let call = get("https://chatgpt.com/backend-api/codex/models").bearer(&Login::Codex.access_token(1));
    gate.agent.send(call).await.assert_refused(403, "policy_denied");
}

#[tokio::test]
async fn a_broad_rule_does_not_let_a_login_make_an_api_key() {
    let rule = "rule = [{ name = 'all', action = 'allow', host = 'api.anthropic.com' }]";
    let tollgate = Tollgate::new(&format!("policy.presets = 'claude-code'\n{rule}"));
    let url = "https://api.anthropic.com/api/oauth/claude_cli/create_api_key";
    assert_eq!(tollgate.explain("POST", url).await["rule"], "claude-code/new-keys");
}

#[tokio::test]
async fn codex_on_a_login_reaches_its_settings_its_search_and_compaction() {
    let origin = Origin::new(Transport::Tls, async |_| ok("{}")).await;
    let login = "{ name = 'codex', env = 'LOGIN', secret.login = 'codex', host = 'chatgpt.com' }";
    let tollgate = Tollgate::new(&format!("policy.presets = 'codex'\ncredential = [{login}]"));
    Login::Codex.write(&tollgate, 1);
    let gate = tollgate.route("chatgpt.com:443", &origin).start().await;
    let (base, request) =
        ("https://chatgpt.com/backend-api", json!({ "model": "gpt-6.3-astra", "input": "Hi" }));

    for call in [
        get(&format!("{base}/wham/config/bundle")),
        post_json(&format!("{base}/codex/alpha/search"), &request),
        post_json(&format!("{base}/codex/responses/compact"), &request),
    ] {
        gate.agent.send(call.bearer(&gate.agent.env["LOGIN"])).await.assert_ok();
    }
    assert_usd(&gate.settled_run().await["spent_usd"], 0.0);
}
