use http::{HeaderMap, Method, Uri};
use proptest::prelude::*;
use serde_json::{Value, json};

use super::action::{Progress, Request, RunFacts, ToolCall};
use super::*;
use crate::config::Config;
use crate::config::rule::Opened;
use crate::config::rule_index::RuleIndex;
use crate::config::values::List;

fn decide(
    config: &Config,
    profiles: &[&str],
    line: &str,
    body: Option<Value>,
    tool: Option<ToolCall>,
) -> Result<Decision, Undecided> {
    let (method, url) = line.split_once(' ').unwrap();
    let (method, url): (Method, Uri) = (method.parse().unwrap(), url.parse().unwrap());
    let (target, headers, json) = (Target::from_url(&url).unwrap(), HeaderMap::new(), body.map(Ok));
    let request = Request {
        method: &method,
        target: &target,
        path: url.path(),
        query: url.query(),
        headers: &headers,
        json: json.as_ref(),
        form: None,
        is_metered: false,
    };
    let run = RunFacts {
        profile: "default",
        owner: "me",
        is_contained: false,
        progress: Some(&Progress::default()),
    };
    let profiles: Vec<_> = profiles.iter().map(|name| config.profile(name).unwrap().clone()).collect();
    judge(&profiles, &Action { request, tool: tool.as_ref(), run })
}

fn verdict(config: &str, line: &str) -> Result<Verdict, Undecided> {
    decide(&Config::from_text(config).unwrap(), &["default"], line, None, None)
        .map(|decision| decision.verdict)
}

const GUARDED: &str = r#"rule = [
    { action = "deny", host = "a.test", path = "/admin/**" },
    { action = "deny", host = "a.test", when = "'force' in request.query && request.query.force == '1'" },
    { action = "allow", host = ["a.test", "b.test"] },
]"#;

#[test]
fn a_denied_path_stays_denied_in_every_spelling() {
    for path in ["/admin/x", "/%61dmin/x", "/ADMIN/x", "/admin"] {
        assert_eq!(verdict(GUARDED, &format!("GET https://a.test{path}")), Ok(Verdict::Deny), "{path}");
    }
    for path in [
        "/x/../admin/y",
        "//admin/x",
        "/admin;a/x",
        "/admin%2Fx",
        "/x/%2e%2e/admin/y",
        "/admin%252Fx",
        "/?force=1&force=0",
    ] {
        assert!(
            matches!(verdict(GUARDED, &format!("GET https://a.test{path}")), Err(Undecided::Ambiguous(_))),
            "{path}"
        );
        assert_eq!(verdict(GUARDED, &format!("GET https://b.test{path}")), Ok(Verdict::Allow), "{path}");
    }
    assert_eq!(verdict(GUARDED, "GET https://a.test/@scope%2Fname"), Ok(Verdict::Allow));
}

#[test]
fn a_body_is_asked_for_only_when_a_rule_reaches_it() {
    let text = r#"rule = [
        { action = "allow", host = "a.test", method = "get" },
        { action = "allow", host = "a.test", when = "request.json.amount <= 10" },
    ]"#;
    assert_eq!(verdict(text, "GET https://a.test/"), Ok(Verdict::Allow));
    assert_eq!(verdict(text, "POST https://a.test/"), Err(Undecided::NeedsBody));
    let config = Config::from_text(text).unwrap();
    let with =
        |body| decide(&config, &["default"], "POST https://a.test/", Some(body), None).unwrap().verdict;
    let bodies = [
        json!({"amount": 10}),
        json!({"amount": 9.5}),
        json!({"amount": 11}),
        json!({"amount": "1"}),
        json!({}),
    ];
    assert_eq!(
        bodies.map(with),
        [Verdict::Allow, Verdict::Allow, Verdict::Deny, Verdict::Deny, Verdict::Deny]
    );
}

#[test]
fn tool_calls_have_their_own_rules_and_defaults() {
    let text =
        r#"rule = [{ action = "ask", tool = "shell_*", when = '!args.command.matches("^(ls|pwd)$")' }]"#;
    let config = Config::from_text(text).unwrap();
    let with = |name: &str, source, args| {
        let tool = ToolCall::new(name, source, "", args);
        decide(&config, &["default"], "POST https://a.test/", None, Some(tool)).unwrap().verdict
    };
    assert_eq!(with("shell_run", ToolSource::Model, json!({"command": "ls"})), Verdict::Allow);
    assert_eq!(with("shell_run", ToolSource::Model, json!({"command": "rm x"})), Verdict::Ask);
    assert_eq!(with("shell_run", ToolSource::Model, json!({})), Verdict::Ask);
    assert_eq!(with("other", ToolSource::Mcp, json!({})), Verdict::Ask);
}

