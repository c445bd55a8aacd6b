//! Runs by id, owner, project, label, state and time.

use serde_json::{Value, json};

use crate::support::*;

/// Adds the ended runs `old_1` to `old_600`, one a minute from the start of 2020. Run N has spent N % 7 cents.
/// Every second is Ann's, every third is in /srv/shop, and every hundredth has two labels.
pub fn add_old_runs(tollgate: &Tollgate) {
    let bytes = if tollgate.postgres.is_some() { "BYTEA" } else { "BLOB" };
    tollgate.tamper(&format!(
        "WITH RECURSIVE numbers (n) AS (SELECT CAST(1 AS BIGINT) UNION ALL SELECT n + 1 FROM numbers WHERE n < 600)
         INSERT INTO runs (id, root, profile, owner, project, command, token_hash, sealed_keys, created_at, deadline,
                           ended_at, end_reason, budget_is_set, budget, spent)
         SELECT 'old_' || n, 'old_' || n, 'default', CASE WHEN n % 2 = 0 THEN 'ann' ELSE 'bob' END,
                CASE WHEN n % 3 = 0 THEN '/srv/shop' END, 'python', CAST('h' || n AS {bytes}), CAST('' AS {bytes}),
                1577836800000 + n * 60000, 1577923200000, 1577923200000, 'exited', 0, 5000000000, n % 7 * 10000000
         FROM numbers;
         INSERT INTO run_labels SELECT id, 'team', 'search' FROM runs WHERE id LIKE 'old%00';
         INSERT INTO run_labels SELECT id, 'ticket', 'T-' || id FROM runs WHERE id LIKE 'old%00'"
    ));
}

fn ids(runs: &Value) -> String {
    let ids = runs.as_array().unwrap().iter().map(|run| run["id"].as_str().unwrap());
    ids.map(|id| id.strip_prefix("old_").unwrap_or("new")).collect::<Vec<_>>().join(" ")
}

#[tokio::test]
async fn runs_are_filtered_sorted_and_paged_alike_by_the_api_and_the_command() {
    let mut gate = Tollgate::new("").start().await;
    let admin = gate.admin().await;
    let laptop =
        Tollgate::on_sqlite("").env("TOLLGATE_URL", &admin.url("")).env("TOLLGATE_TOKEN", &admin.token);
    add_old_runs(&gate);

    for (query, expected) in [
        ("limit=3", "new 600 599"),
        ("limit=2&offset=599", "2 1"),
        ("id=old_7", "7"),
        ("search=OLD_60", "600 60"),
        ("search=t-old_3", "300"),
        ("search=old_6_", ""),
        ("owner=bob&project=/srv/shop&limit=3", "597 591 585"),
        ("label=team=search&project=/srv/shop", "600 300"),
        ("label=team&label=ticket=T-old_200", "200"),
        ("label=team=ads", ""),
        ("state=active", "new"),
        ("state=ended&sort=oldest&limit=2", "1 2"),
        ("sort=spent&limit=2", "594 587"),
        ("since=2020-01-01T01:00:00Z&until=2020-01-01T01:02", "61 60"),
        ("until=2019-12-31T22:03:00-02:00", "2 1"),
        ("since=2020-01-02", "new"),
        ("since=1h", "new"),
    ] {
        assert_eq!(ids(&admin.get(&format!("/v1/runs?{query}")).await.json()), expected, "{query}");
        let flags: Vec<_> = query.split('&').map(|field| format!("--{field}")).collect();
        let args: Vec<_> = ["runs", "list"].into_iter().chain(flags.iter().map(String::as_str)).collect();
        assert_eq!(ids(&gate.json(&args).await), expected, "{query}");
        assert_eq!(ids(&laptop.json(&args).await), expected, "{query}");
    }
    let labelled = admin.get("/v1/runs?limit=600").await.json();
    assert_eq!(labelled[501]["labels"], json!({"team": "search", "ticket": "T-old_100"}));
    for query in ["state=over", "since=soon", "sort=id", "limit=-1", "colour=red"] {
        assert_eq!(admin.get(&format!("/v1/runs?{query}")).await.status, 400, "{query}");
    }
}

#[tokio::test]
async fn a_launcher_finds_only_their_own_runs() {
    let mut gate = Tollgate::new("").start().await;
    let ann = gate.admin().await.with_token("ann", "launcher").await;
    add_old_runs(&gate);

    for (query, expected) in [("limit=2", "600 598"), ("owner=bob", ""), ("id=old_7", ""), ("search=bob", "")]
    {
        assert_eq!(ids(&ann.get(&format!("/v1/runs?{query}")).await.json()), expected, "{query}");
    }
}
