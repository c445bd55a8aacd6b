//! Holding a value against a schema of the OpenAPI document.

use std::collections::BTreeSet;

use serde_json::Value;

const NOTES: [&str; 4] = ["description", "default", "format", "title"];

/// Stricter than JSON Schema in two ways: a field that the schema leaves out fails, and so does a keyword that is
/// not known here.
pub fn check_schema(document: &Value, schema: &Value, value: &Value) -> Result<(), String> {
    let described = fields_described(document, schema, value)?;
    let mut names = value.as_object().into_iter().flatten().map(|(name, _)| name);
    match names.find(|name| !described.contains(*name)) {
        Some(name) => Err(format!("{name} is not documented, in {value}")),
        None => Ok(()),
    }
}

fn fields_described(document: &Value, schema: &Value, value: &Value) -> Result<BTreeSet<String>, String> {
    let fields = || value.as_object().into_iter().flatten();
    let items = || value.as_array().into_iter().flatten();
    let Some(keywords) = schema.as_object() else {
        assert!(schema.is_boolean(), "{schema} is no schema");
        let all = fields().map(|(name, _)| name.clone()).collect();
        return if schema == true { Ok(all) } else { Err(format!("{value} is not allowed")) };
    };
    let mut described = BTreeSet::new();
    for (keyword, given) in keywords {
        let list = || given.as_array().unwrap().iter();
        let fits = match keyword.as_str() {
            "$ref" => {
                let named = document.pointer(&given.as_str().unwrap()[1..]).unwrap();
                described.extend(fields_described(document, named, value)?);
                true
            }
            "oneOf" | "anyOf" => {
                let tried: Vec<_> = list().map(|option| fields_described(document, option, value)).collect();
                let fitting = tried.iter().flatten().count();
                if fitting == 0 {
                    return Err(format!("{tried:?}"));
                }
                described.extend(tried.into_iter().flatten().flatten());
                fitting == 1 || keyword == "anyOf"
            }
            "type" => types_of(value).iter().any(|name| given.to_string().contains(name)),
            "enum" => list().any(|option| option == value),
            "const" => given == value,
            "minimum" => value.as_f64().is_none_or(|number| number >= given.as_f64().unwrap()),
            "maximum" => value.as_f64().is_none_or(|number| number <= given.as_f64().unwrap()),
            "minItems" => items().count() as u64 >= given.as_u64().unwrap(),
            "maxItems" => items().count() as u64 <= given.as_u64().unwrap(),
            "required" => {
                !value.is_object() || list().all(|name| value.get(name.as_str().unwrap()).is_some())
            }
            "items" => items().try_for_each(|item| check_schema(document, given, item)).map(|()| true)?,
            "prefixItems" => list()
                .zip(items())
                .try_for_each(|(own, item)| check_schema(document, own, item))
                .map(|()| true)?,
            "properties" | "patternProperties" | "additionalProperties" => {
                for (name, field) in fields() {
                    let by_pattern =
                        schema["patternProperties"].get(r"^\d+$").filter(|_| name.parse::<u64>().is_ok());
                    let own =
                        schema["properties"].get(name).or(by_pattern).or(schema.get("additionalProperties"));
                    if let Some(own) = own.filter(|_| described.insert(name.clone())) {
                        check_schema(document, own, field).map_err(|why| format!("{name}: {why}"))?;
                    }
                }
                true
            }
            other if NOTES.contains(&other) => true,
            other => panic!("teach this check the keyword {other}"),
        };
        if !fits {
            return Err(format!("{value} does not fit {keyword}: {given}"));
        }
    }
    Ok(described)
}

fn types_of(value: &Value) -> &'static [&'static str] {
    match value {
        Value::Null => &["null"],
        Value::Bool(_) => &["boolean"],
        Value::Number(number) if number.is_f64() => &["number"],
        Value::Number(_) => &["integer", "number"],
        Value::String(_) => &["string"],
        Value::Array(_) => &["array"],
        Value::Object(_) => &["object"],
    }
}
