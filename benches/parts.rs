//! The parts of the request path that do no I/O, each on the input that `proxies` sends through it.
//! An argument selects those whose name contains it.

#[expect(dead_code, reason = "the rest is for the other benchmark")]
#[path = "proxies/payload.rs"]
mod payload;
#[path = "proxies/proxy/rules.rs"]
mod rules;

use std::hint::black_box;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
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

const SAMPLES: usize = 51;
/// Long enough that reading the clock does not count.
const SHORTEST_SAMPLE: Duration = Duration::from_millis(20);

fn main() -> Result<()> {
    judging()?;
    scrubbing()?;
    quoting()?;
    metering()?;
    let record = &payload::ANSWER[..500];
    measure("chain a record", None, || chain::link(&[0; 32], 1, Some("run"), black_box(record)));
    Ok(())
}

/// Prints the median time of a call, its quartiles, and the throughput if a call handles `bytes`.
fn measure<T>(name: &str, bytes: Option<usize>, mut call: impl FnMut() -> T) {
    if std::env::args().skip(1).any(|filter| !filter.starts_with('-') && !name.contains(&filter)) {
        return;
    }
    let mut time = |calls: u32| {
        let began = Instant::now();
        (0..calls).for_each(|_| drop(black_box(call())));
        began.elapsed()
    };
    // The first call fills caches, and would pass for a whole sample.
    time(1);
    let calls =
        (0..30).map(|power| 1 << power).find(|&calls| time(calls) >= SHORTEST_SAMPLE).unwrap_or(1 << 30);
    let mut samples: Vec<_> = (0..SAMPLES).map(|_| time(calls) / calls).collect();
    samples.sort_unstable();
    let [low, median, high] = [1, 2, 3].map(|quartile| samples[SAMPLES * quartile / 4]);
    let rate = bytes.map(|bytes| format!(", {:.0} MB/s", bytes as f64 / median.as_secs_f64() / 1e6));
    println!("{name:40} {median:.2?} ({low:.2?} to {high:.2?}){}", rate.unwrap_or_default());
}

fn judging() -> Result<()> {
    let target = Target::parse(payload::API_HOST, true).map_err(anyhow::Error::msg)?;
    let request = Request {
        method: &Method::POST,
        target: &target,
        path: "/v1/items",
        query: None,
        headers: &HeaderMap::new(),
        json: None,
        form: None,
        is_metered: false,
    };
    let run = RunFacts { profile: DEFAULT_PROFILE, owner: "bench", is_contained: false, progress: None };
    let action = Action { request, tool: None, run };
    for count in [10, 100, 1000] {
        let source = Source { text: rules::rules(count), ..Source::default() };
        let profiles = [Config::parse(&source, &Options::default())?.profile(DEFAULT_PROFILE)?.clone()];
        ensure!(judge(&profiles, &action).is_ok_and(|decision| decision.rule_name() == Some(rules::LAST)));
        measure(&format!("judge, {count} rules"), None, || judge(&profiles, black_box(&action)));
    }
    Ok(())
}

fn scrubbing() -> Result<()> {
    let packed = Bytes::from(BASE64_STANDARD.encode(&*payload::BINARY));
    for (name, text) in [("binary", &*payload::BINARY), ("text", &*payload::TEXT), ("base64", &packed)] {
        let chunk = text.slice(..60 << 10);
        for count in [2, 20, 200u8] {
            let key = |n: u8| format!("sk-{}", &BASE64_STANDARD.encode(hash([&[n][..]]))[..40]);
            let keys: Vec<_> = (0..count).map(key).collect();
            let mut stream = StreamScrubber::new(Arc::new(Scrubber::new(keys.iter().map(String::as_str))?));
            ensure!(stream.push(key(1).into(), true) != key(1));
            measure(&format!("scrub {name}, {count} keys"), Some(chunk.len()), || {
                stream.push(chunk.clone(), true)
            });
        }
    }
    Ok(())
}

fn quoting() -> Result<()> {
    let (route, prices) = (chat_route()?, Prices::new(Vec::new(), None).map_err(anyhow::Error::msg)?);
    let quote =
        |body: &Bytes| prices.quote(&ModelCall::parse(&route, &HeaderMap::new(), body.clone()).ok()?).ok();
    for size in [4_000, 1_000_000, 10_000_000] {
        let body = payload::chat(size);
        ensure!(quote(&body).is_some());
        measure(&format!("bound a model call, {size} bytes"), Some(body.len()), || quote(&body));
    }
    Ok(())
}

fn metering() -> Result<()> {
    let call = ModelCall::parse(&chat_route()?, &HeaderMap::new(), payload::streamed_chat());
    let call = call.ok().context("the call was not understood")?;
    let headers = HeaderMap::from_iter([(CONTENT_TYPE, HeaderValue::from_static("text/event-stream"))]);
    let (mut reader, event) = (call.reader(&headers), payload::stamped_event());
    measure("meter an event", None, || reader.feed(event.clone()));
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
