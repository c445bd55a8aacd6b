//! Screening a server's messages: tool lists against their pins and the policy, and sampling against the policy.

use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::approval::hold;
use crate::base::json::sorted;
use crate::base::refusal::{Reason, Refusal};
use crate::pin::{self, Sighting};
use crate::proxy::call::Call;
use crate::proxy::exchange::Exchange;
use crate::proxy::refusal;
use crate::proxy::tool_gate::ToolGate;
use crate::tool::call::ToolCall;
use crate::tool::mcp::error_result;
use crate::tool::mcp_server::{self, FromServer};

pub struct Screen {
    pub(super) tools: ToolGate,
    pub(super) server: String,
    /// False for a stream that has yet to show whether it is MCP.
    pub(super) is_mcp: bool,
    is_stdio: bool,
    /// The call that this answers, and the approval that released it.
    approved: Option<(ToolCall, String)>,
}

impl Screen {
    /// None if the reply to this call cannot be MCP. Any GET might open a legacy stream.
    pub fn for_reply_to(exchange: &Exchange, call: &Call) -> Option<Self> {
        let message = call.carried.mcp();
        let wants_events = || {
            call.head
                .headers
                .get(http::header::ACCEPT)
                .is_some_and(|accept| memchr::memmem::find(accept.as_bytes(), b"text/event-stream").is_some())
        };
        if message.is_none() && !(call.head.method == http::Method::GET && wants_events()) {
            return None;
        }
        let only_call = call.carried.tools.first().filter(|_| call.carried.tools.len() == 1);
        Some(Self {
            tools: ToolGate::new(exchange, call),
            server: message.map_or_else(
                || exchange.mask(&super::directory::endpoint(call)),
                |message| message.server.clone(),
            ),
            is_mcp: message.is_some(),
            is_stdio: message.is_some_and(|message| message.is_stdio),
            approved: only_call.cloned().zip(exchange.record.approval.clone()),
        })
    }

    /// What the client gets instead of this message or batch, if anything differs.
    pub async fn screen(&self, text: &[u8]) -> Result<Option<String>, Refusal> {
        let unreadable = |why: String| {
            Reason::UpstreamFailed.because(format!("A message from {} cannot be read: {why}.", self.server))
        };
        let Some(messages) = self.tools.turn(text.len()).await.run(|| mcp_server::split(text)) else {
            // A client's parser may take what this one does not, such as NaN.
            let could_be_json =
                matches!(text.trim_ascii_start().first(), Some(b'{' | b'[' | 0 | 0xef | 0xfe | 0xff));
            let why = format!("it is not valid JSON, or a batch of more than {}", mcp_server::MAX_BATCH);
            return if could_be_json { Err(unreadable(why)) } else { Ok(None) };
        };
        let (mut screened, mut differs) = (Vec::new(), false);
        for message in messages {
            let kind = self.tools.turn(message.get().len()).await.run(|| mcp_server::classify(message));
            let instead = self.screen_one(kind.map_err(unreadable)?).await?;
            differs |= instead.is_some();
            screened.push(instead.map_or_else(|| RawValue::get(message).to_owned(), |json| json.to_string()));
        }
        let is_batch = text.iter().find(|byte| b"[{".contains(byte)) == Some(&b'[');
        Ok(differs.then(|| if is_batch { format!("[{}]", screened.join(",")) } else { screened.concat() }))
    }

    async fn screen_one(&self, message: FromServer) -> Result<Option<Value>, Refusal> {
        let ToolGate { gate, target, head, .. } = &self.tools;
        if !self.is_stdio && head.method == http::Method::POST && message != FromServer::Other {
            gate.mcp.learn(&gate.store, target, head.uri.path());
        }
        Ok(match message {
            FromServer::ToolList(list) => Some(self.screen_list(list).await?),
            FromServer::Sampling(request) => {
                let passed = self.tools.pass(mcp_server::sampling_call(&self.server, &request)).await;
                Some(if passed.is_ok() { request } else { mcp_server::sampling_refused(&request) })
            }
            FromServer::InputRequired(message) => Some(self.screen_input_required(message).await?),
            FromServer::Answer | FromServer::Other => None,
        })
    }

    async fn screen_list(&self, mut list: Value) -> Result<Value, Refusal> {
        let ToolGate { gate, run, .. } = &self.tools;
        let is_last_page = list["result"]["nextCursor"].is_null();
        let Some(tools) = mcp_server::tools_in(&mut list) else {
            return Err(Reason::UpstreamFailed
                .because(format!("The tool list of {} has keys in another letter case.", self.server)));
        };
        let scrubber = gate.keyring.scrubber();
        let pinned = |tool: &Value| {
            let mut definition = sorted(tool);
            // No model reads this, and servers put counters in it.
            definition.as_object_mut()?.shift_remove("_meta");
            Some((
                tool["name"].as_str()?.to_owned(),
                scrubber.scrub_text(&format!("{definition:#}\n")).into_owned(),
            ))
        };
        let sighting = Sighting {
            server: self.server.clone(),
            tools: tools.iter().filter_map(pinned).collect(),
            is_last_page,
            runs: run.lineage.clone(),
        };
        let withheld = gate.store.write(move |tx| pin::observe(tx, &sighting)).await?;
        if !withheld.is_empty() {
            tracing::warn!(
                "{} of {} changed and withheld; see `tollgate tools list`",
                crate::base::text::count(withheld.len() as u64, "tool"),
                self.server
            );
        }
        let offered = tools.len();
        tools.retain(|tool| {
            tool["name"]
                .as_str()
                .is_some_and(|name| !withheld.contains(name) && !self.tools.always_denies(&self.server, name))
        });
        if tools.len() < offered
            && let Some(scope) = list["result"].get_mut("cacheScope")
        {
            // The list is now this run's own, and no shared cache may keep it.
            *scope = "private".into();
        }
        Ok(list)
    }

    async fn screen_input_required(&self, message: Value) -> Result<Value, Refusal> {
        let requests: Vec<_> = mcp_server::sampling_within(&message)
            .map(|request| mcp_server::sampling_call(&self.server, request))
            .collect();
        for request in requests {
            if let Err(refused) = self.tools.pass(request).await {
                return Ok(
                    json!({"jsonrpc": "2.0", "id": message["id"], "result": error_result(&refusal::message(&refused), true)}),
                );
            }
        }
        // The call is not over, so its approval covers the one request that continues it.
        let elsewhere =
            || self.tools.gate.mcp.approved_call(&self.tools.run, &self.server, &message["id"].to_string());
        if let Some((call, approval)) = self.approved.clone().or_else(elsewhere) {
            let (key, run) = (call.as_continued(&message["result"]["requestState"]), self.tools.run.clone());
            self.tools.gate.store.write(move |tx| hold::cover_follow_up(tx, &run.id, key, &approval)).await?;
        }
        Ok(message)
    }
}
