//! Filtering a server's messages: tool lists against their pins and the policy, and sampling against the policy.

use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::approval::hold;
use crate::base::json::sorted;
use crate::base::refusal::{Reason, Refusal};
use crate::pin::{self, Sighting};
use crate::proxy::admit::{Call, Preview, Protocol, Watch};
use crate::proxy::exchange::{Exchange, error_format};
use crate::proxy::protocol::reply_tools::context::ReplyContext;
use crate::proxy::state::mcp_directory::endpoint_at;
use crate::proxy::state::mcp_tasks::{self, Progress};
use crate::tool::call::ToolCall;
use crate::tool::mcp::{error_answer, error_result};
use crate::tool::mcp_outline;
use crate::tool::mcp_server::{self, FromServer, Sampling};

pub struct ServerFilter {
    pub(super) tools: ReplyContext,
    pub(super) server: String,
    /// False for a stream that has yet to show whether it is MCP.
    pub(super) is_mcp: bool,
    is_stdio: bool,
    /// Those of the requests that this is the reply to.
    request_ids: Vec<Value>,
    /// The call that this answers, and the approval that released it.
    approved: Option<(ToolCall, String)>,
}

impl ServerFilter {
    /// None if the reply to this call cannot be MCP. Any GET might open a legacy stream.
    pub fn for_reply_to(exchange: &Exchange, call: &Call) -> Option<Self> {
        let message = call.mcp();
        let wants_events = || {
            call.head
                .headers
                .get(http::header::ACCEPT)
                .is_some_and(|accept| memchr::memmem::find(accept.as_bytes(), b"text/event-stream").is_some())
        };
        if message.is_none() && !(call.head.method == http::Method::GET && wants_events()) {
            return None;
        }
        let only_call = call.tools.first().filter(|_| call.tools.len() == 1);
        Some(Self {
            tools: ReplyContext::new(exchange, call),
            server: message.map_or_else(
                || exchange.mask(&endpoint_at(&call.target, call.head.uri.path())),
                |message| message.server.clone(),
            ),
            is_mcp: message.is_some(),
            is_stdio: call.protocol() == Protocol::McpStdio,
            request_ids: call.mcp_messages().map(|it| it.ids().cloned().collect()).unwrap_or_default(),
            approved: only_call.cloned().zip(exchange.record.approval.clone()),
        })
    }

    /// What the client gets instead of this message or batch, if anything differs.
    pub async fn filter(&self, text: &[u8]) -> Result<Option<String>, Refusal> {
        let unreadable = |why: String| self.unreadable(&why);
        let Some(messages) = self.tools.compute(text.len(), || mcp_server::split(text)).await else {
            // A client's parser may take what this one does not, such as NaN.
            let could_be_json =
                matches!(text.trim_ascii_start().first(), Some(b'{' | b'[' | 0 | 0xef | 0xfe | 0xff));
            let why = format!("it is not valid JSON, or a batch of more than {}", mcp_server::MAX_BATCH);
            return if could_be_json { Err(unreadable(why)) } else { Ok(None) };
        };
        let (mut filtered, mut passed, mut differs) = (Vec::new(), Vec::new(), false);
        for message in messages {
            let kind = self.tools.compute(message.get().len(), || mcp_server::classify(message)).await;
            let instead = self.filter_one(kind.map_err(unreadable)?, &mut passed).await?;
            differs |= instead.is_some();
            filtered.push(instead.map_or_else(|| RawValue::get(message).to_owned(), |json| json.to_string()));
        }
        // One sampling request may have waited long for another.
        if let Some((_, refusal)) = Watch::first_withdrawn(&passed).await {
            return Err(self.tools.note(refusal));
        }
        let is_batch = text.iter().find(|byte| b"[{".contains(byte)) == Some(&b'[');
        Ok(differs.then(|| if is_batch { format!("[{}]", filtered.join(",")) } else { filtered.concat() }))
    }

    /// What the client gets for an event that was refused. A client does not end a call when its stream breaks, so
    /// that is the last resort, for when nothing shows who waits.
    pub async fn in_place_of(&self, text: &[u8], refusal: Refusal) -> Result<Vec<String>, Refusal> {
        let outlines = self.tools.compute(text.len(), || mcp_outline::of(text)).await;
        let why = error_format::message(&refusal);
        let mut instead = mcp_server::in_place_of(&outlines, &why);
        if outlines.is_empty() || outlines.iter().any(|it| it.id.is_none() && it.method.is_none()) {
            let answered: Vec<_> = instead.iter().map(|answer| answer["id"].clone()).collect();
            let open = self.request_ids.iter().filter(|id| !answered.contains(id));
            instead.extend(open.map(|id| error_answer(id, &why)));
            if instead.is_empty() {
                return Err(refusal);
            }
        }
        tracing::warn!("{}", refusal.message);
        Ok(instead.iter().map(Value::to_string).collect())
    }

