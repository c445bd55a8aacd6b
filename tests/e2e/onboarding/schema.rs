use std::fs;

use serde_json::Value;

use crate::support::*;

/// The keys at which each config departs from the schema.
async fn faults(configs: &[String]) -> Vec<Vec<String>> {
    const VALIDATE: &str = "import json, tomllib; from jsonschema import Draft7Validator as Validator
schema, configs = json.load(open('input.json'))
Validator.check_schema(schema)
print(json.dumps([[fault.json_path for fault in Validator(schema).iter_errors(tomllib.loads(it))] for it in configs]))";
    let tollgate = Tollgate::new("");
    let schema: Value = tollgate.cli(&["schema"]).await.assert_success().json();
    fs::write(tollgate.path("work/input.json"), serde_json::to_vec(&(schema, configs)).unwrap()).unwrap();
    let python = tollgate.other_command(tool("config", "python"), &["-c", VALIDATE]);
    serde_json::from_value(Process::spawn(python).finish().await.assert_success().json()).unwrap()
}

#[tokio::test]
#[ignore = "needs Python's jsonschema"]
async fn every_preset_and_example_fits_the_schema() {
    let mut configs: Vec<_> =
        super::shipped_configs().iter().map(|path| fs::read_to_string(path).unwrap()).collect();
    configs.extend(crate::manual::pages().iter().flat_map(crate::manual::Page::configs));
    let found = configs.iter().zip(faults(&configs).await).filter(|(_, faults)| !faults.is_empty());
    assert_eq!(found.collect::<Vec<_>>(), []);
}

#[tokio::test]
#[ignore = "needs Python's jsonschema"]
async fn a_misspelt_key_or_word_does_not_fit() {
    let key =
        |secret| format!("credential = [{{ name = 'k', env = 'K', host = 'a.test', secret = {secret} }}]");
    let (configs, expected): (Vec<String>, Vec<_>) = [
        ("limitz = {}".into(), ["$"]),
        ("limits.budget_uds = 1".into(), ["$.limits"]),
        ("profile.ci.rule = [{ action = 'allow', hots = 'a.test' }]".into(), ["$.profile.ci.rule[0]"]),
        ("rule = [{ action = 'permit' }]".into(), ["$.rule[0].action"]),
        (key("{ aws = { role = 'arn:' } }"), ["$.credential[0].secret"]),
    ]
    .into_iter()
    .unzip();
    assert_eq!(faults(&configs).await, expected);
}