#[test]
fn a_child_gets_the_strictest_of_its_ancestors_and_profiles_inherit_safeguards() {
    let text = r#"
        rule = [{ action = "allow", host = "a.test" }, { action = "ask", method = "DELETE", always = true }]
        profile.wide.rule = [{ action = "allow", host = "*", internal = true }]"#;
    let config = Config::from_text(text).unwrap();
    let under = |profiles: &[&str], line| decide(&config, profiles, line, None, None).unwrap();
    assert_eq!(under(&["wide"], "GET https://b.test/").verdict, Verdict::Allow);
    assert_eq!(under(&["wide"], "DELETE https://b.test/").verdict, Verdict::Ask);
    assert_eq!(under(&["wide", "default"], "GET https://b.test/").verdict, Verdict::Deny);
    let private = "10.0.0.1".parse().unwrap();
    assert!(under(&["wide"], "GET https://a.test/").opens(private));
    assert!(!under(&["wide", "default"], "GET https://a.test/").opens(private));
}

proptest! {
    #![proptest_config(crate::seeded(200))]

    /// Checks the order of rules against the plainest statement of it. `holds`: 0 no, 1 yes, 2 cannot be told.
    #[test]
    fn doubt_and_safeguards_only_ever_tighten(rules in prop::collection::vec((0..3usize, 0..3usize, any::<bool>()), 0..7)) {
        const VERDICTS: [Verdict; 3] = [Verdict::Allow, Verdict::Ask, Verdict::Deny];
        let rules: Vec<_> = rules.into_iter().map(|(v, holds, always)| (VERDICTS[v], holds, always && v > 0)).collect();
        let mut text = String::from("policy.default = 'ask'\n");
        for (action, holds, always) in &rules {
            let when = ["false", "true", "request.query.absent == 'x'"][*holds];
            text += &format!("[[rule]]\naction = '{}'\nwhen = \"{when}\"\nalways = {always}\n", action.as_str());
        }
        let in_order = rules.iter().rev().filter(|rule| !rule.2).fold(Verdict::Ask, |later, &(action, holds, _)| {
            [later, action, later.max(action)][holds]
        });
        let expected = rules.iter().filter(|rule| rule.2 && rule.1 > 0).fold(in_order, |so_far, rule| so_far.max(rule.0));
        prop_assert_eq!(verdict(&text, "GET https://a.test/"), Ok(expected));
    }
}

proptest! {
    #![proptest_config(crate::seeded(300))]
    #[test]
    fn the_index_leaves_out_no_matching_rule(
        patterns in prop::collection::vec(r"([ab1*]{1,2}\.){0,3}[ab*]{1,2}", 1..30),
        host in r"([ab1]{1,2}\.){0,3}[ab]{1,2}",
    ) {
        let allowing = |host: &String| Arc::new(Rule::allowing(host.parse().unwrap(), Opened::Nothing));
        let (rules, target) = (Vec::from_iter(patterns.iter().map(allowing)), Target::parse(&host, true).unwrap());
        let matches = |place: &usize| matches_host(&rules[*place], &target);
        let found = RuleIndex::new(&rules, false).candidates(&target.host, None).into_iter().filter(matches);
        prop_assert!(found.eq((0..rules.len()).filter(matches)));
    }

    #[test]
    fn the_index_leaves_out_no_rule_that_nearly_matches_the_path(
        patterns in prop::collection::vec(prop::collection::vec(r"(/|\*\*)[aK\x{212a}Σ//**]{0,5}", 0..3), 1..30),
        paths in prop::collection::vec(r"/([aAkK///]{0,6}|[ak\x{212a}Σς//]{0,6})", 20),
    ) {
        let for_paths = |paths: &Vec<String>| Arc::new(Rule {
            path: Some(List(paths.iter().map(|path| path.parse().unwrap()).collect())),
            ..Rule::allowing("a.test".parse().unwrap(), Opened::Nothing)
        });
        let rules = Vec::from_iter(patterns.iter().map(for_paths));
        let index = RuleIndex::new(&rules, false);
        for path in paths {
            let matches = |place: &usize| {
                rules[*place].path.as_ref().unwrap().iter().any(|one| one.matches(&path) || one.nearly_matches(&path))
            };
            let found = index.candidates(&"a.test".parse().unwrap(), Some(&path)).into_iter().filter(matches);
            prop_assert!(found.eq((0..rules.len()).filter(matches)), "{path}");
        }
    }
}

#[test]
fn the_index_leaves_out_rules_for_other_paths() {
    let text = r#"rule = [
        { action = "deny", host = "a.test", path = "/v1/admin/**" },
        { action = "deny", path = "/**/secrets" },
        { action = "allow", host = "a.test", path = "/v1/**" },
    ]"#;
    let index = RuleIndex::new(&Config::from_text(text).unwrap().profile("default").unwrap().rules, false);
    let tried = |path| index.candidates(&"a.test".parse().unwrap(), path);
    assert_eq!(tried(Some("/v1/items")), [2]);
    assert_eq!(tried(Some("/v1/items/Secrets/")), [1, 2]);
    assert_eq!(tried(None), [0, 1, 2]);
}
