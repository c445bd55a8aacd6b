//! An admitted call, handed to its protocol. Its body, URL and keys change only here, and without a wait.

use bytes::Bytes;
use http::header::{IF_MODIFIED_SINCE, IF_NONE_MATCH, IF_RANGE, RANGE};
use http::{Method, Request};

use super::confirm::{self, Confirmed, Terms};
use super::connect::Link;
use super::watch::{Flow, Seen};
use super::{Billing, Call, Candidate, Refused, Watch, judge};
use crate::base::body::Body;
use crate::base::refusal::{Reason, Refusal};
use crate::base::target::Target;
use crate::config::credential::Credential;
use crate::credential::issued::Login;
use crate::credential::swap::Swaps;
use crate::provider::Quote;
use crate::proxy::exchange::Exchange;
use crate::proxy::state::settings::{Settings, Snapshot};
use crate::upstream::Line;
use crate::upstream::dial::Duplex;
use crate::upstream::route::Addresses;

/// A call that may leave, once.
pub struct Admitted {
    candidate: Candidate,
    confirmed: Confirmed,
}

/// An HTTP request with its real keys, and the connection that it leaves on.
pub struct Outbound {
    pub exchange: Exchange,
    /// Boxed, so that it is not copied into each future that it passes.
    pub request: Box<Request<Body>>,
    pub line: Line,
    pub permit: Permit,
}

/// The terms on which a request was admitted. They travel with its reply.
pub struct Permit {
    pub billing: Billing,
    /// Set if its reply may issue tokens.
    pub login: Option<std::sync::Arc<Login>>,
    snapshot: Snapshot,
    addresses: Addresses,
    is_approved: bool,
    seen: Option<Seen>,
    pinned_tools: Vec<(String, String)>,
}

/// A line that may go to an MCP server on stdio: it was admitted, or it has no tool call.
pub struct PassedLine(Exchange);

impl PassedLine {
    /// Gives back a line that has a tool call, which must be admitted.
    pub fn without_tools(candidate: Candidate) -> Result<Self, Candidate> {
        if candidate.call().tools.is_empty() { Ok(Self(candidate.into_exchange())) } else { Err(candidate) }
    }

    pub fn into_exchange(self) -> Exchange {
        self.0
    }
}

impl Admitted {
    pub(super) fn new(candidate: Candidate, confirmed: Confirmed) -> Self {
        Self { candidate, confirmed }
    }

    /// As the agent sent it, with its stand-ins.
    pub fn call(&self) -> &Call {
        self.candidate.call()
    }

    pub fn exchange(&self) -> &Exchange {
        self.candidate.exchange()
    }

    /// Whether the reply must be compared with its pin.
    pub fn pins_reply(&self) -> bool {
        self.confirmed.ruling.decision.pins && self.call().head.method == Method::GET
    }

    /// Whether the reply must be read for what it costs.
    pub fn meters_reply(&self) -> bool {
        matches!(self.confirmed.billing, Billing::Model(_) | Billing::Job { .. } | Billing::BatchFile(..))
    }

    /// For whatever stays open after the call has left.
    pub fn watch(&self) -> Watch {
        let addresses = match &self.confirmed.link {
            Link::Http(_, addresses) | Link::Tcp(_, addresses) => Some(addresses.clone()),
            Link::Existing => None,
        };
        let (call, settings) = (self.call().without_body(), self.candidate.snapshot().settings.clone());
        let flow = Flow::of(self.call(), &self.confirmed.billing);
        Watch::new(self.exchange(), call, settings, &self.confirmed.ruling, addresses, flow)
    }

    /// For [`super::Protocol::Http`].
    pub fn into_request(mut self) -> Result<Outbound, Refused> {
        let (pins_reply, upload) =
            (self.pins_reply(), self.call().body.is_still_arriving().then(|| self.watch()));
        self.write_output_limit();
        let (exchange, call) = self.candidate.edit(&self.confirmed);
        if let Some(watch) = upload {
            watch.guard_upload(&mut call.body, exchange);
        }
        if pins_reply {
            // A part of a document could not be compared.
            for name in [RANGE, IF_RANGE, IF_NONE_MATCH, IF_MODIFIED_SINCE] {
                call.head.headers.remove(name);
            }
        }
        exchange.note_admitted(call.body.take_parsed_charge());
        let login = login_in(&self.confirmed.swaps, exchange, call).map(Into::into);
        // Last, since a signature covers the request as it is sent.
        let swapped =
            self.confirmed.swaps.apply(&exchange.state.broker, &call.target, &mut call.head, call.body.raw());

        let pinned_tools = confirm::pinned_tools(call);
        let Terms { ruling, billing, link, is_approved, .. } = self.confirmed.into_terms();
        let (line, addresses) = match (swapped, link) {
            (Ok(()), Link::Http(line, addresses)) => (line, addresses),
            (swapped, _) => return Err(self.candidate.refused(swapped.err().unwrap_or_else(wrong_protocol))),
        };
        let (exchange, Call { head, body, .. }, snapshot) = self.candidate.into_parts();
        let seen = Seen::by(&ruling, Flow::OneWay);
        let permit = Permit { billing, login, snapshot, addresses, is_approved, seen, pinned_tools };
        Ok(Outbound { exchange, request: Request::from_parts(head, body.into_stream()).into(), line, permit })
    }

