//! Model calls on a WebSocket. Each one takes the request path as the POST that it stands for.

use std::collections::VecDeque;

use bytes::Bytes;
use http::request::Parts;
use http::{Method, Request};
use tokio::sync::watch;
use tokio_tungstenite::tungstenite::Message;

use super::history::History;
use crate::audit::Flag;
use crate::base::body;
use crate::base::memory::Allowance;
use crate::base::money::Money;
use crate::base::refusal::{Reason, Refusal};
use crate::credential::swap;
use crate::provider::{self, ClientFrame, ModelCall, Opening, Outcome, Quote, Route, ServerFrame};
use crate::proxy::billing::{self, Billing};
use crate::proxy::call::Call;
use crate::proxy::exchange::Exchange;
use crate::proxy::reply_tools::socket::Observed;
use crate::proxy::request::Cleared;
use crate::proxy::tool_gate::ToolGate;
use crate::proxy::{approve, carried, judge, leak, meter, refusal, reserve};
use crate::run::limits;
use crate::spend::reservation::Charge;

/// Each holds a reservation and a record until the server answers it.
const MAX_OPEN_CALLS: usize = 64;

pub struct SocketCalls<'a> {
    socket: &'a Exchange,
    handshake: &'a Parts,
    cleared: &'a Cleared,
    route: &'a Route,
    open: watch::Sender<Open>,
}

#[derive(Default)]
struct Open {
    /// In the order in which they were sent, which is the order in which each lane answers.
    calls: VecDeque<OpenCall>,
    /// Events that are not calls, each of which the server may yet answer with an error.
    free_events: u64,
    history: History,
}

struct OpenCall {
    lane: Option<String>,
    /// The server's id for it, once it has started.
    id: Option<String>,
    /// An error came that may have been this call's, so a later call's reply may be taken for its own.
    in_doubt: bool,
    opening: Opening,
    quote: Quote,
    tools: ToolGate,
    /// For the request, which `tools` keeps.
    _allowance: Allowance,
    exchange: Exchange,
}

impl<'a> SocketCalls<'a> {
    /// None if this socket is not metered.
    pub fn new(socket: &'a Exchange, handshake: &'a Parts, cleared: &'a Cleared) -> Option<Self> {
        let Billing::Socket(route) = &cleared.billing else { return None };
        Some(Self { socket, handshake, cleared, route, open: watch::Sender::default() })
    }

    pub fn any_open(&self) -> bool {
        !self.open.borrow().calls.is_empty()
    }

    pub async fn all_closed(&self) {
        self.open.subscribe().wait_for(|open| open.calls.is_empty()).await.ok();
    }

