//! Model calls on a WebSocket. Each one is admitted as the POST that it stands for.

use std::collections::VecDeque;

use bytes::Bytes;
use http::Method;
use http::request::Parts;
use tokio::sync::watch;
use tokio_tungstenite::tungstenite::Message;

use crate::audit::Flag;
use crate::base::money::Money;
use crate::base::refusal::{Reason, Refusal};
use crate::provider::{self, ClientFrame, ModelCall, Outcome, Quote, Route, ServerFrame, StreamWatch};
use crate::proxy::admit::{self, Billing, Call, Candidate, Permit, Refused, admit};
use crate::proxy::exchange::{Exchange, error_format};
use crate::proxy::outbound::meter;
use crate::proxy::protocol::reply_tools::context::ReplyContext;
use crate::proxy::protocol::reply_tools::socket::Observed;
use crate::quota::memory::Allowance;
use crate::spend::reservation::Charge;

/// Each holds a reservation and a record until the server answers it.
const MAX_OPEN_CALLS: usize = 64;

pub struct SocketCalls<'a> {
    socket: &'a Exchange,
    handshake: &'a Parts,
    permit: &'a Permit,
    route: &'a Route,
    open: watch::Sender<Open>,
}

#[derive(Default)]
struct Open {
    /// In the order in which they were sent, which is the order in which each lane answers.
    calls: VecDeque<OpenCall>,
    /// Events that are not calls, each of which the server may yet answer with an error.
    free_events: u64,
}

struct OpenCall {
    lane: Option<String>,
    /// The server's id for it, once it has started.
    id: Option<String>,
    /// An error came that may have been this call's, so a later call's reply may be taken for its own.
    in_doubt: bool,
    watch: StreamWatch,
    quote: Quote,
    tools: ReplyContext,
    /// For the request, which `tools` keeps.
    _allowance: Allowance,
    exchange: Exchange,
}

impl<'a> SocketCalls<'a> {
    /// None if this socket is not metered.
    pub fn new(socket: &'a Exchange, handshake: &'a Parts, permit: &'a Permit) -> Option<Self> {
        let Billing::Socket(route) = &permit.billing else { return None };
        Some(Self { socket, handshake, permit, route, open: watch::Sender::default() })
    }

    pub fn any_open(&self) -> bool {
        !self.open.borrow().calls.is_empty()
    }

    pub async fn all_closed(&self) {
        self.open.subscribe().wait_for(|open| open.calls.is_empty()).await.ok();
    }

    /// The message to send on, or the error event that the client gets instead. `had_key` says that a real key in it
    /// has been replaced.
    pub async fn admit(&self, message: Message, had_key: bool) -> Result<Message, String> {
        let content = message.clone().into_data();
        let frame =
            self.socket.compute(content.len(), || provider::client_frame(self.route, content.clone())).await;
        let (model_call, lane) = match frame {
            Ok(ClientFrame::Free) => {
                self.open.send_modify(|open| open.free_events += 1);
                return Ok(message);
            }
            Ok(ClientFrame::Call { lane, .. }) if self.open.borrow().calls.len() >= MAX_OPEN_CALLS => {
                let message = format!(
                    "This socket has {MAX_OPEN_CALLS} calls open. Wait for one to end, or open another socket."
                );
                (Err(Reason::LimitReached.because(message)), lane)
            }
            Ok(ClientFrame::Call { call, lane }) => (Ok(call), lane),
            Ok(ClientFrame::Unmeterable(why)) => {
                (Err(Reason::UnpricedModel.because(format!("This event cannot be metered: {why}."))), None)
            }
            Err(why) => (Err(admit::unbounded(why)), None),
        };
        let mut exchange = Exchange::open(self.socket.state.clone(), self.socket.run.clone());
        exchange.describe(&Method::POST, &format!("{}{}", self.permit.target(), self.handshake.uri.path()));
        exchange.record.flags.extend(had_key.then_some(Flag::SecretLeak));
        let opened = self.open_call(exchange, model_call, content, lane.clone()).await;
        opened.map_err(|refusal| error_format::as_frame(&refusal, lane.as_deref()))
    }

    /// A refusal has been recorded.
    async fn open_call(
        &self,
        mut exchange: Exchange,
        model_call: Result<ModelCall, Refusal>,
        content: Bytes,
        lane: Option<String>,
    ) -> Result<Message, Refusal> {
        let account = exchange.account();
        let normalised = account.for_body().and_then(|allowance| {
            let (head, addresses) = (self.handshake.clone(), self.permit.addresses());
            Ok((Call::on_socket(head, addresses, content, model_call?, account)?, allowance))
        });
        let (call, _allowance) = normalised.map_err(|refusal| exchange.note(refusal))?;

        let candidate = Candidate::inspect(exchange, call).await.map_err(Refused::note)?;
        let admitted = admit(candidate).await.map_err(Refused::note)?;
        let tools = ReplyContext::new(admitted.exchange(), admitted.call());
        let (mut exchange, content, quote) = admitted.into_message().map_err(Refused::note)?;
        exchange.sending();
        let watch = StreamWatch::default();
        let call = OpenCall { lane, id: None, in_doubt: false, watch, quote, tools, _allowance, exchange };
        self.open.send_modify(|open| open.calls.push_back(call));
        Ok(Message::text(String::from_utf8_lossy(&content).into_owned()))
    }

