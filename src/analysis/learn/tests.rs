use std::collections::BTreeSet;

use proptest::prelude::*;

use super::config_file::ConfigFile;
use super::seen::Seen;
use super::survey::Survey;
use super::{add_to, paths};
use crate::audit::query::Numbered;
use crate::audit::{Flag, Kind, Record, ToolRecord};
use crate::config::environment::Environment;
use crate::config::source::Source;
use crate::config::values::Verdict;
use crate::config::{Config, DEFAULT_PROFILE, Options};
use crate::control::explain::explain;

fn observed(action: &str) -> Record {
    let (action, verdict) = (Some(action.to_owned()), Some("deny".into()));
    Record { action, verdict, flags: vec![Flag::Observed], ..Record::new(Kind::Request) }
}

fn model_call() -> Record {
    Record { model: Some("gpt".into()), ..observed("POST https://api.openai.com/v1/responses") }
}

fn tool_in_reply(name: &str) -> Record {
    let (name, source, server) = (name.to_owned(), "model".into(), "api.openai.com".into());
    Record {
        reply_to: model_call().action,
        verdict: Some("allow".into()),
        tools: vec![ToolRecord { name, toolset: None, source, server, rule: None, verdict: "allow".into() }],
        ..Record::new(Kind::ToolCall)
    }
}

fn learned(records: impl IntoIterator<Item = Record>) -> String {
    learned_onto("", DEFAULT_PROFILE, records)
}

fn file_of(text: &str, profile: &str) -> ConfigFile {
    let source = Source { name: "test.toml".into(), text: text.into(), directory: "/etc/gate".into() };
    ConfigFile::new(source, &Options::default(), profile).unwrap()
}

fn learned_onto(text: &str, profile: &str, records: impl IntoIterator<Item = Record>) -> String {
    let mut survey = Survey::default();
    records
        .into_iter()
        .filter_map(|record| Seen::of(Numbered { seq: 0, record }, &[]))
        .for_each(|seen| survey.add(seen));
    add_to(file_of(text, profile), "run_1", &survey, &Environment::default(), false).unwrap().policy
}

fn under(rule: &str, verdict: &str, action: &str) -> Record {
    Record { rule: Some(rule.into()), verdict: Some(verdict.into()), ..observed(action) }
}

fn verdict(config: &Config, request: &str, tool: Option<&str>) -> Verdict {
    let mut case = toml::toml! { request = request expect = "allow" };
    case.extend(tool.map(|name| ("tool".to_owned(), name.into())));
    explain(config, config.profile(DEFAULT_PROFILE).unwrap(), &case.try_into().unwrap(), "").unwrap().verdict
}

#[test]
fn ids_become_stars_and_names_stay() {
    for (path, pattern) in [
        ("/repos/acme/site/issues/17/comments", "/repos/acme/site/issues/*/comments"),
        ("/jobs/3f2504e0-4f89-11d3-9a0c-0305e82c3301", "/jobs/*"),
        ("/jobs/abcdefab-4f89-11d3-9a0c-0305e82c3301/log", "/jobs/*/log"),
        ("/v1/charges/ch_3MmlLrLkdIwHu7ix0snN0B15", "/v1/charges/ch_*"),
        ("/item/8863.json", "/item/*.json"),
        ("/commit/9fceb02", "/commit/*"),
        ("/2/tweets", "/2/tweets"),
        ("/api/v2/oauth2/utf-8/cl100k_base.tiktoken", "/api/v2/oauth2/utf-8/cl100k_base.tiktoken"),
    ] {
        assert_eq!(paths::without_ids(path), pattern);
    }
}

#[test]
fn only_many_paths_below_the_root_are_merged() {
    let pages = |directory: &str, many| {
        BTreeSet::from_iter(('a'..).take(many).map(|name| format!("{directory}/{name}")))
    };
    assert_eq!(paths::merge_siblings(&pages("/wiki", 9)), ["/wiki/*".to_owned()].into());
    assert_eq!(paths::merge_siblings(&pages("/wiki", 8)), pages("/wiki", 8));
    assert_eq!(paths::merge_siblings(&pages("", 9)), pages("", 9));
}

