//! Evaluating a rule's `when` against an action.

use std::collections::HashMap;

use cel::Value;
use serde_json::Value as Json;

use super::action::Action;
use crate::matcher::condition::Condition;

/// Builds only the fields that the condition reads. A body that is not JSON is left out, so that
/// reading it fails, and a failure never loosens.
pub fn evaluate(condition: &Condition, action: &Action<'_>, path: &str) -> Result<bool, String> {
    evaluate_with(condition, action, path, None, |_| true)
}

/// What a condition sees of a script.
pub struct Shell<'a> {
    /// None if they are not known.
    pub commands: Option<&'a [Vec<String>]>,
    pub is_plain: bool,
    pub is_read_only: bool,
}

pub fn evaluate_on_script(
    condition: &Condition,
    action: &Action<'_>,
    path: &str,
    shell: &Shell<'_>,
) -> Result<bool, String> {
    evaluate_with(condition, action, path, Some(shell), |_| true)
}

/// Fails unless the known fields alone decide the result, as a false `a` does in `a && b`.
pub fn evaluate_partial(
    condition: &Condition,
    action: &Action<'_>,
    path: &str,
    is_known: impl Fn(&str) -> bool,
) -> Result<bool, String> {
    if condition.mentions("has(")
        && condition.fields().iter().any(|field| *field != "args" && !is_known(field))
    {
        return Err("`has` would take an unknown field for a missing one".into());
    }
    evaluate_with(condition, action, path, None, is_known)
}

fn evaluate_with(
    condition: &Condition,
    action: &Action<'_>,
    path: &str,
    shell: Option<&Shell<'_>>,
    is_known: impl Fn(&str) -> bool,
) -> Result<bool, String> {
    let body =
        action.request.json.and_then(|json| json.as_ref().ok()).filter(|_| condition.reads("request.json"));
    let args = action.tool.map(|tool| &tool.args).filter(|_| condition.reads("args"));
    if let Some(key) = body.into_iter().chain(args).find_map(|json| lookalike_key(condition, json)) {
        return Err(format!("the key {key:?} differs only in letter case from one that it reads"));
    }
    let form = action.request.form.filter(|_| condition.reads("request.form"));
    let doubt = form.and_then(|form| match form {
        Ok(form) => form.check(condition, action.request.query).err(),
        Err(why) => Some(format!("it reads the body as a form, but {why}")),
    });
    let is_known = |name: &str| is_known(name) && (name != "request.form" || doubt.is_none());
    // `has(request.form)` and a loop over `request` would take a form that is left out for one that is absent.
    if let Some(doubt) = doubt.as_ref().filter(|_| condition.form_fields().is_none()) {
        return Err(doubt.clone());
    }
    let mut roots: HashMap<&str, HashMap<&str, Value>> = HashMap::new();
    for name in condition.fields() {
        if let Some((root, field)) = name.split_once('.') {
            roots.entry(root).or_default().extend(
                is_known(name)
                    .then(|| field_value(name, action, path, shell))
                    .flatten()
                    .map(|value| (field, value)),
            );
        }
    }
    let mut variables: Vec<_> = roots.into_iter().map(|(root, fields)| (root, fields.into())).collect();
    variables.extend(
        action
            .tool
            .filter(|_| condition.reads("args") && is_known("args"))
            .map(|tool| ("args", from_json(&tool.args))),
    );

    let unreadable = action.request.json.and_then(|json| json.as_ref().err());
    match unreadable.filter(|_| condition.reads("request.json")) {
        Some(why) => condition.evaluate(variables).map_err(|_| format!("it reads the body, but {why}")),
        None => condition.evaluate(variables).map_err(|error| doubt.unwrap_or(error)),
    }
}

fn lookalike_key<'a>(condition: &Condition, json: &'a Json) -> Option<&'a str> {
    match json {
        Json::Array(items) => items.iter().find_map(|item| lookalike_key(condition, item)),
        Json::Object(fields) => fields.iter().find_map(|(key, value)| {
            condition.is_lookalike(key).then_some(key.as_str()).or_else(|| lookalike_key(condition, value))
        }),
        _ => None,
    }
}

fn field_value(name: &str, action: &Action<'_>, path: &str, shell: Option<&Shell<'_>>) -> Option<Value> {
    let Action { request, tool, run } = action;
    Some(match name {
        "request.method" => request.method.as_str().into(),
        "request.host" => request.target.host.as_str().into(),
        "request.port" => i64::from(request.target.port).into(),
        "request.path" => path.into(),
        "request.query" => {
            let pairs = form_urlencoded::parse(request.query.unwrap_or_default().as_bytes());
            joined(pairs.map(|(name, value)| (name.into_owned(), value.into_owned())), ",")
        }
        "request.headers" => {
            let pairs = request.headers.iter();
            joined(
                pairs.map(|(name, value)| {
                    (name.to_string(), String::from_utf8_lossy(value.as_bytes()).into())
                }),
                ", ",
            )
        }
        "request.json" => from_json(request.json?.as_ref().ok()?),
        "request.form" => request.form?.as_ref().ok()?.values().into(),
        "request.metered" => request.is_metered.into(),
        "tool.name" => tool.as_ref()?.name.as_str().into(),
        "tool.source" => cel::to_value(tool.as_ref()?.source).ok()?,
        "tool.server" => tool.as_ref()?.server.as_str().into(),
        "shell.commands" => shell?.commands?.iter().cloned().map(Value::from).collect::<Vec<_>>().into(),
        "shell.plain" => shell?.is_plain.into(),
        "shell.read_only" => shell?.is_read_only.into(),
        "run.profile" => run.profile.into(),
        "run.owner" => run.owner.into(),
        "run.contained" => run.is_contained.into(),
        "run.marks" => run.progress?.marks.keys().cloned().collect::<Vec<_>>().into(),
        "run.spent_usd" => run.progress?.spent.usd().into(),
        _ => return None,
    })
}

fn joined(pairs: impl Iterator<Item = (String, String)>, separator: &str) -> Value {
    let mut map = HashMap::<String, String>::new();
    for (name, value) in pairs {
        map.entry(name).and_modify(|all| all.extend([separator, &value])).or_insert(value);
    }
    map.into()
}

/// The name of a query field that the condition mentions and the request repeats with another value.
/// Servers disagree on whether the first or the last counts.
pub fn repeated_query_field(condition: &Condition, query: Option<&str>) -> Option<String> {
    let mut seen = HashMap::new();
    form_urlencoded::parse(query.filter(|_| condition.reads("request.query"))?.as_bytes())
        .find(|(name, value)| {
            *seen.entry(name.clone()).or_insert(value.clone()) != *value && condition.mentions(name)
        })
        .map(|(name, _)| name.into_owned())
}

/// Whole numbers become `int`, as they are written in a condition.
fn from_json(json: &Json) -> Value {
    match json {
        Json::Null => Value::Null,
        Json::Bool(value) => (*value).into(),
        Json::Number(number) => {
            number.as_i64().map_or_else(|| number.as_f64().unwrap_or(f64::NAN).into(), Value::Int)
        }
        Json::String(text) => text.as_str().into(),
        Json::Array(items) => items.iter().map(from_json).collect::<Vec<_>>().into(),
        Json::Object(map) => {
            map.iter().map(|(k, v)| (k.clone(), from_json(v))).collect::<HashMap<_, _>>().into()
        }
    }
}
