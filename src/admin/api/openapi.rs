//! The OpenAPI document, put together from the routes and the types of their handlers.

use http::StatusCode;
use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, SchemaGenerator};
use serde_json::{Map, Value, json};

use super::operation::Operation;

const ABOUT: &str = "A caller needs one of an operation's x-roles. One who is only a launcher sees only their own runs, \
                     grants and spend. In a request, `by` is the name for the record: it is taken only with the admin \
                     token, and is `admin` if left out. Any text in a reply may come from an agent, so show it only as text.";
const JSON: &str = "application/json";

/// A handler's argument or result, which adds what it reads or writes to its operation.
pub trait Describe {
    fn describe(description: &mut Description<'_>);
}

/// One operation in the document, while it is being written.
pub struct Description<'a> {
    operation: Value,
    /// A type can be read more leniently than it is written, so requests have schemas of their own, which are inlined.
    requests: &'a mut SchemaGenerator,
    replies: &'a mut SchemaGenerator,
}

pub fn document(operations: &[Operation]) -> Map<String, Value> {
    let settings =
        || SchemaSettings::draft2020_12().with(|it| it.definitions_path = "/components/schemas".into());
    let requests = &mut settings().for_deserialize().with(|it| it.inline_subschemas = true).into_generator();
    let replies = &mut settings().for_serialize().into_generator();
    let mut paths = json!({});
    for Operation { method, path, roles, id, summary, describe, .. } in operations {
        let operation = json!({"operationId": id, "summary": summary, "x-roles": roles});
        let mut description = Description { operation, requests, replies };
        describe(&mut description);
        if roles.is_empty() {
            description.secured_by(&[]);
        }
        // Authentication and the limits on a request can refuse it before any handler.
        description.operation["responses"]["default"] = json!({"$ref": "#/components/responses/Problem"});
        paths[path][method] = description.operation;
    }
    let problem = json!({JSON: {"schema": replies.subschema_for::<super::problem::Problem>()}});
    let session = json!({
        "type": "apiKey",
        "in": "header",
        "name": "Tollgate-Session",
        "description": "Good only together with the session's cookie.",
    });
    let components = json!({
        "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}, "session": session},
        "responses": {"Problem": {"description": "Why it was not done.", "content": problem}},
        "schemas": replies.take_definitions(true),
    });
    let parts = [
        ("openapi", json!("3.1.0")),
        ("info", json!({"title": "Tollgate admin API", "version": "1", "description": ABOUT})),
        ("security", json!([{"token": []}, {"session": []}])),
        ("paths", paths),
        ("components", components),
    ];
    parts.into_iter().map(|(name, part)| (name.to_owned(), part)).collect()
}

impl Description<'_> {
    pub fn path_parameter(&mut self, name: &str) {
        self.parameter(json!({"name": name, "in": "path", "required": true, "schema": {"type": "string"}}));
    }

    pub fn request_header(&mut self, name: &str, about: &str) {
        self.parameter(
            json!({"name": name, "in": "header", "description": about, "schema": {"type": "string"}}),
        );
    }

    /// Each field of `T` is a parameter.
    pub fn query<T: JsonSchema>(&mut self) {
        let whole = self.requests.subschema_for::<T>().to_value();
        for (name, schema) in whole["properties"].as_object().into_iter().flatten() {
            let is_required = whole["required"].as_array().is_some_and(|all| all.contains(&json!(name)));
            let mut parameter = json!({"name": name, "in": "query", "required": is_required});
            if let Some(about) = schema.get("description") {
                parameter["description"] = about.clone();
            }
            parameter["schema"] = without_null(schema.clone());
            self.parameter(parameter);
        }
    }

    pub fn body<T: JsonSchema>(&mut self, is_required: bool) {
        let content = json!({JSON: {"schema": self.requests.subschema_for::<T>()}});
        self.operation["requestBody"] = json!({"required": is_required, "content": content});
    }

    pub fn json_reply<T: JsonSchema>(&mut self, status: StatusCode) {
        self.reply_as::<T>(status, JSON);
    }

    pub fn reply_as<T: JsonSchema>(&mut self, status: StatusCode, media_type: &str) {
        let schema = self.replies.subschema_for::<T>();
        self.reply(status)["content"][media_type] = json!({"schema": schema});
    }

    pub fn empty_reply(&mut self, status: StatusCode) {
        self.reply(status);
    }

    /// Adds it to each reply that is described so far.
    pub fn reply_header(&mut self, name: &str) {
        for (_, reply) in self.operation["responses"].as_object_mut().into_iter().flatten() {
            reply["headers"][name] = json!({"schema": {"type": "string"}});
        }
    }

    /// In place of the document's security schemes.
    pub fn secured_by(&mut self, schemes: &[&str]) {
        self.operation["security"] = schemes.iter().map(|&scheme| json!({scheme: []})).collect();
    }

    fn reply(&mut self, status: StatusCode) -> &mut Value {
        let reply = &mut self.operation["responses"][status.as_str()];
        reply["description"] = status.canonical_reason().into();
        reply
    }

    fn parameter(&mut self, parameter: Value) {
        match &mut self.operation["parameters"] {
            Value::Array(all) => all.push(parameter),
            none => *none = json!([parameter]),
        }
    }
}

/// A query has no null: a parameter that is not set is left out.
fn without_null(mut schema: Value) -> Value {
    let Some(keywords) = schema.as_object_mut() else { return schema };
    keywords.retain(|keyword, value| keyword != "description" && !value.is_null());
    for (keyword, value) in keywords {
        let Value::Array(options) = value else { continue };
        options.retain(|option| !option.is_null() && option != "null" && option["type"] != "null");
        if let ("type", [only]) = (keyword.as_str(), options.as_slice()) {
            *value = only.clone();
        }
    }
    schema
}
