//! Screening a server's messages: tool lists against their pins and the policy, and sampling against the policy.

use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::tasks::Progress;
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
use crate::tool::mcp_server::{self, FromServer, Sampling};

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
        let unreadable = |why: String| self.unreadable(&why);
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

    fn unreadable(&self, why: &str) -> Refusal {
        Reason::UpstreamFailed.because(format!("A message from {} cannot be read: {why}.", self.server))
    }

    async fn screen_one(&self, message: FromServer) -> Result<Option<Value>, Refusal> {
        let ToolGate { gate, target, head, .. } = &self.tools;
        if !self.is_stdio && head.method == http::Method::POST && message != FromServer::Other {
            gate.mcp.learn(&gate.store, target, head.uri.path());
        }
        Ok(match message {
            FromServer::ToolList(list) => Some(self.screen_list(list).await?),
            FromServer::Sampling(request) => {
                let refusal = self.refusal_of_sampling(&request).await?;
                Some(if refusal.is_none() { request } else { mcp_server::sampling_refused(&request) })
            }
            FromServer::InputRequired(message) => Some(self.screen_input_required(message).await?),
            FromServer::Task(message) => Some(self.screen_task(message).await?),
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

    fn sampling_in<'a>(&self, message: &'a Value) -> Result<Vec<Sampling<'a>>, Refusal> {
        mcp_server::sampling_in(&self.server, message).map_err(|why| self.unreadable(&why))
    }

    /// The first refusal of a sampling request in the message, if there is one.
    async fn refusal_of_sampling(&self, message: &Value) -> Result<Option<Refusal>, Refusal> {
        for Sampling { call, .. } in self.sampling_in(message)? {
            if let Err(refused) = self.tools.pass(call).await {
                return Ok(Some(refused));
            }
        }
        Ok(None)
    }

    /// A task repeats its requests in every result and notification until they are answered, and one approval covers that.
    async fn screen_task(&self, message: Value) -> Result<Value, Refusal> {
        let ToolGate { gate, run, .. } = &self.tools;
        let task = mcp_server::task_id(&message);
        for Sampling { key, call } in self.sampling_in(&message)? {
            let input = super::tasks::input(run, &self.server, task, key);
            let needs_person = self.tools.would_ask(&call).await;
            match gate.mcp.tasks.progress(input, &call).filter(|_| needs_person) {
                Some(Progress::Approved) => continue,
                // The server may be slow to see the answer. Passing it again could run the model twice.
                Some(Progress::Answered) => {
                    return Ok(mcp_server::task_working(
                        &message,
                        "Tollgate: the task's request has been answered.",
                    ));
                }
                None => {}
            }
            match self.tools.pass(call.clone()).await {
                Ok(()) if needs_person => gate.mcp.tasks.approved(input, &call),
                Ok(()) => {}
                Err(refused) => {
                    let may_pass_later = matches!(
                        refused.reason,
                        Reason::ApprovalPending | Reason::Superseded | Reason::Unavailable
                    );
                    let instead =
                        if may_pass_later { mcp_server::task_working } else { mcp_server::task_failed };
                    return Ok(instead(&message, &refusal::message(&refused)));
                }
            }
        }
        Ok(message)
    }

    async fn screen_input_required(&self, message: Value) -> Result<Value, Refusal> {
        if let Some(refused) = self.refusal_of_sampling(&message).await? {
            let result = error_result(&refusal::message(&refused), true);
            return Ok(json!({"jsonrpc": "2.0", "id": message["id"], "result": result}));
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
