//! The metrics of paid calls, by model and profile.

use std::collections::HashMap;
use std::sync::atomic::AtomicU64;

use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::registry::Registry;

use super::money::Money;

/// Pairs of a model and a profile. Further ones are all counted as [`OTHER`].
const MAX_PAIRS: usize = 200;
const OTHER: &str = "other";
const TOKEN_KINDS: [&str; 4] = ["input", "cache_read", "cache_write", "output"];
/// For one call, so that absurd usage cannot wrap a counter.
const MAX_TOKENS: u64 = 1 << 32;

type Labels = Vec<(&'static str, String)>;
type Dollars = Counter<f64, AtomicU64>;

pub struct PaidCall<'a> {
    /// From a price list or the config, and never as the agent spelled it.
    pub model: &'a str,
    pub profile: &'a str,
    pub spent: Money,
    pub notional: Money,
    /// In the order of [`TOKEN_KINDS`]. Each token is of one kind.
    pub tokens: [u64; 4],
}

#[derive(Default)]
pub struct ModelMetrics {
    calls: Family<Labels, Counter>,
    spent: Family<Labels, Dollars>,
    notional: Family<Labels, Dollars>,
    tokens: Family<Labels, Counter>,
    /// By profile and then by model, so that a call finds its counters without making their labels.
    known: Mutex<HashMap<String, HashMap<String, Counters>>>,
}

struct Counters {
    calls: Counter,
    spent: Dollars,
    notional: Dollars,
    tokens: [Counter; 4],
}

impl ModelMetrics {
    pub(super) fn new(registry: &mut Registry) -> Self {
        let all = Self::default();
        registry.register("model_calls", "Paid calls that closed here", all.calls.clone());
        registry.register("model_spent_usd", "What they were charged", all.spent.clone());
        registry.register(
            "model_notional_usd",
            "Those on a subscription, at API prices",
            all.notional.clone(),
        );
        registry.register("model_tokens", "Their tokens, each of one kind", all.tokens.clone());
        all
    }

    pub fn count(&self, call: &PaidCall<'_>) {
        let mut known = self.known.lock();
        if let Some(counters) = known.get(call.profile).and_then(|models| models.get(call.model)) {
            return counters.add(call);
        }
        let has_room = known.values().map(HashMap::len).sum::<usize>() < MAX_PAIRS;
        let (model, profile) = if has_room { (call.model, call.profile) } else { (OTHER, OTHER) };
        let models = known.entry(profile.to_owned()).or_default();
        models.entry(model.to_owned()).or_insert_with(|| self.counters(model, profile)).add(call);
    }

    fn counters(&self, model: &str, profile: &str) -> Counters {
        let labels = vec![("model", model.to_owned()), ("profile", profile.to_owned())];
        let of_kind = |kind: &str| [&labels[..], &[("kind", kind.to_owned())]].concat();
        Counters {
            calls: self.calls.get_or_create_owned(&labels),
            spent: self.spent.get_or_create_owned(&labels),
            notional: self.notional.get_or_create_owned(&labels),
            tokens: TOKEN_KINDS.map(|kind| self.tokens.get_or_create_owned(&of_kind(kind))),
        }
    }
}

impl Counters {
    fn add(&self, call: &PaidCall<'_>) {
        self.calls.inc();
        self.spent.inc_by(call.spent.usd());
        self.notional.inc_by(call.notional.usd());
        for (counter, tokens) in self.tokens.iter().zip(call.tokens) {
            counter.inc_by(tokens.min(MAX_TOKENS));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pairs_beyond_the_limit_share_one_series() {
        let mut registry = Registry::default();
        let metrics = ModelMetrics::new(&mut registry);
        for number in 0..MAX_PAIRS + 50 {
            let (model, spent) = (&format!("m{number}"), Money::ZERO);
            metrics.count(&PaidCall { model, profile: "ci", spent, notional: spent, tokens: [u64::MAX; 4] });
        }
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &registry).unwrap();
        assert_eq!(text.matches("model_calls_total{").count(), MAX_PAIRS + 1);
        assert!(text.contains(r#"model_calls_total{model="other",profile="other"} 50"#), "{text}");
        assert!(text.contains(r#"model_calls_total{model="m0",profile="ci"} 1"#), "{text}");
    }
}
