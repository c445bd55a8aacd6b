//! A call to a declared tool server, whose config says where the name and the arguments are.

use serde_json::{Map, Value};

use super::call::{ToolCall, ToolSource};
use crate::base::json::{member, steps};
use crate::config::tool_server::{ArgsAt, NameAt, ToolServer};

pub fn needs_body(server: &ToolServer) -> bool {
    matches!(server.tool, Some(NameAt::Json(_))) || matches!(server.args, Some(ArgsAt::Json(_)))
}

/// `path` is decoded, and `body` is null where it is not needed.
pub fn call(server: &ToolServer, path: &str, query: Option<&str>, body: &Value) -> Result<ToolCall, String> {
    let query = || query_fields(query).map(Value::Object);
    let name = match &server.tool {
        Some(NameAt::Json(pointer)) => at(body, pointer).and_then(Value::as_str).map(str::to_owned),
        Some(NameAt::Query(field)) => query()?[field].as_str().map(str::to_owned),
        Some(NameAt::Segment(number)) => {
            let (mut segments, skip) =
                (path.split('/').filter(|segment| !segment.is_empty()), number.unsigned_abs() as usize);
            if *number > 0 { segments.nth(skip - 1) } else { segments.nth_back(skip.saturating_sub(1)) }
                .map(str::to_owned)
        }
        None => None,
    };
    let args = match &server.args {
        Some(ArgsAt::Json(pointer)) => at(body, pointer).cloned(),
        Some(ArgsAt::Query) => Some(query()?),
        None => None,
    };
    let name = name.ok_or("it has no tool name where the config says that it is")?;
    Ok(ToolCall::new(name, ToolSource::Http, &server.name, args.unwrap_or(Map::new().into())))
}

/// Follows a JSON pointer as a server would that reads keys in any letter case.
fn at<'a>(body: &'a Value, pointer: &str) -> Option<&'a Value> {
    steps(pointer).try_fold(body, |value, key| member(value, &key))
}

pub fn query_fields(query: Option<&str>) -> Result<Map<String, Value>, String> {
    let mut fields = Map::new();
    for (name, value) in form_urlencoded::parse(query.unwrap_or_default().as_bytes()) {
        if fields.insert(name.to_string(), value.into()).is_some() {
            return Err(format!("its query repeats {name:?}, and servers differ on which value counts"));
        }
    }
    Ok(fields)
}