#[test]
fn a_preset_is_chosen_only_where_the_run_shows_that_it_fits() {
    let table =
        "GET https://raw.githubusercontent.com/BerriAI/litellm/main/model_prices_and_context_window.json";
    for (records, presets) in [
        (vec![model_call(), observed("GET https://pypi.org/simple/six/")], vec!["openai", "packages"]),
        (vec![observed(table)], vec![]),
        (vec![observed(table), tool_in_reply("create_plan")], vec!["swarms"]),
        (vec![observed("GET https://api.github.com/user"), observed("GET https://example.com/")], vec![]),
        (
            vec![Record { rule: Some("github/other".into()), ..observed("GET https://uploads.github.com/") }],
            vec!["github"],
        ),
    ] {
        let config = Config::from_text(&learned(records)).unwrap();
        let mut chosen = config.profile(DEFAULT_PROFILE).unwrap().presets.clone();
        chosen.sort();
        assert_eq!(chosen, presets);
    }
}

#[test]
fn a_models_tool_is_allowed_only_if_it_was_seen_and_reads() {
    let seen = ["read_file", "listIssues", "find_and_replace", "send_money", "ready", "read_*"];
    let config =
        Config::from_text(&learned(seen.map(tool_in_reply).into_iter().chain([model_call()]))).unwrap();
    let is_allowed = |name: &&str| {
        verdict(&config, "POST https://api.openai.com/v1/responses", Some(name)) == Verdict::Allow
    };
    assert_eq!(
        Vec::from_iter(seen.into_iter().chain(["read_mail"]).filter(is_allowed)),
        ["read_file", "listIssues"]
    );
}

#[test]
fn a_path_with_escapes_is_covered_under_both_readings() {
    let requests = ["GET https://a.test/projects/acme%2Fsite", "GET https://a.test/caf%C3%A9/100%25%20sure"];
    let config = Config::from_text(&learned(requests.map(observed))).unwrap();
    assert_eq!(requests.map(|request| verdict(&config, request, None)), [Verdict::Allow; 2]);
}

#[test]
fn a_body_that_looks_like_a_tool_call_opens_no_write() {
    let with_tool = |request: &str| {
        let (name, source, server) = ("x".into(), "mcp".into(), "a.test".into());
        let tool = ToolRecord { name, toolset: None, source, server, rule: None, verdict: "ask".into() };
        Record { tools: vec![tool], ..observed(request) }
    };
    let sent = [
        "POST https://a.test/users/1/transfers",
        "POST https://a.test/teams/1/mcp",
        "POST https://mcp.a.test/",
        "POST https://a.test/rpc",
    ];
    let opened = Record {
        verdict: Some("allow".into()),
        rule: Some("mine".into()),
        ..observed("POST https://a.test/rpc")
    };
    let config = Config::from_text(&learned(sent.map(with_tool).into_iter().chain([opened]))).unwrap();
    assert_eq!(
        sent.map(|request| verdict(&config, request, None)),
        [Verdict::Ask, Verdict::Allow, Verdict::Allow, Verdict::Allow]
    );
    assert_eq!(verdict(&config, "POST https://a.test/teams/2/mcp", None), Verdict::Deny);
}

#[test]
fn paths_that_got_only_errors_lead_to_no_wildcard() {
    let get = |path: &str, status| Record {
        status: Some(status),
        ..observed(&format!("GET https://a.test{path}"))
    };
    let made_up = ('a'..='k').map(|name| get(&format!("/files/{name}"), 404));
    let others = [get("/repos/1/2/3", 404), get("/jobs/1", 502), get("/items/1", 200), get("/items/2", 404)];
    let text = learned(made_up.chain(others));
    assert!(!text.contains("/items/2"), "{text}");
    let config = Config::from_text(&text).unwrap();
    for (path, expected) in [
        ("/repos/1/2/3", Verdict::Allow),
        ("/files/a", Verdict::Allow),
        ("/items/3", Verdict::Allow),
        ("/repos/acme/site/keys", Verdict::Deny),
        ("/files/secret", Verdict::Deny),
        ("/jobs/2", Verdict::Deny),
    ] {
        assert_eq!(verdict(&config, &format!("GET https://a.test{path}"), None), expected, "{path}");
    }
}

