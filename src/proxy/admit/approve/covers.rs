//! The kinds that a call is of, for grants. Some need a look at its body.

use crate::approval::cover::{self, Cover, MAX_COVERS};
use crate::base::refusal::Refusal;
use crate::proxy::admit::call::Carrier;
use crate::proxy::admit::candidate::Round;
use crate::proxy::body::size_of_arguments;
use crate::tool::call::{ToolCall, ToolSource};
use crate::tool::git_pack;

/// Each list is empty where the action can be approved only once.
#[derive(Default)]
pub struct Covers {
    request: Vec<Cover>,
    /// In the order of the call's tools.
    tools: Vec<Vec<Cover>>,
    /// Whether it is a push that is not shown to only add commits.
    pub may_rewrite: bool,
}

impl Covers {
    pub(super) async fn of(Round { call, exchange, .. }: &mut Round<'_>) -> Result<Self, Refusal> {
        if call.protocol.is_unread() {
            return Ok(Self { request: Vec::from_iter(cover::connection(&call.target)), ..Self::default() });
        }
        let mut rewritten = Vec::new();
        if matches!(call.carrier, Carrier::Push) && call.tools.iter().any(moves_a_ref) {
            let (start, is_whole) = call.read_start(git_pack::MAX_READ).await?;
            let reading = || git_pack::rewritten(&start, is_whole);
            match call.body.compute_charged(2 * git_pack::MAX_UNPACKED, reading).await? {
                Some(refs) => rewritten = refs,
                None => return Ok(Self::default()),
            }
        }
        let mut kinds = call.head.headers.get_all(http::header::CONTENT_TYPE).iter();
        if kinds.any(|kind| {
            String::from_utf8_lossy(kind.as_bytes()).to_lowercase().contains("x-www-form-urlencoded")
        }) {
            let form = call.read_body("to see whether it names another method").await?;
            let overrides = || form_urlencoded::parse(&form).any(|(name, _)| name.trim() == "_method");
            if exchange.compute(form.len(), overrides).await {
                return Ok(Self::default());
            }
        }
        let of_tools =
            || call.tools.iter().map(|tool| cover::tool(tool, &rewritten).unwrap_or_default()).collect();
        let tools: Vec<Vec<Cover>> = exchange.compute(size_of_arguments(&call.tools), of_tools).await;
        let own = cover::request(&cover::Request {
            head: &call.head,
            target: &call.target,
            path_and_query: &exchange.mask(call.path_and_query()),
            has_body: !call.body.is_empty(),
            is_websocket: call.upgrade.is_some(),
            is_mcp: call.mcp().is_some(),
        });
        // A request that carries a push, a mutation or an MCP call does what that does, whatever its path.
        let mut request = Vec::from_iter(own);
        for (tool, covers) in call.tools.iter().zip(&tools) {
            if request.is_empty() || tool.source == ToolSource::Provider {
                continue;
            }
            if covers.is_empty() { request.clear() } else { request.extend(covers.iter().cloned()) }
        }
        Ok(Self { request, tools, may_rewrite: !rewritten.is_empty() })
    }

    /// Those of the request, or of the tool call at this index.
    pub fn of_action(&self, tool: Option<usize>) -> Vec<Cover> {
        let covers = tool.map_or(Some(&self.request), |index| self.tools.get(index));
        covers.filter(|covers| covers.len() <= MAX_COVERS).cloned().unwrap_or_default()
    }
}

fn moves_a_ref(push: &ToolCall) -> bool {
    let is_id = |id: &serde_json::Value| id.as_str().is_some_and(|id| id.bytes().any(|digit| digit != b'0'));
    push.args["updates"]
        .as_array()
        .into_iter()
        .flatten()
        .any(|update| is_id(&update["old"]) && is_id(&update["new"]))
}
