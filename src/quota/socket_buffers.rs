//! Charges a run for the buffers that rustls and hyper keep for a connection. Their size is not exposed, so it is
//! estimated: they grow to the most that was ever read before being passed on, and never shrink.

use std::sync::Arc;

use parking_lot::Mutex;

use super::memory::Allowance;
use crate::base::body::{self, AnyBody, Body};
use crate::base::refusal::Refusal;

/// This much is covered by the fixed charge for a connection or request.
const INCLUDED: usize = 8 << 10;
/// Memory use is about twice the bytes read: a buffer may have doubled, or two layers may each hold a copy.
const COPIES: usize = 2;

pub struct BufferAccount(Mutex<Reading>);

struct Reading {
    /// Bytes read since anything was last passed on.
    pending: usize,
    most: usize,
    /// The most that the layers above can buffer.
    ceiling: usize,
    payer: Option<Allowance>,
}

impl BufferAccount {
    pub fn new(ceiling: usize, payer: impl Into<Option<Allowance>>) -> Arc<Self> {
        Arc::new(Self(Mutex::new(Reading { pending: 0, most: 0, ceiling, payer: payer.into() })))
    }

    pub fn add(&self, bytes: usize) -> Result<(), Refusal> {
        let reading = &mut *self.0.lock();
        reading.pending = reading.ceiling.min(reading.pending + bytes);
        reading.most = reading.most.max(reading.pending);
        reading.charge()
    }

    /// For the body after a head that has just been passed on. It keeps `guard` alive.
    pub fn body(self: &Arc<Self>, body: impl AnyBody, guard: impl Send + Unpin + 'static) -> Body {
        self.passed_on();
        let account = self.clone();
        body::watched(body, move |data| {
            let _kept = &guard;
            data.iter().for_each(|_| account.passed_on());
            Ok(())
        })
    }

    fn passed_on(&self) {
        self.0.lock().pending = 0;
    }

    /// Moves the whole charge to a new payer. An idle pooled connection has none.
    pub fn charge_to(&self, payer: Option<Allowance>) -> Result<(), Refusal> {
        let reading = &mut *self.0.lock();
        (reading.pending, reading.payer) = (0, payer);
        reading.charge()
    }
}

impl Reading {
    fn charge(&mut self) -> Result<(), Refusal> {
        let bytes = COPIES * self.most.saturating_sub(INCLUDED);
        self.payer.as_mut().map_or(Ok(()), |payer| payer.reach(bytes))
    }
}
