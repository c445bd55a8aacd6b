//! Judging a tool call that arrives in a reply, by the same rules, approvals and records as one in a request.

use std::sync::Arc;

use bytes::Bytes;
use http::request::Parts;
use tokio_util::sync::CancellationToken;

use super::tap::{Answered, action_of};
use crate::approval::hold;
use crate::audit::PASSED_TO;
use crate::base::refusal::{Reason, Refusal};
use crate::base::target::Target;
use crate::config::tool_server::ReplyTool;
use crate::policy::action::{Action, Request};
use crate::policy::precheck;
use crate::proxy::admit::{Call, Candidate, Preview, Refused, Watch, admit, judge};
use crate::proxy::exchange::Exchange;
use crate::proxy::state::ProxyState;
use crate::run::Run;
use crate::tool::call::{ToolCall, ToolSource};
use crate::tool::reply::ReplyFilter;

/// The request that the reply answers, as the agent sent it: rules on its tool calls see it as `request`.
#[derive(Clone)]
pub struct ReplyContext {
    pub state: Arc<ProxyState>,
    pub run: Arc<Run>,
    pub target: Target,
    pub head: Arc<Parts>,
    pub content: Bytes,
    request_id: Option<String>,
    on_hold: Option<Arc<tokio::sync::Notify>>,
    /// Ends a wait for a person.
    pub client_left: Option<CancellationToken>,
}

impl ReplyContext {
    /// `call` still has its stand-ins.
    pub fn new(exchange: &Exchange, call: &Call) -> Self {
        Self::of(exchange, call.target.clone(), call.head.clone(), call.body.content().unwrap_or_default())
    }

    /// A request that continues this reply at the provider must answer its denied calls.
    pub fn remember_denied(&self, filter: &mut ReplyFilter) {
        if let Some(denied) = filter.take_denied() {
            self.run.history.denials.record(&self.target.authority(), denied);
        }
    }

    pub fn of(exchange: &Exchange, target: Target, head: Parts, content: Bytes) -> Self {
        Self {
            state: exchange.state.clone(),
            run: exchange.run.clone(),
            target,
            head: Arc::new(head),
            content,
            request_id: exchange.record.request.clone(),
            on_hold: exchange.on_hold.clone(),
            client_left: None,
        }
    }

    /// See [`crate::quota::Account::compute`].
    pub async fn compute<T>(&self, bytes: usize, work: impl FnOnce() -> T) -> T {
        self.state.memory.cpu_permit(self.run.root(), bytes).await.run(work)
    }

    /// Whether any rule could stop or mark a tool call in the model's reply. An observed run records them all.
    pub fn watches_replies(&self) -> bool {
        self.run.is_observed
            || self.precheck(ToolSource::Model, &self.target.authority(), "", precheck::could_restrict)
    }

    /// Whether this MCP tool is denied whatever its arguments.
    pub fn always_denies(&self, server: &str, name: &str) -> bool {
        !self.run.is_observed && self.precheck(ToolSource::Mcp, server, name, precheck::always_denies)
    }

    pub fn reply_tools(&self) -> Vec<Arc<ReplyTool>> {
        let mut all: Vec<Arc<ReplyTool>> = Vec::new();
        for profile in self.state.settings().profiles_of(&self.run).unwrap_or_default() {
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
    fn precheck(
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
            form: None,
            is_metered: false,
        };
        let action = Action { request, tool: Some(&tool), run: judge::facts(&self.run, None) };
        self.state
            .settings()
            .profiles_of(&self.run)
            .map_or(true, |profiles| profiles.iter().any(|profile| question(profile, &action)))
    }

    /// Returns once the agent may have the call. Dropped while it is held, the approval stays pending.
    pub async fn pass(&self, tool: ToolCall) -> Result<Watch, Refusal> {
        let exchange = self.exchange(&action_of(&tool));
        let follow_up = (tool.source == ToolSource::Model).then(|| tool.as_seen_in_reply(&tool.name));
        let receiver = if tool.source == ToolSource::Provider { "provider" } else { "agent" };
        let candidate =
            Box::pin(Candidate::inspect(exchange, self.carrying(tool))).await.map_err(Refused::note)?;
        let admitted = Box::pin(admit(candidate)).await.map_err(|refused| {
            let (mut exchange, _, refusal) = refused.into_parts();
            // Nobody is there to be refused, and a resend takes its place.
            let is_moot = refusal.reason == Reason::Superseded
                && self.client_left.as_ref().is_some_and(CancellationToken::is_cancelled);
            if is_moot { refusal } else { exchange.note(refusal) }
        });
        let (mut exchange, watch) = admitted?.into_watch();
        // The approval also covers the MCP call that the agent makes of it.
        if let Some((key, approval)) = follow_up.zip(exchange.record.approval.clone()) {
            let run = self.run.clone();
            let covered = self
                .state
                .store
                .write(run.lock(), move |tx| hold::cover_follow_up(tx, &run.id, key, &approval));
            covered.await.map_err(|error| exchange.note(error.into()))?;
        }
        exchange.record.message = Some(format!("{PASSED_TO} the {receiver}."));
        watch.track_delivery(&mut exchange);
        Ok(watch)
    }

    /// None unless [`Self::pass`] would put this call before a person.
    pub async fn would_ask(&self, tool: &ToolCall) -> Option<Preview> {
        Preview::if_asking(&self.state, &self.run, self.carrying(tool.clone())).await
    }

    /// Records why the rest of a reply is withheld.
    pub fn note(&self, refusal: Refusal) -> Refusal {
        self.exchange(&format!("a reply from {}", self.target.authority())).note(refusal)
    }

    fn exchange(&self, action: &str) -> Exchange {
        let mut exchange = self.answered().exchange(action);
        exchange.on_hold.clone_from(&self.on_hold);
        exchange.client_left.clone_from(&self.client_left);
        exchange
    }

    /// None if calls that no rule looks at are not recorded.
    pub(super) fn for_tap(&self) -> Option<Answered> {
        self.state.settings().config.audit.records_arguments().then(|| self.answered())
    }

    fn answered(&self) -> Answered {
        Answered {
            state: self.state.clone(),
            run: self.run.clone(),
            target: self.target.clone(),
            method: self.head.method.clone(),
            path: self.head.uri.path().to_owned(),
            request_id: self.request_id.clone(),
        }
    }

    fn carrying(&self, tool: ToolCall) -> Call {
        let account = self.state.account_of(&self.run);
        Call::in_reply(tool, (*self.head).clone(), self.target.clone(), self.content.clone(), account)
    }
}
