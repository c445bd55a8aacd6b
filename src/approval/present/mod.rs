//! A held call, laid out for a person. The console, the terminal and Slack all show this.
//!
//! It is made from the stored request alone, and leaves nothing out: every header, argument and field is in one of
//! the parts. A body that cannot be laid out faithfully is shown as it is.

mod diff;
mod form;
pub mod heading;
mod json;
mod push;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::card::formatted;
use super::{Approval, HeldRequest};

/// The method of a held call that is a tool call and no request. Its URL is the tool's name.
pub const TOOL_METHOD: &str = "TOOL";
/// A larger body is shown as it is.
const MAX_LAID_OUT: usize = 4 << 20;
/// So is one with more fields.
const MAX_FIELDS: usize = 2000;
/// A longer value gets a part of its own.
const MAX_FIELD_VALUE: usize = 1000;

#[derive(Debug, Serialize, JsonSchema)]
pub struct Presentation {
    pub heading: String,
    /// Empty once the request is no longer kept.
    pub parts: Vec<Part>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Part {
    /// In Tollgate's words. All else in a part is the agent's.
    pub title: String,
    /// The arguments or the field that it shows.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub name: String,
    #[serde(flatten)]
    pub content: Content,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "kind", rename_all = "lowercase")]
pub enum Content {
    Script {
        text: String,
    },
    /// Each line starts with `+`, `-`, a space, or `@` for a header of a patch.
    Diff {
        text: String,
    },
    Fields {
        fields: Vec<(String, String)>,
    },
    Text {
        text: String,
    },
}

impl Presentation {
    pub fn of(approval: &Approval) -> Self {
        let summary = &approval.question.summary;
        match &approval.request {
            Some(request) => Self { heading: heading::above_parts(summary), parts: parts_of(request) },
            None => Self { heading: heading::short(summary), parts: Vec::new() },
        }
    }
}

impl Part {
    fn text(title: &str, name: &str, text: impl Into<String>) -> Self {
        Self { title: title.into(), name: name.into(), content: Content::Text { text: text.into() } }
    }

    /// None if there are no fields.
    fn fields(title: &str, fields: Vec<(String, String)>) -> Option<Self> {
        let part =
            |fields| Self { title: title.into(), name: String::new(), content: Content::Fields { fields } };
        (!fields.is_empty()).then(|| part(fields))
    }
}

/// The arguments of a tool call.
pub fn arguments(args: &Value) -> Vec<Part> {
    let as_text = |text: String| vec![Part::text("Arguments", "", text)];
    match args {
        Value::String(text) => as_text(text.clone()),
        _ => json::parts(&args.to_string(), "Arguments")
            .unwrap_or_else(|| as_text(formatted(&args.to_string()))),
    }
}

/// Where it goes comes first, and the headers last, since they seldom matter.
fn parts_of(request: &HeldRequest) -> Vec<Part> {
    let HeldRequest { method, url, headers, .. } = request;
    // An agent can send any method, but a request's URL always has a scheme.
    if method == TOOL_METHOD && !url.contains("://") {
        let tool = [("name".to_owned(), url.clone())].into_iter().chain(headers.iter().cloned());
        return body(request, "Arguments").into_iter().chain(Part::fields("Tool", tool.collect())).collect();
    }
    let mut parts = vec![Part::text("Request", "", format!("{method} {url}"))];
    let query = url.split_once('?').filter(|(_, query)| query.contains(['&', '%']));
    parts.extend(query.and_then(|(_, query)| form::url_encoded(query, "Query")).unwrap_or_default());
    parts.extend(body(request, "Body"));
    parts.extend(Part::fields("Headers", headers.clone()));
    parts
}

fn body(request: &HeldRequest, title: &'static str) -> Vec<Part> {
    let HeldRequest { body, body_is_base64, .. } = request;
    if body.is_empty() {
        return Vec::new();
    }
    let laid_out = (body.len() <= MAX_LAID_OUT).then(|| laid_out(request, title)).flatten();
    laid_out.filter(|parts| !parts.is_empty()).unwrap_or_else(|| match body_is_base64 {
        true => vec![Part::text("Body (binary, shown in base64)", "", body)],
        false if body.len() > MAX_LAID_OUT => vec![Part::text(title, "", body)],
        false => vec![Part::text(title, "", formatted(body))],
    })
}

fn laid_out(request: &HeldRequest, title: &'static str) -> Option<Vec<Part>> {
    let mut kinds = request.headers.iter().filter(|(name, _)| name == "content-type");
    let kind = match (kinds.next(), kinds.next()) {
        (kind, None) => kind.map_or("", |(_, kind)| kind),
        // Servers differ on which of them counts.
        _ => return None,
    };
    let (body, media_type) = (&request.body, kind.to_ascii_lowercase());
    if media_type.starts_with("multipart/") {
        form::multipart(request, kind)
    } else if request.body_is_base64 {
        None
    } else if media_type.starts_with(crate::policy::form::MEDIA_TYPE) && body.contains('=') {
        // The same bytes can be JSON to one server and a form to another.
        form::url_encoded(body, "Form").filter(|_| !body.trim_start().starts_with(['{', '[', '<']))
    } else {
        push::parts(request).or_else(|| json::parts(body, title))
    }
}

/// Collects short values as fields, and gives each longer one a part.
#[derive(Default)]
struct Layout {
    scripts: Vec<Part>,
    fields: Vec<(String, String)>,
    others: Vec<Part>,
}

impl Layout {
    fn add_text(&mut self, name: String, text: &str) {
        if text.contains('\n') || text.len() > MAX_FIELD_VALUE {
            self.others.push(Part::text("Text", &name, text));
        } else if text.is_empty() || text.trim() != text || text.starts_with('"') {
            self.fields.push((name, quoted(text)));
        } else {
            self.fields.push((name, text.to_owned()));
        }
    }

    fn is_overfull(&self) -> bool {
        self.scripts.len() + self.fields.len() + self.others.len() > MAX_FIELDS
    }

    /// A script comes before the fields, among which is the agent's own account of it.
    fn finish(self, title: &str) -> Option<Vec<Part>> {
        if self.is_overfull() {
            return None;
        }
        Some(self.scripts.into_iter().chain(Part::fields(title, self.fields)).chain(self.others).collect())
    }
}

fn quoted(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

/// Quoted unless it has only letters, digits and `also`, so that it cannot pass for a name and a value.
fn field_name(name: &str, also: &str) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || also.contains(c);
    if !name.is_empty() && name.chars().all(is_plain) { name.to_owned() } else { quoted(name) }
}
