use tollgate::analysis::lint;
use tollgate::config::source::Source;
use tollgate::config::{Config, Options};

use crate::support::*;

async fn warnings(tollgate: &Tollgate, config: &str) -> Vec<String> {
    tollgate.write_config(config);
    serde_json::from_value(tollgate.cli(&["check", "--json"]).await.json()["warnings"].clone()).unwrap()
}

#[tokio::test]
async fn a_rule_is_reported_only_if_an_earlier_one_matches_all_that_it_does() {
    let tollgate = Tollgate::new("");
    for (first, later, is_dead) in [
        ("host = 'a.test'", "host = 'a.test', method = 'DELETE', path = '/x', when = 'true'", true),
        ("host = '*.a.test'", "host = ['x.a.test:443', '*.y.a.test']", true),
        ("method = '*'", "host = 'a.test'", true),
        ("host = 'a.test', path = '/a/**'", "host = 'a.test', path = ['/a/*/b', '/a/b/**']", true),
        ("host = 'a.test', path = '/**'", "host = 'a.test'", true),
        ("tool = 'shell_*'", "tool = 'shell_run*', host = 'a.test:81'", true),
        ("host = 'a.test', method = 'GET'", "host = 'a.test'", false),
        ("host = 'a.test'", "host = ['a.test', 'b.test']", false),
        ("host = 'a.test'", "host = 'a.test:8443'", false),
        ("host = '*.a.test'", "host = 'a.test'", false),
        ("host = '*.*.test'", "host = '*.test'", false),
        ("host = '10.*'", "host = '10.*.test'", false),
        ("method = '*'", "method = '*'", false),
        ("host = 'a.test', path = '/*'", "host = 'a.test', path = '/**'", false),
        ("host = 'a.test', path = '/*/*'", "host = 'a.test', path = '/**'", false),
        ("host = 'a.test', when = 'request.port == 80'", "host = 'a.test'", false),
        ("host = 'a.test'", "host = 'a.test', method = 'PUT', always = true", false),
        ("host = 'a.test'", "host = 'a.test', marks = 'private'", false),
        ("host = 'a.test'", "host = 'a.test', tool = '*'", false),
    ] {
        let config =
            format!("rule = [\n{{ action = 'allow', {first} }},\n{{ action = 'deny', {later} }},\n]");
        let found = warnings(&tollgate, &config).await;
        assert_eq!(found.len(), usize::from(is_dead), "{config}\n{found:?}");
        let expected = r#"tollgate.toml:3:1: rule "rule-2" can never match: the rule "rule-1""#;
        found.iter().for_each(|warning| assert_contains(warning, expected));
    }
}

#[tokio::test]
async fn likely_mistakes_are_named_and_their_harmless_neighbours_are_not() {
    let tollgate = Tollgate::new("");
    let rule = |fields: &str| format!("rule = [{{ action = 'allow', {fields} }}]");
    let key = |host: &str| {
        format!("profile.ci.credential = [{{ name = 'k', env = 'K', secret.env = 'K', host = '{host}' }}]")
    };
    let metered =
        |host: &str, rule: String| format!("meter = [{{ host = '{host}', api = 'openai' }}]\n{rule}");
    for (config, expected) in [
        (rule("host = []"), "`host` is an empty list"),
        (rule("method = 'ANY'"), "the method ANY"),
        (rule("path = '/v1//x'"), "an empty segment"),
        (key("*"), "very wide scope"),
        (key("*.com"), "very wide scope"),
        (key("*github.com"), "very wide scope"),
        (key("api.github.*"), "very wide scope"),
        (key("*.openai.azure.com:*"), "very wide scope"),
        (key("*.github.com"), ""),
        (key("10.0.*"), ""),
        (key("*.internal"), ""),
        (rule("host = 'api.cerebras.ai'"), "is not metered"),
        (rule("host = 'llm.test', path = '/v1/chat/completions'"), ""),
        (metered("llm.test", rule("host = 'llm.test:8000'")), "is not metered"),
        (rule("host = 'api.openai.com', price_usd = 0"), "every endpoint of api.openai.com"),
        (rule("host = '*', price_usd = 0.01"), "every endpoint of api.openai.com"),
        (metered("api.cerebras.ai", rule("host = 'api.cerebras.ai'")), ""),
        (rule("host = 'api.cerebras.ai', method = 'GET'"), ""),
        (rule("host = 'api.openai.com', path = '/v1/images/*', price_usd = 0.04"), ""),
        (rule("host = ['api.openai.com', 'sheets.googleapis.com', 'app.modal.run']"), ""),
        // To override a preset is no mistake.
        (format!("policy.presets = 'openai'\n{}", rule("host = '*'")), ""),
    ] {
        let found = warnings(&tollgate, &config).await;
        assert_eq!(found.len(), usize::from(!expected.is_empty()), "{config}\n{found:?}");
        assert_contains(found.concat(), expected);
    }
}

