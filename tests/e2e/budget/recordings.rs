//! Real exchanges, replayed through the proxy. Run with `--ignored --nocapture` to see the figures.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::*;

#[derive(serde::Deserialize)]
struct Exchange {
    id: String,
    url: String,
    request: Value,
    content_type: String,
    reply: String,
    usd: f64,
    usd_is: String,
}

const CONFIG: &str = "limits.budget_usd = 10000
    rule = [{ action = 'allow', tool = '*' }, { action = 'allow', host = '*', reserve_usd = 1 }]";

#[tokio::test]
#[ignore = "needs ../shared/recordings"]
async fn recordings_cost_what_they_should_and_no_more_than_was_reserved() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../shared/recordings/exchanges.jsonl");
    let lines = std::fs::read_to_string(path).unwrap();
    let rows: Arc<Vec<Exchange>> =
        Arc::new(lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect());
    let served = rows.clone();
    let origin = Origin::new(Transport::Tls, move |seen: Seen| {
        let row = &served[seen.header("x-row").unwrap().parse::<usize>().unwrap()];
        std::future::ready(respond(200, &[("content-type", &row.content_type)], full(row.reply.clone())))
    })
    .await;
    let hosts: BTreeSet<_> = rows.iter().map(|row| row.url.split('/').nth(2).unwrap()).collect();
    let route = |tollgate: Tollgate, host: &&str| tollgate.route(&format!("{host}:443"), &origin);
    let gate = hosts.iter().fold(Tollgate::new(CONFIG), route).start().await;

    for (index, row) in rows.iter().enumerate() {
        let reply =
            gate.agent.send(post_json(&row.url, &row.request).header("x-row", &index.to_string())).await;
        assert_eq!(reply.status, 200, "{}: {reply:?}", row.id);
    }

    let records = gate.audited_requests(rows.len()).await;
    assert_eq!(records.len(), rows.len());
    let (mut exact, mut close, mut bounded) = (0, 0, 0);
    for (row, record) in rows.iter().zip(&records) {
        let cost = usd(&record["cost_usd"]);
        assert!(!has_flag(record, "estimated"), "{}: {record}", row.id);
        if row.usd_is == "exact" {
            exact += 1;
            if (cost - row.usd).abs() <= row.usd * 0.01 {
                close += 1;
            } else {
                println!("differs: {}: ${cost} against ${}", row.id, row.usd);
            }
        } else {
            assert!(cost >= row.usd * 0.99, "{}: {record}", row.id);
        }
        if !has_flag(record, "unbounded") {
            bounded += 1;
            assert!(cost <= usd(&record["reserved_usd"]), "{}: {record}", row.id);
        }
    }
    println!(
        "{} replayed; {close} of {exact} exact ones within 1%; {bounded} bounded, none over",
        rows.len()
    );
    assert!(close * 100 >= exact * 97);
}
