//! Real keys in what an agent sends: it has found one somewhere.

use bytes::Bytes;
use http::HeaderMap;

use crate::base::refusal::{Reason, Refusal};
use crate::credential::leak::{self, Leak};
use crate::credential::scrub::Scrubber;
use crate::proxy::exchange::Exchange;
use crate::proxy::state::ProxyState;

/// `text` with the run's stand-ins for the real keys in it, if it has any.
pub fn replaced(Exchange { state, run, .. }: &Exchange, text: &[u8]) -> Option<Bytes> {
    let stand_in = |key| {
        let owners = state.keyring.owners_of(key);
        owners.iter().find_map(|name| run.keys.stand_ins.get(name)).map(String::as_str)
    };
    leak::replace(&state.keyring.scrubber(), text, stand_in).map(Bytes::from)
}

pub fn in_headers(scrubber: &Scrubber, headers: &HeaderMap) -> Option<Leak> {
    let mut texts = headers.iter().flat_map(|(name, value)| [name.as_str().as_bytes(), value.as_bytes()]);
    texts.find_map(|text| scrubber.leaks(text).next())
}

pub fn refusal(state: &ProxyState, leak: &Leak, place: &str) -> Refusal {
    let what = match state.keyring.owners_of(leak.key).first() {
        Some(name) => format!("the real key of the credential {name:?}"),
        None => "a real secret that Tollgate guards".into(),
    };
    Reason::SecretLeak.because(format!("This request was stopped: it has {what} in {place}.")).remedy(
        "Send it without the key, or with the run's stand-in. The agent has read that key somewhere: \
         move it out of the agent's reach, and consider replacing it.",
    )
}
