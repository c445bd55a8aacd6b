//! Nothing that stands before or after a mutation hides it.

use serde_json::{Value, json};
use tollgate::tool::graphql::{PathKind, mutations, request_in};

pub fn check(input: &[u8]) {
    let Ok(document) = str::from_utf8(input) else { return };
    let alone = fields(document);
    assert!(alone.iter().flatten().all(|name| document.contains(name) && document.contains("mutation")));

    // After an unfinished document, such as `query`, the word `mutation` may be a name.
    let after = alone.is_some().then(|| format!("{document}\nmutation{{zz}}"));
    for joined in after.into_iter().chain([format!("mutation{{zz}}\n{document}")]) {
        let Some(found) = fields(&joined) else { continue };
        assert!(found.iter().any(|name| name == "zz"));
        assert!(alone.iter().flatten().all(|name| found.contains(name)));
    }
    assert!(request_in(input, "application/graphql", PathKind::Endpoint).is_some());
}

/// None if the document cannot be read, which makes it a mutation of unknown fields.
fn fields(document: &str) -> Option<Vec<String>> {
    let Some(call) = mutations("server", &json!({ "query": document })).pop() else {
        return Some(Vec::new());
    };
    assert_eq!(call.args["query"], document);
    Some(call.args["fields"].as_array()?.iter().filter_map(Value::as_str).map(str::to_owned).collect())
}