#[tokio::test]
async fn a_failed_test_fails_the_check_and_a_warning_does_if_it_is_strict() {
    let warned = Tollgate::new("rule = [{ action = 'deny', host = [] }]");
    assert_contains(warned.cli(&["check"]).await.assert_success().stdout, "1 warning");
    assert_eq!(warned.cli(&["check", "--strict", "--json"]).await.assert_code(1).json()["ok"], false);

    let failing = Tollgate::new("test = [{ request = 'GET https://a.test/', expect = 'allow' }]");
    assert_contains(failing.cli(&["check"]).await.assert_code(1).stdout, "failed: GET https://a.test/");
    Tollgate::new(ALLOW_API).cli(&["check", "--strict"]).await.assert_success();
}

#[tokio::test]
async fn no_preset_or_example_gets_a_warning() {
    let tollgate = Tollgate::new("").env("AZURE_OPENAI_ENDPOINT", "https://acme.openai.azure.com/");
    for path in super::shipped_configs() {
        let found = if path.parent().unwrap().ends_with("presets") {
            let name = path.file_stem().unwrap().to_str().unwrap();
            warnings(&tollgate, &tollgate.cli(&["init", "--preset", name]).await.assert_success().stdout)
                .await
        } else {
            // `check` would also want the files that a deployment mounts.
            let source = Source::read(&path).unwrap();
            lint::warnings(&source, &Config::parse(&source, &Options::default()).unwrap()).unwrap()
        };
        assert_eq!(found, [""; 0], "{}", path.display());
    }
}

#[tokio::test]
async fn the_store_key_must_be_usable_unless_it_is_in_a_variable() {
    let tollgate = Tollgate::on_sqlite("store.key.file = 'my.key'");
    tollgate.cli(&["check"]).await.assert_failure(&["`store.key`", "cannot read", "my.key"]);
    std::fs::write(tollgate.path("my.key"), "short").unwrap();
    tollgate.cli(&["check"]).await.assert_failure(&["needs at least 32"]);
    std::fs::write(tollgate.path("my.key"), "0123456789abcdef".repeat(2)).unwrap();
    tollgate.cli(&["check"]).await.assert_success();

    Tollgate::on_sqlite("store.key.command = 'true'")
        .cli(&["check"])
        .await
        .assert_failure(&["`env` or `file`"]);
    Tollgate::on_sqlite("store.key.env = 'NOT_SET_HERE'").cli(&["check"]).await.assert_success();
}

#[tokio::test]
async fn a_failed_check_fails_even_if_nobody_reads_its_output() {
    let tollgate = Tollgate::new("test = [{ request = 'GET https://a.test/', expect = 'allow' }]");
    // A named pipe whose only reader has gone.
    let script = format!(
        "mkfifo unread; exec 3<>unread 4>unread 3<&-; '{}' check >&4 || echo $?",
        tollgate.binary.display()
    );

    assert_eq!(tollgate.outside(&script).await, "1\n");
}

#[tokio::test]
async fn a_safeguard_on_some_scripts_does_not_overrule_a_rule_on_all() {
    let tollgate = Tollgate::new(
        "rule = [
            { action = 'ask', always = true, tool = 'Bash', when = '!shell.read_only' },
            { action = 'allow', tool = 'Bash' },
        ]",
    );

    assert_lacks(tollgate.cli(&["check"]).await.assert_success().stdout, "has no effect");
}
