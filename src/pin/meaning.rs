//! Whether two definitions say the same. A pin is stored as it was listed, so those of earlier releases compare too.
//!
//! Only spelling is left out here. No text of the server's own is ever ignored, since a model reads all of it.

use serde_json::{Map, Value, json};

use super::DOCUMENT;
use crate::base::json::{parse_lenient, parse_unambiguous};

/// Keywords of JSON Schema whose value is a schema or a list of them, and those that name several.
#[rustfmt::skip]
const HOLD_SCHEMAS: [&str; 15] = [
    "items", "prefixItems", "additionalItems", "additionalProperties", "unevaluatedProperties", "propertyNames",
    "contains", "not", "if", "then", "else", "allOf", "anyOf", "oneOf", "contentSchema",
];
const NAME_SCHEMAS: [&str; 5] =
    ["properties", "patternProperties", "dependentSchemas", "$defs", "definitions"];
/// Their lists have no order, and servers often build them from a set.
const SETS: [&str; 6] = ["required", "enum", "type", "allOf", "anyOf", "oneOf"];
/// SDKs stamp a schema with the one that their version writes.
const DIALECTS: [&str; 3] = [
    "http://json-schema.org/draft-07/schema",
    "https://json-schema.org/draft/2019-09/schema",
    "https://json-schema.org/draft/2020-12/schema",
];

pub fn is_same(name: &str, one: &str, other: &str) -> bool {
    let meaning = |text: &str| {
        let is_tool = name != DOCUMENT;
        // A document goes to the agent as it came, so no repeated key may hide a part of it.
        let mut json =
            if is_tool { parse_lenient(text.as_bytes()) } else { parse_unambiguous(text.as_bytes()) }.ok()?;
        json.sort_all_objects();
        plain_numbers(&mut json);
        if let Some(tool) = json.as_object_mut().filter(|_| is_tool) {
            plain_tool(tool);
        }
        Some(json)
    };
    one == other || meaning(one).is_some_and(|one| Some(one) == meaning(other))
}

/// `1.0` is `1`.
fn plain_numbers(value: &mut Value) {
    const EXACT_UP_TO: f64 = (1u64 << 53) as f64;
    match value {
        Value::Number(number) => {
            if let Some(whole) = number.as_f64().filter(|it| it.fract() == 0.0 && it.abs() < EXACT_UP_TO) {
                *value = (whole as i64).into();
            }
        }
        Value::Array(items) => items.iter_mut().for_each(plain_numbers),
        Value::Object(members) => members.values_mut().for_each(plain_numbers),
        _ => {}
    }
}

fn plain_tool(tool: &mut Map<String, Value>) {
    for key in ["inputSchema", "outputSchema"] {
        tool.get_mut(key).into_iter().for_each(plain_schema);
    }
    if let Some(Value::Object(hints)) = tool.get_mut("annotations") {
        let defaults = json!({
            "title": null, "readOnlyHint": false, "destructiveHint": true, "idempotentHint": false, "openWorldHint": true,
        });
        drop_defaults(hints, &defaults);
    }
    if let Some(Value::Object(execution)) = tool.get_mut("execution") {
        drop_defaults(execution, &json!({"taskSupport": "forbidden"}));
    }
    let defaults = json!({"title": null, "description": "", "outputSchema": null, "annotations": {}, "execution": {}, "icons": []});
    drop_defaults(tool, &defaults);
}

fn plain_schema(schema: &mut Value) {
    let keywords = match schema {
        Value::Array(schemas) => return schemas.iter_mut().for_each(plain_schema),
        Value::Object(keywords) => keywords,
        _ => return,
    };
    for (keyword, value) in keywords.iter_mut() {
        let keyword = keyword.as_str();
        match value {
            Value::Object(named) if NAME_SCHEMAS.contains(&keyword) => {
                named.values_mut().for_each(plain_schema)
            }
            Value::String(_) if keyword == "type" => *value = Value::Array(vec![value.take()]),
            _ if HOLD_SCHEMAS.contains(&keyword) => plain_schema(value),
            _ => {}
        }
        if let Some(set) = value.as_array_mut().filter(|_| SETS.contains(&keyword)) {
            set.sort_by_cached_key(Value::to_string);
        }
    }
    let is_dialect =
        |value: &Value| value.as_str().is_some_and(|url| DIALECTS.contains(&url.trim_end_matches('#')));
    keywords.retain(|keyword, value| !(keyword == "$schema" && is_dialect(value)));
    drop_defaults(keywords, &json!({"required": [], "properties": {}, "description": ""}));
}

/// Drops each of these members that is null or has its default.
fn drop_defaults(members: &mut Map<String, Value>, defaults: &Value) {
    members.retain(|key, value| defaults.get(key).is_none_or(|default| !value.is_null() && value != default));
}