    fn unreadable(&self, why: &str) -> Refusal {
        Reason::UpstreamFailed.because(format!("A message from {} cannot be read: {why}.", self.server))
    }

    /// `passed` gets each sampling request that is let through.
    async fn filter_one(
        &self,
        message: FromServer,
        passed: &mut Vec<Watch>,
    ) -> Result<Option<Value>, Refusal> {
        let ReplyContext { state, target, head, .. } = &self.tools;
        if !self.is_stdio && head.method == http::Method::POST && message != FromServer::Other {
            state.mcp.learn(&state.store, target, head.uri.path());
        }
        Ok(match message {
            FromServer::ToolList(list) => Some(self.filter_list(list).await?),
            FromServer::Sampling(request) => {
                let refusal = self.refusal_of_sampling(&request, passed).await?;
                Some(if refusal.is_none() { request } else { mcp_server::sampling_refused(&request) })
            }
            FromServer::InputRequired(message) => Some(self.filter_input_required(message, passed).await?),
            FromServer::Task(message) => Some(self.filter_task(message, passed).await?),
            FromServer::Answer | FromServer::Other => None,
        })
    }

    async fn filter_list(&self, mut list: Value) -> Result<Value, Refusal> {
        let ReplyContext { state, run, .. } = &self.tools;
        let is_last_page = list["result"]["nextCursor"].is_null();
        let Some(tools) = mcp_server::tools_in(&mut list) else {
            return Err(Reason::UpstreamFailed
                .because(format!("The tool list of {} has keys in another letter case.", self.server)));
        };
        let scrubber = state.keyring.scrubber();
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
        let withheld = pin::observe(&state.store, sighting).await?;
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
    async fn refusal_of_sampling(
        &self,
        message: &Value,
        passed: &mut Vec<Watch>,
    ) -> Result<Option<Refusal>, Refusal> {
        for Sampling { call, .. } in self.sampling_in(message)? {
            match self.tools.pass(call).await {
                Ok(watch) => passed.push(watch),
                Err(refused) => return Ok(Some(refused)),
            }
        }
        Ok(None)
    }

    /// A task repeats its requests in every result and notification until they are answered, and one approval covers that.
    async fn filter_task(&self, message: Value, passed: &mut Vec<Watch>) -> Result<Value, Refusal> {
        let ReplyContext { state, run, .. } = &self.tools;
        let task = mcp_server::task_id(&message);
        for Sampling { key, call } in self.sampling_in(&message)? {
            let input = mcp_tasks::input(run, &self.server, task, key);
            let asking = self.tools.would_ask(&call).await;
            let reasons = asking.as_ref().map(Preview::reasons);
            match asking.zip(state.mcp.tasks.progress(input, &call)) {
                Some((asking, Progress::Approved(answered))) => {
                    if let Some(watch) = asking.admit_again(&answered).await? {
                        passed.push(watch);
                        continue;
                    }
                }
                // The server may be slow to see the answer. Passing it again could run the model twice.
                Some((_, Progress::Answered)) => {
                    return Ok(mcp_server::task_working(
                        &message,
                        "Tollgate: the task's request has been answered.",
                    ));
                }
                None => {}
            }
            match self.tools.pass(call.clone()).await {
                Ok(watch) => {
                    passed.push(watch);
                    if let Some(reasons) = reasons {
                        state.mcp.tasks.approved(input, &call, reasons);
                    }
                }
                Err(refused) => {
                    let may_pass_later = matches!(
                        refused.reason,
                        Reason::ApprovalPending | Reason::Superseded | Reason::Unavailable
                    );
                    let instead =
                        if may_pass_later { mcp_server::task_working } else { mcp_server::task_failed };
                    return Ok(instead(&message, &error_format::message(&refused)));
                }
            }
        }
        Ok(message)
    }

    async fn filter_input_required(&self, message: Value, passed: &mut Vec<Watch>) -> Result<Value, Refusal> {
        if let Some(refused) = self.refusal_of_sampling(&message, passed).await? {
            let result = error_result(&error_format::message(&refused), true);
            return Ok(json!({"jsonrpc": "2.0", "id": message["id"], "result": result}));
        }
        // The call is not over, so its approval covers the one request that continues it.
        let elsewhere =
            || self.tools.state.mcp.approved_call(&self.tools.run, &self.server, &message["id"].to_string());
        if let Some((call, approval)) = self.approved.clone().or_else(elsewhere) {
            let (key, run) = (call.as_continued(&message["result"]["requestState"]), self.tools.run.clone());
            self.tools
                .state
                .store
                .write(run.lock(), move |tx| hold::cover_follow_up(tx, &run.id, key, &approval))
                .await?;
        }
        Ok(message)
    }
}
