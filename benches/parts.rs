//! The parts of the request path that do no I/O, each on the input that `proxies` sends through it.

#[expect(dead_code, reason = "the rest is for the other benchmark")]
#[path = "proxies/payload.rs"]
mod payload;
#[path = "proxies/proxy/rules.rs"]
mod rules;

use std::hint::black_box;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use criterion::{BenchmarkId, Criterion, Throughput};
use http::header::{CONTENT_TYPE, HeaderValue};
use http::{HeaderMap, Method};
use tollgate::base::crypto::hash;
use tollgate::base::target::Target;
use tollgate::config::source::Source;
use tollgate::config::{Config, DEFAULT_PROFILE, Options};
use tollgate::credential::scrub::{Scrubber, StreamScrubber};
use tollgate::policy::action::{Action, Request, RunFacts};
use tollgate::policy::judge;
use tollgate::provider::{Endpoint, ModelCall, Prices, Route, known_service};
use tollgate::store::chain;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> Result<()> {
    let mut criterion = Criterion::default().configure_from_args();
    judging(&mut criterion)?;
    scrubbing(&mut criterion)?;
    quoting(&mut criterion)?;
    metering(&mut criterion)?;
    let record = &payload::ANSWER[..500];
    criterion.bench_function("chain a record", |bencher| {
        bencher.iter(|| chain::link(&[0; 32], 1, Some("run"), black_box(record)));
    });
    criterion.final_summary();
    Ok(())
}

fn judging(criterion: &mut Criterion) -> Result<()> {
    let target = Target::parse(payload::API_HOST, true).map_err(anyhow::Error::msg)?;
    let request = Request {
        method: &Method::POST,
        target: &target,
        path: "/v1/items",
        query: None,
        headers: &HeaderMap::new(),
        json: None,
        is_metered: false,
    };
    let run = RunFacts { profile: DEFAULT_PROFILE, owner: "bench", progress: None };
    let action = Action { request, tool: None, run };
    let mut group = criterion.benchmark_group("judge, rules");
    for count in [10, 100, 1000] {
        let source = Source { text: rules::rules(count), ..Source::default() };
        let profiles = [Config::parse(&source, &Options::default())?.profile(DEFAULT_PROFILE)?.clone()];
        ensure!(judge(&profiles, &action).is_ok_and(|decision| decision.rule_name() == Some(rules::LAST)));
        group.bench_function(BenchmarkId::from_parameter(count), |bencher| {
            bencher.iter(|| judge(&profiles, black_box(&action)));
        });
    }
    Ok(())
}

fn scrubbing(criterion: &mut Criterion) -> Result<()> {
    let packed = Bytes::from(BASE64_STANDARD.encode(&*payload::BINARY));
    for (name, text) in [("binary", &*payload::BINARY), ("text", &*payload::TEXT), ("base64", &packed)] {
        let chunk = text.slice(..60 << 10);
        let mut group = criterion.benchmark_group(format!("scrub {name}, keys"));
        group.throughput(Throughput::Bytes(chunk.len() as u64));
        for count in [2, 20, 200u8] {
            let key = |n: u8| format!("sk-{}", &BASE64_STANDARD.encode(hash([&[n][..]]))[..40]);
            let keys: Vec<_> = (0..count).map(key).collect();
            let mut stream = StreamScrubber::new(Arc::new(Scrubber::new(keys.iter().map(String::as_str))?));
            ensure!(stream.push(key(1).into(), true) != key(1));
            group.bench_function(BenchmarkId::from_parameter(count), |bencher| {
                bencher.iter(|| stream.push(chunk.clone(), true));
            });
        }
    }
    Ok(())
}

fn quoting(criterion: &mut Criterion) -> Result<()> {
    let (route, prices) = (chat_route()?, Prices::new(Vec::new(), None).map_err(anyhow::Error::msg)?);
    let quote =
        |body: &Bytes| prices.quote(&ModelCall::parse(&route, &HeaderMap::new(), body.clone()).ok()?).ok();
    let mut group = criterion.benchmark_group("bound a model call, bytes");
    for size in [4_000, 1_000_000, 10_000_000] {
        let body = payload::chat(size);
        ensure!(quote(&body).is_some());
        group.throughput(Throughput::Bytes(body.len() as u64));
        group.bench_function(BenchmarkId::from_parameter(size), |bencher| bencher.iter(|| quote(&body)));
    }
    Ok(())
}

fn metering(criterion: &mut Criterion) -> Result<()> {
    let call = ModelCall::parse(&chat_route()?, &HeaderMap::new(), payload::streamed_chat());
    let call = call.ok().context("the call was not understood")?;
    let headers = HeaderMap::from_iter([(CONTENT_TYPE, HeaderValue::from_static("text/event-stream"))]);
    let (mut reader, event) = (call.reader(&headers), payload::stamped_event());
    criterion.bench_function("meter an event", |bencher| bencher.iter(|| reader.feed(event.clone())));
    reader.feed(payload::closing_events());
    ensure!(reader.finish().1.usage.is_some());
    Ok(())
}

fn chat_route() -> Result<Route> {
    let service = known_service(payload::MODEL_HOST).context("the host is not metered")?;
    match service.endpoint(payload::MODEL_HOST, &Method::POST, "/v1/chat/completions", false) {
        Endpoint::Model(route) => Ok(route),
        other => bail!("the endpoint is {other:?}"),
    }
}