    /// The message to send on, or the error event that the client gets instead.
    pub async fn admit(&self, message: Message) -> Result<Message, String> {
        let data = message.clone().into_data();
        let replaced = self.socket.turn(data.len()).await.run(|| leak::replaced(self.socket, &data));
        let message =
            replaced.as_ref().map_or(message, |clean| Message::text(String::from_utf8_lossy(clean).as_ref()));
        let content = message.clone().into_data();
        let frame =
            self.socket.turn(content.len()).await.run(|| provider::client_frame(self.route, content.clone()));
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
            Err(why) => (Err(billing::unreadable(why)), None),
        };
        let mut exchange = Exchange::open(self.socket.gate.clone(), self.socket.run.clone());
        exchange.describe(
            &Method::POST,
            &format!("{}{}", self.cleared.vetted.target(), self.handshake.uri.path()),
        );
        exchange.record.flags.extend(replaced.map(|_| Flag::SecretLeak));
        let clearing = async {
            // Its content carries a charge of its own.
            let allowance = self.socket.gate.memory.for_body(self.socket.run.root())?;
            Ok::<_, Refusal>((self.clear(&mut exchange, model_call?, content).await?, allowance))
        };
        match clearing.await {
            Ok(((quote, tools, content), _allowance)) => {
                exchange.sending();
                let call = OpenCall {
                    lane,
                    id: None,
                    in_doubt: false,
                    opening: Opening::Nothing,
                    quote,
                    tools,
                    _allowance,
                    exchange,
                };
                self.open.send_modify(|open| open.calls.push_back(call));
                Ok(Message::text(String::from_utf8_lossy(&content).into_owned()))
            }
            Err(refused) => Err(refusal::as_frame(&exchange.note(refused), lane.as_deref())),
        }
    }

    async fn clear(
        &self,
        exchange: &mut Exchange,
        mut model_call: ModelCall,
        content: Bytes,
    ) -> Result<(Quote, ToolGate, Bytes), Refusal> {
        let (Exchange { gate, run, .. }, vetted) = (self.socket, &self.cleared.vetted);
        let mut head = self.handshake.clone();
        head.method = Method::POST;
        head.headers.remove(http::header::CONTENT_ENCODING);
        let mut call =
            Call::normalise(Request::from_parts(head, body::whole(content)), Some(vetted.target()))?;
        call.is_metered = true;
        gate.store.ready().await?;
        carried::add_provider_tools(exchange, &mut call, self.route).await?;
        let tools = ToolGate::new(exchange, &call);
        let judged = judge::judge(exchange, &mut call).await?;
        let swaps = swap::claim(run, &judged.profiles, &call.target, &call.head)?;
        self.open.borrow().history.bound(&mut model_call);
        exchange.is_notional = swaps.are_logins();
        let mut billing = Billing::model(exchange, &judged, model_call)?;
        limits::count_request(&gate.store, run).await?;
        let worry = billing.worry(&call);
        let permit = approve::permit(exchange, &mut call, judged, &swaps, worry).await?;
        reserve::reserve(exchange, &mut call, &permit, vetted, &swaps, &mut billing).await?;
        judge::add_marks(exchange, &permit.judged().decision.marks).await?;
        let Billing::Model(metered) = billing else {
            return Err(billing::unreadable("it is not a model call".into()));
        };
        Ok((metered.quote, tools, call.content(&gate.memory, run, "to bound its cost").await?))
    }

    /// Settles the call that a server's event ends, before the client sees that event.
    pub async fn observe(&self, frame: &[u8]) -> Observed {
        let event = self.socket.turn(frame.len()).await.run(|| provider::server_frame(frame));
        let tools = self.tools_of(event.lane());
        let has_closed = self.open.send_if_modified(|open| {
            let may_be_its = |call: &&mut OpenCall| {
                call.id.is_some() && (event.lane().is_none() || call.lane.as_ref() == event.lane())
            };
            open.calls.iter_mut().filter(may_be_its).for_each(|call| call.opening.read(frame));
            open.close_by(&event).is_some()
        });
        if has_closed {
            self.socket.gate.store.flush().await.ok();
        }
        Observed { event, tools }
    }

    /// An event that answers no open call is judged as the answer to an empty one.
    fn tools_of(&self, lane: Option<&String>) -> ToolGate {
        if let Some(call) = self.open.borrow().calls.iter().find(|call| call.lane.as_ref() == lane) {
            return call.tools.clone();
        }
        let mut call =
            Call::again(self.handshake.clone(), self.cleared.vetted.target().clone(), Bytes::new());
        call.head.method = Method::POST;
        ToolGate::new(self.socket, &call)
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
        if let Some(model) = call.exchange.record.model.as_ref().filter(|_| !call.in_doubt) {
            self.history.remember(model, quote, outcome);
        }
        call.exchange.record.status = Some(200);
        let was_rejected = call.opening == Opening::Rejected && !call.in_doubt;
        meter::account(&mut call.exchange, quote, &Outcome { was_rejected, ..outcome.clone() });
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
        let mut call = self.calls.remove(self.unstarted(lane).filter(|_| is_certain)?)?;
        (call.exchange.record.status, call.exchange.charge) = (Some(400), Charge::Exactly(Money::ZERO));
        Some(())
    }
}
