//! Rate limiting of failed sign-ins.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv6Addr};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::admin::api::problem::{Code, Problem};

const MAX_FAILURES: u32 = 20;
const FAILURES_WITHIN: Duration = Duration::from_secs(60);
const MAX_ADDRESSES: usize = 10_000;

/// Wrong guesses by address, in the current minute.
#[derive(Default)]
pub struct FailedSignIns(Mutex<(Option<Instant>, HashMap<IpAddr, u32>)>);

impl FailedSignIns {
    /// Past the limit a right guess is refused like a wrong one, or the limit would not slow a search.
    pub fn attempt(&self, peer: IpAddr, is_right: bool) -> Result<(), Problem> {
        let (peer, (since, counts)) = (network(peer), &mut *self.0.lock());
        if since.is_none_or(|since| since.elapsed() >= FAILURES_WITHIN) || counts.is_empty() {
            (*since, *counts) = (Some(Instant::now()), HashMap::new());
        }
        if counts.len() >= MAX_ADDRESSES || counts.get(&peer).is_some_and(|count| *count >= MAX_FAILURES) {
            return Err(
                Code::RateLimited.because("too many failed sign-ins; wait a minute, or use a sign-in link")
            );
        }
        if !is_right {
            *counts.entry(peer).or_default() += 1;
        }
        Ok(())
    }

    /// Takes back an attempt that was counted as wrong before its outcome was known.
    pub fn undo_attempt(&self, peer: IpAddr) {
        if let Some(count) = self.0.lock().1.get_mut(&network(peer)) {
            *count = count.saturating_sub(1);
        }
    }
}

/// One IPv6 host can use every address of its /64.
pub fn network(peer: IpAddr) -> IpAddr {
    match peer.to_canonical() {
        IpAddr::V6(ip) => Ipv6Addr::from_bits(ip.to_bits() >> 64 << 64).into(),
        ip => ip,
    }
}
