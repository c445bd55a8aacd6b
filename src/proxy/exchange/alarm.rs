//! Telling an exchange why its request was stopped, from a body or a socket that may outlast it.

use std::sync::{Arc, OnceLock, Weak};

use super::Exchange;
use crate::base::refusal::Refusal;
use crate::proxy::state::ProxyState;
use crate::run::Run;

pub struct Alarm {
    pub state: Arc<ProxyState>,
    pub run: Arc<Run>,
    action: Option<String>,
    exchange: Weak<OnceLock<Refusal>>,
}

impl Alarm {
    pub fn of(exchange: &Exchange) -> Self {
        Self {
            state: exchange.state.clone(),
            run: exchange.run.clone(),
            action: exchange.record.action.clone(),
            exchange: Arc::downgrade(&exchange.broken_off),
        }
    }

    pub fn raise(&self, refusal: Refusal) {
        match self.exchange.upgrade() {
            Some(cause) => drop(cause.set(refusal)),
            // An upload can outlast its reply, and then the refusal gets a record of its own.
            None => {
                let mut late = Exchange::open(self.state.clone(), self.run.clone());
                late.record.action.clone_from(&self.action);
                late.note(refusal);
            }
        }
    }
}