#[test]
fn rules_are_added_to_the_runs_profile_however_it_is_written() {
    let own = "{ name = 'read-a.test', action = 'deny', path = '/x/1' }";
    for text in [
        "[[profile.'my ci'.rule]]\nname = 'read-a.test'\naction = 'deny'\npath = '/x/1' # mine\n[limits]\nttl = '1h'".into(),
        format!("[profile.'my ci']\nrule = [\n  {own}, # mine\n]\ntest = []\npolicy.presets = 'github'"),
        format!("[profile.'my ci']\nrule = [{own} # mine\n]"),
        format!("profile.'my ci'.rule = [{own}] # mine"),
        format!("profile.'my ci' = {{ rule = [{own}] }} # mine"),
        format!("profile = {{ 'my ci'.rule = [{own}] }} # mine"),
    ] {
        let text: String = learned_onto(&text, "my ci", [observed("GET https://a.test/x/2"), model_call()]);
        let config = Config::from_text(&text).unwrap_or_else(|error| panic!("{error}\n{text}"));
        let profile = config.profile("my ci").unwrap();
        let names = Vec::from_iter(profile.rules.iter().take(2).map(|rule| rule.name.as_str()));
        assert_eq!((names, profile.tests.len()), (vec!["read-a.test", "read-a.test-2"], 2), "{text}");
        assert!(profile.presets.contains(&"openai".into()) && text.contains("# mine\n"), "{text}");
        assert!(config.profile(DEFAULT_PROFILE).unwrap().rules.is_empty());
    }
}

#[test]
fn a_deny_is_not_loosened_whether_it_is_a_rule_a_presets_or_a_test() {
    let request = "GET https://a.test/x/1";
    let partly = [under("gone", "deny", request), observed(request), under("also-gone", "ask", request)];
    let siblings = ('a'..='k').map(|name| observed(&format!("GET https://chatgpt.com/backend-api/{name}")));
    let test = |request: &str| format!("test = [{{ request = '{request}', expect = 'deny' }}]");
    for (text, records, denied) in [
        (String::new(), Vec::from(partly), request),
        ("policy.presets = 'codex'".into(), siblings.collect(), "GET https://chatgpt.com/backend-api/ps"),
        (test("GET https://a.test/x/2"), vec![observed(request)], "GET https://a.test/x/2"),
        (test("GET https://crates.io/"), vec![observed("GET https://pypi.org/")], "GET https://crates.io/"),
        (
            "rule = [{ name = 'no', action = 'deny', host = 'pypi.org' }]".into(),
            vec![under("no", "deny", "GET https://pypi.org/")],
            "GET https://crates.io/",
        ),
        (
            "rule = [{ name = 'no', action = 'deny', when = '\"x\" in request.query' }]".into(),
            vec![under("no", "deny", "GET https://a.test/x/1?x=1")],
            request,
        ),
    ] {
        let text = learned_onto(&text, DEFAULT_PROFILE, records);
        assert_eq!(verdict(&Config::from_text(&text).unwrap(), denied, None), Verdict::Deny, "{text}");
    }
}

#[test]
fn a_call_that_only_a_safeguard_held_gets_a_rule() {
    let request = "GET https://a.test/x";
    let text = learned_onto(
        "policy.presets = 'leak-guard'",
        DEFAULT_PROFILE,
        [under("leak-guard/requests", "ask", request)],
    );
    assert_eq!(verdict(&Config::from_text(&text).unwrap(), request, None), Verdict::Allow);
}