    /// For [`super::Protocol::SocketCall`]: the message to send, and its price.
    pub fn into_message(mut self) -> Result<(Exchange, Bytes, Quote), Refused> {
        self.write_output_limit();
        let Billing::Model(metered) = self.confirmed.into_terms().billing else {
            return Err(self.candidate.refused(wrong_protocol()));
        };
        let (exchange, call, _) = self.candidate.into_parts();
        Ok((exchange, call.body.content().unwrap_or_default(), metered.quote))
    }

    /// For an unread connection: the connection to the server.
    pub fn into_connection(self) -> Result<(Exchange, Box<dyn Duplex>), Refused> {
        match self.confirmed.into_terms().link {
            Link::Tcp(server, _) => Ok((self.candidate.into_exchange(), server)),
            _ => Err(self.candidate.refused(wrong_protocol())),
        }
    }

    /// For [`super::Protocol::ReplyTool`]. The call may yet wait for the others in its reply, so it is watched.
    pub fn into_watch(self) -> (Exchange, Watch) {
        let (exchange, call, snapshot) = self.candidate.into_parts();
        let watch =
            Watch::new(&exchange, call, snapshot.settings, &self.confirmed.ruling, None, Flow::OneWay);
        (exchange, watch)
    }

    /// For [`super::Protocol::McpStdio`], whose line passes as it is.
    pub fn into_line(self) -> PassedLine {
        let mut exchange = self.candidate.into_exchange();
        exchange.delivery.iter_mut().for_each(|delivery| delivery.sent("It was passed to the server."));
        PassedLine(exchange)
    }

    /// Makes a model call ask for its usage, and for no more output than was reserved. If it continues a reply with
    /// denied tool calls, it also gets the outputs that the provider expects for those.
    fn write_output_limit(&mut self) {
        if let Billing::Model(metered) = &self.confirmed.billing {
            let (exchange, call) = self.candidate.edit(&self.confirmed);
            call.body.rewrite(&mut call.head.headers, metered.call.body(exchange.record.output_limit));
        }
    }
}

/// A token in the reply of a model or a tool never counts as issued, since the agent can steer those.
fn login_in(swaps: &Swaps, exchange: &Exchange, call: &Call) -> Option<Login> {
    if swaps.issuer().is_none() || call.endpoint.is_some() || call.mcp().is_some() || !call.tools.is_empty() {
        return None;
    }
    Login::of(swaps, &exchange.run, &call.head, call.body.at_hand(&call.head.headers))
}

fn wrong_protocol() -> Refusal {
    Reason::Unavailable.because("This call was admitted for another protocol, so it was not sent.")
}

impl Permit {
    pub fn settings(&self) -> &std::sync::Arc<Settings> {
        &self.snapshot.settings
    }

    pub fn addresses(&self) -> &Addresses {
        &self.addresses
    }

    pub fn target(&self) -> &Target {
        self.addresses.target()
    }

    pub fn credential(&self, name: &str) -> Option<&Credential> {
        let mut all = self.snapshot.profiles.iter().flat_map(|profile| &profile.credentials);
        all.find(|credential| credential.name == name).map(AsRef::as_ref)
    }

    /// One approval releases one call, and one reservation pays for one. Neither is ever written twice.
    pub fn may_repeat(&self, exchange: &Exchange) -> bool {
        !self.is_approved && exchange.reservation.is_none()
    }

    /// A pooled connection can turn out to be dead, and dialling another is a wait after `confirm`. The request has
    /// its real keys by then and cannot go round again, so any change stops it.
    pub async fn confirm_again(&self, Exchange { state, run, .. }: &Exchange) -> Result<(), Refusal> {
        state.store.ready().await?;
        confirm::refuse_changed_tools(&state.store, self.pinned_tools.clone()).await?;
        let mut has_changed = false;
        if let Some(seen) = &self.seen {
            let now = judge::read_progress(state, run, &seen.marks).await?;
            let mut rules = self.snapshot.profiles.iter().flat_map(|profile| &profile.rules);
            let reads_spend =
                rules.any(|rule| rule.when.as_ref().is_some_and(|when| when.reads("run.spent_usd")));
            has_changed = !now.marks.is_empty() || (reads_spend && now.spent != seen.progress.spent);
        }
        run.check_active()?;
        if has_changed || !state.is_current(self.settings()) {
            let why = "The connection was lost, and the policy or the run's marks or spend changed meanwhile. Try again.";
            return Err(Reason::UpstreamFailed.because(why));
        }
        Ok(())
    }
}
