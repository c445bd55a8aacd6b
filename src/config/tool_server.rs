//! `[[tool_server]]` and `[[reply_tool]]`: where tool calls are to be found.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::values::List;
use crate::matcher::pattern::{HostPattern, PathPattern};
use crate::matcher::scope::MethodName;

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ToolServer {
    /// What rules see as `tool.server`.
    pub name: String,
    #[serde(default)]
    pub protocol: Protocol,
    /// Empty for an MCP server that is started by `tollgate mcp`.
    #[serde(default)]
    pub host: List<HostPattern>,
    pub method: Option<List<MethodName>>,
    pub path: Option<List<PathPattern>>,
    pub tool: Option<NameAt>,
    pub args: Option<ArgsAt>,
    /// The credentials whose stand-ins `tollgate mcp` gives it.
    #[serde(default)]
    pub credentials: List<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Protocol {
    #[default]
    Http,
    Mcp,
    Graphql,
}

#[derive(Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum NameAt {
    /// A JSON pointer into the body.
    Json(String),
    /// Counted from 1, or from -1 for the last.
    Segment(i32),
    Query(String),
}

#[derive(Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ArgsAt {
    Json(String),
    /// All the fields of the query.
    Query,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, clap::ValueEnum, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ToolSource {
    Mcp,
    Http,
    Model,
    Provider,
}

impl ToolServer {
    /// Whether both find the same tool call in a request.
    pub fn reads_like(&self, other: &Self) -> bool {
        (&self.name, self.protocol, &self.tool, &self.args)
            == (&other.name, other.protocol, &other.tool, &other.args)
    }

    pub fn validate(&self) -> Result<(), &'static str> {
        let is_pointer = |pointer: &String| pointer.is_empty() || pointer.starts_with('/');
        if (self.protocol == Protocol::Http) != self.tool.is_some()
            || (self.args.is_some() && self.tool.is_none())
        {
            Err("give either `tool`, such as { json = \"/name\" }, or `protocol = \"mcp\"` or \"graphql\"")
        } else if self.host.is_empty() && (self.protocol != Protocol::Mcp || self.path.is_some()) {
            Err("it needs a `host`")
        } else if !self.host.is_empty() && !self.credentials.is_empty() {
            Err("`credentials` is for a server that `tollgate mcp` starts, which has no `host`")
        } else if matches!(&self.tool, Some(NameAt::Json(at)) if !is_pointer(at))
            || matches!(&self.args, Some(ArgsAt::Json(at)) if !is_pointer(at))
        {
            Err("a JSON pointer starts with `/`")
        } else if matches!(self.tool, Some(NameAt::Segment(0))) {
            Err("segments are counted from 1, or from -1 for the last")
        } else {
            Ok(())
        }
    }
}

/// Says that a part of a model's text is a tool call, for frameworks that execute it.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ReplyTool {
    pub name: String,
    /// A key, or a JSON pointer.
    pub json_field: Option<String>,
    /// The languages of fenced code blocks; `*` for any.
    pub fence: Option<List<String>>,
}

impl ReplyTool {
    pub fn validate(&self) -> Result<(), &'static str> {
        if self.json_field.is_some() == self.fence.is_some() {
            Err("give either `json_field` or `fence`")
        } else {
            Ok(())
        }
    }
}