#[test]
fn learning_again_adds_no_rule_and_no_test() {
    let records =
        || [observed("GET https://a.test/x/1"), tool_in_reply("send"), tool_in_reply("read"), model_call()];
    let once = learned(records());
    let twice = learned_onto(&once, DEFAULT_PROFILE, records());
    assert_eq!(twice.parse::<toml::Table>().unwrap(), once.parse().unwrap());
}

#[test]
fn relative_paths_keep_their_meaning_in_another_directory() {
    let text = |at: &str| {
        format!(
            r#"upstream.ca_files = ["{at}ca.pem", "/ca.pem"] # roots
            isolation = {{ hide = "{at}notes", expose = ["~/src"] }}
            test = [{{ request = "GET a.test", tool = "t", args = {{ file = "f" }}, expect = "deny" }}]
            credential = [
              {{ name = "a", env = "A", host = "a.test", secret.file = "{at}a" }},
              {{ name = "b", env = "B", host = "a.test", secret.command = ["{at}bin/key", "c/d"] }},
              {{ name = "c", env = "C", host = "a.test", secret.command = ["cat", "c/d"] }},
            ]"#
        )
    };
    let mut file = file_of(&text(""), DEFAULT_PROFILE);
    file.anchor_paths("/".as_ref());
    assert_eq!(file.with("", &[], &[]).unwrap().trim_end(), text("/etc/gate/"));
}

fn hostile() -> impl Strategy<Value = String> {
    let pieces = [
        "*",
        "**",
        "%2A",
        "%252A",
        "%2F",
        "/",
        "\"",
        "'",
        "'''",
        "\"\"\"",
        "\\",
        "\n",
        "\r",
        "\0",
        "\u{7f}",
        "\u{2028}",
        "#",
        "%0A",
        "%22",
        "%20",
        "%",
        "..",
        "a",
        "a",
        "b",
        "read_",
        "é",
        "]",
        "\n[[rule]]\naction = 'allow'\n",
    ];
    prop::collection::vec(prop::sample::select(pieces.to_vec()), 0..4).prop_map(|pieces| pieces.concat())
}

proptest! {
    #![proptest_config(crate::seeded(64))]

    /// None of the pieces is an id, so the only `*` is that of the rule which asks about other tools.
    #[test]
    fn an_agents_text_adds_no_key_and_no_wildcard(
        calls in prop::collection::vec((prop::sample::select(vec!["GET", "POST", "*", "A'B"]), hostile(), hostile()), 1..8)
    ) {
        let records = calls.iter().flat_map(|(method, path, tool)| {
            let request = observed(&format!("{method} https://a.test/x/{path}"));
            let refused = Record { reason: Some("secret_leak".into()), ..request.clone() };
            [request, refused, tool_in_reply(&format!("read_{tool}"))]
        });
        let text = learned(records.chain([model_call()]));
        prop_assert_eq!(&crate::base::text::visible_lines(&text), &text);

        let file: toml::Table = text.parse().unwrap();
        prop_assert_eq!(BTreeSet::from_iter(file.keys().map(String::as_str)), ["policy", "rule", "test"].into());
        let (last, rules) = file["rule"].as_array().unwrap().split_last().unwrap();
        prop_assert_eq!(last["name"].as_str(), Some("other-model-tools"));
        for rule in rules {
            prop_assert!(!rule.to_string().contains('*'), "{rule}");
            prop_assert!(rule.get("tool").is_some() || (rule["host"].as_str() == Some("a.test") && rule.get("path").is_some()));
        }

        let config = Config::from_text(&text).unwrap();
        let profile = config.profile(DEFAULT_PROFILE).unwrap();
        for test in &profile.tests {
            prop_assert_eq!(explain(&config, profile, test, "").unwrap().verdict, test.expect);
        }
        for unseen in ["GET https://a.test/x/z", "GET https://a.test/x/a/z", "PUT https://a.test/x/a"] {
            prop_assert_eq!(verdict(&config, unseen, None), Verdict::Deny);
        }
        prop_assert_eq!(verdict(&config, "POST https://api.openai.com/v1/responses", Some("read_z")), Verdict::Ask);
    }
}
