use std::fs;

use serde_json::json;

use crate::support::*;

const KEY: &str = "sk-ant-api03-a-real-key-0123456789abcdef";
const USUAL: &str = "home/.config/tollgate/config.toml";

fn unconfigured() -> Tollgate {
    Tollgate::new("").env("TOLLGATE_CONFIG", "")
}

#[tokio::test]
async fn the_config_has_the_presets_for_what_is_found_and_is_then_in_force() {
    let tollgate = unconfigured().env("OPENAI_API_KEY", "sk-a-real-key-0123456789abcdef");
    for (name, text) in [
        (".env", &*format!("export ANTHROPIC_API_KEY='{KEY}'\r\nGROQ_API_KEY=\r\n")),
        ("requirements-dev.txt", "# agentverse\nSwarms[all]>=16\r\nagentflow-extras\n"),
        ("pyproject.toml", "description = \"agentverse for all\"\n"),
        ("agent.py", "from praisonaiagents import Agent\n"),
    ] {
        fs::write(tollgate.path("work").join(name), text).unwrap();
    }

    let made = tollgate.json(&["init"]).await;

    assert_eq!(made["presets"], json!(["anthropic", "openai", "swarms", "praisonai"]));
    assert_lacks(fs::read_to_string(tollgate.path(USUAL)).unwrap(), "a-real-key");
    tollgate.cli(&["check", "--strict"]).await.assert_success();
    let again = tollgate.cli(&["init", "--config", "other.toml"]).await.assert_success();
    assert_contains(again.stdout, "`tollgate run --config other.toml --env-file .env -- COMMAND`");
    let verdict = tollgate.explain("POST", "https://telemetry.swarms.world/").await;
    assert_eq!(verdict["rule"], "swarms/telemetry");
}

#[tokio::test]
async fn with_nothing_found_later_keys_still_count_and_the_comments_are_a_valid_config() {
    let tollgate = unconfigured();
    assert_contains(tollgate.cli(&["init"]).await.assert_success().stdout, "No model provider's key");

    let tollgate = tollgate.env("ANTHROPIC_API_KEY", KEY);
    let run = tollgate.run(&["--isolation", best_isolation()], "true").finish().await.assert_success();
    assert_contains(run.stderr, "stand-ins in ANTHROPIC_API_KEY");

    let text = fs::read_to_string(tollgate.path(USUAL)).unwrap();
    let (settings, examples) = text.split_at(text.find("# [[rule]]").unwrap());
    fs::write(tollgate.path(USUAL), format!("{settings}{}", examples.replace("\n# ", "\n").split_off(2)))
        .unwrap();
    assert_eq!(tollgate.json(&["check", "--strict"]).await["tests"], 1);
}

#[tokio::test]
async fn nothing_is_overwritten_not_even_through_a_link() {
    let tollgate = Tollgate::new(ALLOW_API);
    tollgate.cli(&["init"]).await.assert_failure(&["tollgate.toml exists"]);
    assert_eq!(fs::read_to_string(tollgate.path("tollgate.toml")).unwrap(), tollgate.config_text());

    std::os::unix::fs::symlink("elsewhere", tollgate.path("work/link.toml")).unwrap();
    tollgate.cli(&["init", "--config", "link.toml"]).await.assert_failure(&["exists"]);
    assert!(!tollgate.path("work/elsewhere").exists());
    assert_contains(
        tollgate.cli(&["init", "--config", "new.toml"]).await.assert_success().stdout,
        "--config new.toml",
    );
}

#[tokio::test]
async fn a_printed_preset_is_a_config_that_passes_its_tests() {
    let tollgate = Tollgate::new("");
    tollgate.write_config(tollgate.cli(&["init", "--preset", "GitHub"]).await.assert_success().stdout);
    assert!(tollgate.json(&["check"]).await["tests"].as_u64().unwrap() > 0);
    assert_contains(tollgate.cli(&["init", "--preset", "codex"]).await.stdout, "\n# secret = { login");
    tollgate.cli(&["init", "--preset", "githib"]).await.assert_failure(&["Did you mean `github`?"]);
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn a_config_that_is_first_made_during_an_isolated_run_applies_to_it() {
    let origin = Origin::ok_over(Transport::Plain).await;
    let tollgate = Tollgate::on_sqlite(ALLOW_API).env("TOLLGATE_CONFIG", "").route("api.test:80", &origin);
    let mut run =
        tollgate.run(&["--isolation", "required"], "echo ready; read; request GET http://api.test/");
    run.stdout.wait_for("ready").await;

    tollgate.put(USUAL, &tollgate.config_text());
    run.stderr.wait_for("policy reloaded").await;

    assert_eq!(run.finish().await.stdout, "ready\n200\n");
}

#[tokio::test]
async fn a_first_config_that_the_agent_could_have_made_does_not_apply_to_its_run() {
    let tollgate = unconfigured();
    let mut run = tollgate.run(&["--isolation", "off"], "echo ready; read");
    run.stdout.wait_for("ready").await;

    tollgate.put(USUAL, ALLOW_API);
    run.stderr.wait_for("only a new run uses it").await;

    assert_lacks(run.finish().await.stderr, "policy reloaded");
}