    /// Settles the call that a server's event ends, before the client sees that event.
    pub async fn observe(&self, frame: &[u8]) -> Observed {
        let event = self.socket.compute(frame.len(), || provider::server_frame(frame)).await;
        let tools = self.tools_of(event.lane());
        let has_closed = self.open.send_if_modified(|open| {
            let may_be_its = |call: &&mut OpenCall| {
                call.id.is_some() && (event.lane().is_none() || call.lane.as_ref() == event.lane())
            };
            open.calls.iter_mut().filter(may_be_its).for_each(|call| call.watch.read(frame));
            open.close_by(&event).is_some()
        });
        if has_closed {
            self.socket.state.store.flush_under(self.socket.run.lock()).await.ok();
        }
        Observed { event, tools }
    }

    /// An event that answers no open call is judged as the answer to an empty one.
    fn tools_of(&self, lane: Option<&String>) -> ReplyContext {
        if let Some(call) = self.open.borrow().calls.iter().find(|call| call.lane.as_ref() == lane) {
            return call.tools.clone();
        }
        let mut head = self.handshake.clone();
        head.method = Method::POST;
        ReplyContext::of(self.socket, self.permit.target().clone(), head, Bytes::new())
    }
}

impl Open {
    fn close_by(&mut self, event: &ServerFrame) -> Option<()> {
        match event {
            ServerFrame::Started { lane, id } => {
                if self.calls.iter().all(|call| call.id.as_ref() != Some(id)) {
                    let index = self.unstarted(lane)?;
                    self.calls[index].id = Some(id.clone());
                }
                None
            }
            ServerFrame::Finished { lane, outcome } => self.finish(lane, outcome),
            ServerFrame::Rejected { lane } => self.reject(lane),
            ServerFrame::Other { .. } => None,
        }
    }

    fn unstarted(&self, lane: &Option<String>) -> Option<usize> {
        self.calls.iter().position(|call| call.lane == *lane && call.id.is_none())
    }

    fn finish(&mut self, lane: &Option<String>, outcome: &Outcome) -> Option<()> {
        let by_id = self.calls.iter().position(|call| call.id.is_some() && call.id == outcome.id);
        let mut call = self.calls.remove(by_id.or_else(|| self.unstarted(lane))?)?;
        let mut quote = &call.quote;
        if let Some(usage) = outcome.usage.as_ref().filter(|_| call.in_doubt) {
            // The reply may be that of any call behind this one, so it gets the dearest of their prices.
            for other in self.calls.iter_mut().filter(|other| other.lane == *lane) {
                other.in_doubt = true;
                if other.quote.cost(usage) > quote.cost(usage) {
                    quote = &other.quote;
                }
            }
        }
        call.exchange.record.status = Some(200);
        let outcome =
            Outcome { failure: call.watch.failure(None).filter(|_| !call.in_doubt), ..outcome.clone() };
        meter::account(&mut call.exchange, quote, &outcome);
        if !call.in_doubt {
            call.exchange.run.history.remember(quote, &outcome);
        }
        Some(())
    }

    /// An error does not say which event it answers, and one about a bad lane names no lane. It frees a
    /// reservation only where there is no doubt: otherwise an agent could have a cheap mistake cancel the
    /// reservation of a costly call.
    fn reject(&mut self, lane: &Option<String>) -> Option<()> {
        let is_suspect = |call: &OpenCall| lane.is_none() || call.lane == *lane;
        let is_certain =
            self.free_events == 0 && self.calls.iter().filter(|call| is_suspect(call)).count() == 1;
        self.free_events = self.free_events.saturating_sub(1);
        self.calls
            .iter_mut()
            .filter(|call| is_suspect(call))
            .for_each(|call| call.in_doubt |= call.id.is_none());
        let index = self.calls.iter().position(|call| is_certain && call.lane == *lane)?;
        if let Some(id) = self.calls[index].id.clone() {
            let has_failed = !self.calls[index].in_doubt;
            return has_failed.then(|| self.finish(lane, &Outcome { id: Some(id), ..Outcome::default() }))?;
        }
        let mut call = self.calls.remove(index)?;
        (call.exchange.record.status, call.exchange.charge) = (Some(400), Charge::Exactly(Money::ZERO));
        Some(())
    }
}
