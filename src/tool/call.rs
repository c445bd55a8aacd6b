//! A tool call: a name and arguments, whatever its source.

use serde::Serialize;
use serde_json::Value;

use crate::base::crypto::{Hash, hash};
use crate::base::json::canonical;
pub use crate::config::tool_server::ToolSource;

#[derive(Clone, Debug, Serialize)]
pub struct ToolCall {
    pub name: String,
    /// The group that a model's tool belongs to: Anthropic's toolset, or OpenAI's namespace.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub toolset: Option<String>,
    pub source: ToolSource,
    pub server: String,
    pub args: Value,
}

impl ToolCall {
    pub fn new(name: impl Into<String>, source: ToolSource, server: impl Into<String>, args: Value) -> Self {
        Self { name: name.into(), toolset: None, source, server: server.into(), args }
    }

    /// `TOOLSET.NAME` for a member of a toolset, since two toolsets may each have a tool of one name.
    pub fn full_name(&self) -> String {
        self.toolset.as_ref().map_or_else(|| self.name.clone(), |toolset| format!("{toolset}.{}", self.name))
    }

    /// The hash by which this call is recognised in a model's reply, if the model knows the tool as `name`.
    pub fn as_seen_in_reply(&self, name: &str) -> Hash {
        hash([b"in a reply", name.as_bytes(), canonical(&self.args).as_bytes()])
    }

    /// The hash by which an MCP call is recognised when it is resent with the server's `requestState`.
    pub fn as_continued(&self, state: &Value) -> Hash {
        let (args, state) = (canonical(&self.args), canonical(state));
        hash(["continued", &self.server, &self.name, &args, &state].map(str::as_bytes))
    }

    /// The names under which frameworks offer an MCP tool to a model.
    pub fn names_for_models(&self) -> Vec<String> {
        let Self { name, server, .. } = self;
        let prefixed = ["_", "__", "-", "."].map(|separator| format!("{server}{separator}{name}"));
        [name.clone(), format!("mcp__{server}__{name}")].into_iter().chain(prefixed).collect()
    }
}
