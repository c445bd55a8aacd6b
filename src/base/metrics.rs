//! What `/metrics` shows. Labels take their values from the source, the price lists or the config, never from an agent.

use std::sync::LazyLock;
use std::sync::atomic::AtomicU64;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::{Metric, Registry};

use super::model_metrics::ModelMetrics;
use super::refusal::Reason;

pub static METRICS: LazyLock<Metrics> = LazyLock::new(Metrics::new);

pub struct Metrics {
    pub requests: Counter,
    pub requests_open: Gauge,
    pub request_seconds: Histogram,
    refusals: Family<[(&'static str, &'static str); 1], Counter>,
    pub spent_usd: Counter<f64, AtomicU64>,
    pub models: ModelMetrics,
    pub commit_seconds: Histogram,
    pub store_up: Gauge,
    pub config_stale: Gauge,
    pub runs_active: Gauge,
    pub approvals_pending: Gauge,
    pub export_backlog: Gauge,
    registry: Registry,
}

impl Metrics {
    fn new() -> Self {
        fn add<M: Metric + Clone>(registry: &mut Registry, name: &str, help: &str, metric: M) -> M {
            registry.register(name, help, metric.clone());
            metric
        }
        let mut registry = Registry::with_prefix("tollgate");
        let all = &mut registry;
        let gauge = |all: &mut Registry, name, help| add(all, name, help, Gauge::default());
        let requests = Histogram::new([0.005, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0, 30.0, 120.0, 600.0]);
        let commits = Histogram::new([0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 5.0]);
        Self {
            requests: add(all, "requests", "Requests of runs that have closed", Counter::default()),
            requests_open: gauge(all, "requests_open", "Requests that are held, waiting or streaming"),
            request_seconds: add(all, "request_duration_seconds", "From head to end of reply", requests),
            refusals: add(all, "refusals", "Refusals by reason code", Family::default()),
            spent_usd: add(all, "spent_usd", "The cost of calls that closed here", Counter::default()),
            models: ModelMetrics::new(all),
            commit_seconds: add(all, "store_commit_duration_seconds", "With the wait for the lock", commits),
            store_up: gauge(all, "store_up", "1 while the store works"),
            config_stale: gauge(all, "config_stale", "1 while the config file is invalid and not in force"),
            runs_active: gauge(all, "runs_active", "In the whole store"),
            approvals_pending: gauge(all, "approvals_pending", "In the whole store"),
            export_backlog: gauge(all, "audit_export_backlog", "Records that OTLP has yet to deliver"),
            registry,
        }
    }

    pub fn count_refusal(&self, reason: Reason) {
        self.refusals.get_or_create(&[("reason", reason.code())]).inc();
    }

    /// In the OpenMetrics text format.
    pub fn text(&self) -> String {
        let mut text = String::new();
        // Writing to a string cannot fail.
        prometheus_client::encoding::text::encode(&mut text, &self.registry).ok();
        text
    }
}
