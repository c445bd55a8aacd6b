//! Judging a tool call that arrives in a reply, by the same rules, approvals and records as one in a request.

use std::sync::Arc;

use bytes::Bytes;
use http::request::Parts;

use super::call::Call;
use super::carried::{Carried, Carrier};
use super::exchange::Exchange;
use super::gate::Gate;
use super::{approve, judge};
use crate::approval::hold;
use crate::audit::Kind;
use crate::base::refusal::Refusal;
use crate::base::target::Target;
use crate::base::tasks::CpuPermit;
use crate::base::text::shorten;
use crate::config::tool_server::ReplyTool;
use crate::config::values::Verdict;
use crate::credential::swap::Swaps;
use crate::policy::action::{Action, Request};
use crate::policy::precheck;
use crate::run::Run;
use crate::tool::call::{ToolCall, ToolSource};

/// The request that the reply answers, as the agent sent it: rules on its tool calls see it as `request`.
#[derive(Clone)]
pub struct ToolGate {
    pub gate: Arc<Gate>,
    pub run: Arc<Run>,
    pub target: Target,
    pub head: Arc<Parts>,
    pub content: Bytes,
    request_id: Option<String>,
    on_hold: Option<Arc<tokio::sync::Notify>>,
}

impl ToolGate {
    /// Must be made before any key is swapped into the call.
    pub fn new(exchange: &Exchange, call: &Call) -> Self {
        Self {
            gate: exchange.gate.clone(),
            run: exchange.run.clone(),
            target: call.target.clone(),
            head: Arc::new(call.head.clone()),
            content: call.content_if_read().unwrap_or_default(),
            request_id: exchange.record.request.clone(),
            on_hold: exchange.on_hold.clone(),
        }
    }

    /// For parsing or searching this many bytes.
    pub async fn turn(&self, bytes: usize) -> CpuPermit {
        self.gate.memory.turn(self.run.root(), bytes).await
    }

    /// Whether any rule could stop or mark a tool call in the model's reply. An observed run records them all.
    pub fn watches_replies(&self) -> bool {
        self.run.is_observed
            || self.foresee(ToolSource::Model, &self.target.authority(), "", precheck::could_restrict)
    }

    /// Whether this MCP tool is denied whatever its arguments.
    pub fn always_denies(&self, server: &str, name: &str) -> bool {
        !self.run.is_observed && self.foresee(ToolSource::Mcp, server, name, precheck::always_denies)
    }

    pub fn reply_tools(&self) -> Vec<Arc<ReplyTool>> {
        let mut all: Vec<Arc<ReplyTool>> = Vec::new();
        for profile in self.gate.settings().profiles_of(&self.run).unwrap_or_default() {
            let new: Vec<_> = profile
                .reply_tools
                .iter()
                .filter(|tool| !all.iter().any(|known| Arc::ptr_eq(known, tool)))
                .cloned()
                .collect();
            all.extend(new);
        }
        all
    }

    /// A run whose profile has gone gets the strict answer to either question.
    fn foresee(
        &self,
        source: ToolSource,
        server: &str,
        name: &str,
        question: fn(&crate::config::profile::Profile, &Action<'_>) -> bool,
    ) -> bool {
        let (head, tool) = (&self.head, ToolCall::new(name, source, server, serde_json::Value::Null));
        let request = Request {
            method: &head.method,
            target: &self.target,
            path: head.uri.path(),
            query: None,
            headers: &head.headers,
            json: None,
            is_metered: false,
        };
        let action = Action { request, tool: Some(&tool), run: judge::facts(&self.run, None) };
        self.gate
            .settings()
            .profiles_of(&self.run)
            .map_or(true, |profiles| profiles.iter().any(|profile| question(profile, &action)))
    }

    /// Returns once the agent may have the call. Dropped while it is held, the approval stays pending.
    pub async fn pass(&self, tool: ToolCall) -> Result<(), Refusal> {
        let mut exchange =
            self.exchange(&format!("{} from {}", shorten(&tool.full_name(), 200), tool.server));
        match Box::pin(self.clear(&mut exchange, tool)).await {
            Ok(()) => {
                exchange.record.message = Some("It was passed to the agent.".into());
                Ok(())
            }
            Err(refusal) => Err(exchange.note(refusal)),
        }
    }

    /// Whether [`Self::pass`] would put this call before a person.
    pub async fn would_ask(&self, tool: &ToolCall) -> bool {
        let judged = judge::decide(&self.gate, &self.run, &mut self.carrying(tool.clone())).await;
        judged.is_ok_and(|judged| judged.decision.verdict == Verdict::Ask)
    }

    /// Records why the rest of a reply is withheld.
    pub fn note(&self, refusal: Refusal) -> Refusal {
        self.exchange(&format!("a reply from {}", self.target.authority())).note(refusal)
    }

    fn exchange(&self, action: &str) -> Exchange {
        let mut exchange = Exchange::open(self.gate.clone(), self.run.clone());
        (exchange.record.kind, exchange.record.request) = (Kind::ToolCall, self.request_id.clone());
        exchange.on_hold.clone_from(&self.on_hold);
        exchange.describe(&self.head.method, &format!("{}{}", self.target, self.head.uri.path()));
        let action = exchange.mask(action);
        exchange.record.reply_to = exchange.record.action.replace(action);
        exchange
    }

    fn carrying(&self, tool: ToolCall) -> Call {
        let mut call = Call::again((*self.head).clone(), self.target.clone(), self.content.clone());
        call.is_metered = tool.source == ToolSource::Model;
        call.carried = Carried { tools: vec![tool], carrier: Carrier::Reply };
        call
    }

    async fn clear(&self, exchange: &mut Exchange, tool: ToolCall) -> Result<(), Refusal> {
        let follow_up = (tool.source == ToolSource::Model).then(|| tool.as_seen_in_reply(&tool.name));
        let mut call = self.carrying(tool);
        self.gate.store.ready().await?;
        let judged = judge::judge(exchange, &mut call).await?;
        let permit = approve::permit(exchange, &mut call, judged, &Swaps::default(), None).await?;
        judge::add_marks(exchange, &permit.judged().decision.marks).await?;
        if let Some((key, approval)) = follow_up.zip(exchange.record.approval.clone()) {
            let run = self.run.clone();
            self.gate.store.write(move |tx| hold::cover_follow_up(tx, &run.id, key, &approval)).await?;
        }
        Ok(())
    }
}
