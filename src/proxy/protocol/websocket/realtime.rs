//! A realtime session, which is one model call. It is closed once it has spent what was set aside for it.

use parking_lot::Mutex;

use crate::base::money::Money;
use crate::base::refusal::{Reason, Refusal};
use crate::provider::{Quote, Session};
use crate::proxy::admit::{Billing, Permit};
use crate::proxy::exchange::Exchange;
use crate::spend::reservation::Charge;

pub struct SessionMeter<'a> {
    quote: &'a Quote,
    /// None if no budget applies.
    reserved: Option<Money>,
    session: Mutex<Session>,
}

impl<'a> SessionMeter<'a> {
    /// None if this socket is not a realtime session.
    pub fn new(exchange: &Exchange, permit: &'a Permit) -> Option<Self> {
        let Billing::Model(metered) = &permit.billing else { return None };
        Some(Self {
            quote: &metered.quote,
            reserved: exchange.record.reserved_usd,
            session: Mutex::default(),
        })
    }

    pub fn read(&self, event: &[u8]) {
        self.session.lock().read(self.quote, event);
    }

    pub fn read_sent(&self, event: &[u8]) {
        self.session.lock().read_sent(event);
    }

    /// Why the session must end, if it must.
    pub fn exhausted(&self) -> Option<Refusal> {
        let cost = self.session.lock().cost;
        let reserved = self.reserved.filter(|reserved| cost > Money::ZERO && cost >= *reserved)?;
        let message = format!("The realtime session has spent the {reserved} that was set aside for it.");
        Some(
            Reason::BudgetExhausted
                .because(message)
                .remedy("To allow more, raise `reserve_usd` on a rule for it."),
        )
    }

    /// A session that ended within a response is charged its reservation, unless it has likely cost more.
    pub fn settle(self, exchange: &mut Exchange) {
        let session = self.session.into_inner();
        let estimate = session.estimated_cost();
        if session.is_fully_reported() || self.reserved.is_some_and(|reserved| estimate >= reserved) {
            exchange.charge = Charge::Exactly(estimate);
        }
        exchange.record.notional_usd = exchange.is_notional.then_some(session.cost);
        exchange.record.usage = serde_json::to_value(session.usage).ok().map(Into::into);
    }
}
