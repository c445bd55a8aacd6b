//! A policy of any size, in which only the last rule matches the benchmark's API.

use crate::payload::API_HOST;

pub const LAST: &str = "bench";

pub fn rules(count: usize) -> String {
    let others = (1..count).map(|n| format!("[[rule]]\nname = 'rule-{n}'\n{}\n\n", other(n)));
    let last = format!("[[rule]]\nname = '{LAST}'\naction = 'allow'\nhost = '{API_HOST}'\npath = '/v1/**'\n");
    others.chain([last]).collect()
}

/// Of twenty rules, two have a condition and four cover the API's own host.
fn other(n: usize) -> String {
    match n % 20 {
        0..=5 => format!("action = 'allow'\nhost = 'api.service{n}.test'"),
        6..=9 => format!("action = 'allow'\nhost = '*.cdn{n}.test'\nmethod = ['GET', 'HEAD']"),
        10..=12 => format!("action = 'allow'\nhost = 'git{n}.test'\npath = '/repos/*/issues/**'"),
        13 | 14 => format!("action = 'deny'\nhost = ['paste{n}.test', '*.paste{n}.test']"),
        15 => format!("action = 'deny'\nhost = '{API_HOST}'\npath = '/v1/admin{n}/**'"),
        16 => {
            format!("action = 'ask'\nhost = '{API_HOST}'\nmethod = 'POST'\npath = '/v1/teams{n}/*/members'")
        }
        17 => format!("action = 'deny'\nhost = '*.bench.test'\npath = '/**/secrets{n}'"),
        18 => format!(
            "action = 'allow'\nhost = '{API_HOST}'\npath = '/v1/refunds{n}'\nwhen = 'request.json.amount <= 50'"
        ),
        _ => format!("action = 'ask'\nhost = 'mail{n}.test'\nwhen = '\"untrusted\" in run.marks'"),
    }
}
