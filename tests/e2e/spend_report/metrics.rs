//! Metrics by model and profile, and the dashboard that draws them.

use std::collections::{BTreeMap, BTreeSet};

use regex::Regex;

use super::*;

async fn scrape(gate: &mut Gateway) -> String {
    gate.admin().await.send(get("http://scraper.test/metrics")).await.assert_ok().text()
}

#[tokio::test]
async fn metrics_are_by_listed_model_and_root_profile() {
    let Books { mut gate, _origin, .. } = Books::new().await;
    for name in ["gpt-4o-mini", "gpt-4o-mini-2024-07-18", "GPT-4o-mini-private-words"] {
        ask(&gate.agent, Api::Chat, name).await;
    }
    ask_on_subscription(&gate.agent, "claude-haiku-4-5-private-words").await;
    gate.audited_requests(12).await;

    let text = scrape(&mut gate).await;

    for line in [
        r#"model_calls_total{model="big",profile="default"} 3"#,
        r#"model_spent_usd_total{model="big",profile="default"} 0.00468"#,
        r#"model_notional_usd_total{model="big",profile="default"} 0.00234"#,
        r#"model_spent_usd_total{model="big",profile="ci"} 0.00234"#,
        r#"model_calls_total{model="small",profile="default"} 1"#,
        r#"model_spent_usd_total{model="none",profile="ci"} 0.25"#,
        r#"model_tokens_total{model="big",profile="ci",kind="input"} 200"#,
        r#"model_tokens_total{model="big",profile="ci",kind="cache_read"} 800"#,
        r#"model_tokens_total{model="big",profile="ci",kind="output"} 100"#,
        r#"model_calls_total{model="gpt-4o-mini",profile="default"} 2"#,
        r#"model_calls_total{model="claude-haiku-4-5",profile="default"} 1"#,
        r#"model_calls_total{model="unlisted",profile="default"} 1"#,
    ] {
        assert_contains(&text, &format!("\ntollgate_{line}\n"));
    }
    ["private", "kim", "run_"].iter().for_each(|part| assert_lacks(&text, part));
}

#[tokio::test]
async fn the_dashboard_names_only_metrics_labels_and_values_that_are_exported() {
    let Books { mut gate, _origin, .. } = Books::new().await;
    let scraped = scrape(&mut gate).await;
    let pattern = |text| Regex::new(text).unwrap();
    let (series, matcher) =
        (pattern(r"(tollgate_\w+)(?:\{([^}]*)\})?"), pattern(r#"(\w+)(=~|!=|=)"([^"]*)""#));
    let grouping = pattern(r"by \((\w+)\)|\{\{(\w+)\}\}|, (\w+)\)$");
    let mut exported = BTreeMap::<_, BTreeSet<_>>::new();
    for line in scraped.lines().filter(|line| !line.starts_with('#')) {
        let labels = matcher.captures_iter(line).map(|found| (found[1].to_owned(), found[3].to_owned()));
        exported.entry(series.captures(line).unwrap()[1].to_owned()).or_default().extend(labels);
    }

    let file = std::fs::read_to_string(checkout().join("config/grafana/dashboard.json")).unwrap();
    let dashboard: Value = serde_json::from_str(&file).unwrap();
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let panels = dashboard["panels"].as_array().unwrap();
    let targets = panels.iter().flat_map(|panel| panel["targets"].as_array().unwrap());
    let variables = dashboard["templating"]["list"].as_array().unwrap();
    let queries = (targets.map(|target| text(&target["legendFormat"]) + " " + &text(&target["expr"])))
        .chain(variables.iter().filter(|it| it["type"] == "query").map(|it| text(&it["query"])));
    let mut drawn = BTreeSet::new();
    for query in queries {
        assert!(series.is_match(&query), "{query}");
        for found in series.captures_iter(&query) {
            let labels = exported.get(&found[1]).unwrap_or_else(|| panic!("{} is not exported", &found[1]));
            let has = |name: &str| labels.iter().any(|(label, _)| label == name);
            for wanted in matcher.captures_iter(found.get(2).map_or("", |inner| inner.as_str())) {
                let is_known = match wanted[3].strip_prefix('$') {
                    Some(variable) => has(&wanted[1]) && variables.iter().any(|it| it["name"] == variable),
                    None => labels.contains(&(wanted[1].to_owned(), wanted[3].to_owned())),
                };
                assert!(is_known, "{} in {query}", &wanted[0]);
            }
            for name in grouping.captures_iter(&query).filter_map(|it| it.iter().skip(1).flatten().next()) {
                assert!(has(name.as_str()), "{} in {query}", name.as_str());
            }
            drawn.insert(found[1].to_owned());
        }
    }
    let by_model = exported.keys().filter(|name| name.starts_with("tollgate_model_"));
    assert_eq!(by_model.filter(|name| drawn.contains(*name)).count(), 4);
}
