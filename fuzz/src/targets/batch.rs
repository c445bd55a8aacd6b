//! A batch is reserved for at least what serde_json reads in its requests, and billed for what its results add up to.
//!
//! The first byte says what each line of the rest is: `0` a request in OpenAI's input file, `1` the parameters of a
//! request to Anthropic, `2` the message in one of Anthropic's results.

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue, Method};
use serde_json::Value;
use tollgate::provider::{BatchFile, Endpoint, ModelCall, Tokens, Usage, known_service};

use super::cuts::chunks;
use super::json::read_plainly;
use super::models::{PRICES, pick, quote};

pub fn check(input: &[u8]) {
    let [kind, rest @ ..] = input else { return };
    let Some((text, _)) = read_plainly(rest) else { return };
    let lines = Vec::from_iter(text.split('\n').filter(|line| !line.trim_ascii().is_empty()));
    pick::<fn(&[&str])>(&[input_file, requests, results], *kind)(&lines);
}

fn endpoint(method: Method, host: &str, path: &str) -> Endpoint {
    known_service(host).unwrap().endpoint(host, &method, path, false)
}

fn parsed(lines: &[&str]) -> Option<Vec<Value>> {
    lines.iter().map(|line| serde_json::from_str(line).ok()).collect()
}

fn sum(values: &[Value], count: impl Fn(&Value) -> Option<u64>) -> u64 {
    values.iter().filter_map(count).fold(0, u64::saturating_add)
}

fn input_file(lines: &[&str]) {
    let content = Bytes::from(lines.join("\n"));
    let kind = HeaderValue::from_static("multipart/form-data; boundary=boundary");
    let part = |name: &str| format!("--boundary\r\nContent-Disposition: form-data; name=\"{name}\"\r\n\r\n");
    let form =
        format!("{}batch\r\n{}{}\r\n--boundary--\r\n", part("purpose"), part("file"), lines.join("\n"));
    let uploaded = BatchFile::content_in(&HeaderMap::from_iter([(CONTENT_TYPE, kind)]), &form.into());
    assert!(uploaded.as_ref() == Some(&content) || lines.iter().any(|line| line.contains("--boundary")));

    let Endpoint::Upload(route) = endpoint(Method::POST, "api.openai.com", "/v1/files") else { panic!() };
    let file = BatchFile::read(&route, &PRICES, &content);
    let reversed = Vec::from_iter(lines.iter().rev().copied()).join("\r\n");
    let again = BatchFile::read(&route, &PRICES, &reversed.into());
    assert_eq!(again.most_usage.as_ref().ok(), file.most_usage.as_ref().ok());

    let (Ok(most), Some(requests)) = (file.most_usage, parsed(lines)) else { return };
    assert!(requests.iter().all(|it| it["body"]["model"].as_str().is_none_or(|model| model == file.model)));
    let output = |request: &Value| {
        let body = Some(&request["body"]).filter(|_| request["url"] == "/v1/chat/completions")?;
        let limit =
            ["max_tokens", "max_completion_tokens"].iter().filter_map(|it| body[it].as_u64()).min()?;
        // No model's own limit is lower.
        Some(limit.min(1000).saturating_mul(body["n"].as_u64().unwrap_or(1)))
    };
    assert!(most.tokens.generated() >= sum(&requests, output));
    assert!(most.tokens.prompt() >= requests.len() as u64);
}

fn requests(lines: &[&str]) {
    let Endpoint::Model(route) = endpoint(Method::POST, "api.anthropic.com", "/v1/messages/batches") else {
        panic!()
    };
    let each = Vec::from_iter(lines.iter().map(|line| format!(r#"{{"custom_id":"a","params":{line}}}"#)));
    let body = format!(r#"{{"requests":[{}]}}"#, each.join(","));
    let (Ok(call), Some(requests)) =
        (ModelCall::parse(&route, &HeaderMap::new(), body.into()), parsed(lines))
    else {
        return;
    };
    let bound = quote(&call);
    if bound.unbounded().is_none() {
        assert!(requests.iter().all(|it| it["model"].as_str().is_none_or(|model| model == call.model())));
        let tokens = Tokens { output: sum(&requests, |it| it["max_tokens"].as_u64()), ..Tokens::default() };
        let usage =
            Usage { tokens, requests: requests.len() as u64, tier: Some("batch".into()), ..Usage::default() };
        assert!(bound.cost(&usage) <= bound.worst_case(bound.output_tokens()));
    }
}

fn results(lines: &[&str]) {
    let endpoint = endpoint(Method::GET, "api.anthropic.com", "/v1/messages/batches/a/results");
    let Endpoint::Stored { route, .. } = endpoint else { panic!() };
    let result = |line: &&str| format!("{{\"result\":{{\"type\":\"succeeded\",\"message\":{line}}}}}\n");
    let billed = |lines: &[&str]| {
        let mut reader = route.reader(&HeaderMap::new());
        for chunk in chunks(String::from_iter(lines.iter().map(result)).as_bytes()) {
            assert_eq!(reader.feed(Bytes::copy_from_slice(chunk)), chunk);
        }
        let tokens = reader.finish().1.usage?.all_tokens();
        Some([tokens.prompt(), tokens.generated()])
    };
    let (Some(all), Some(_)) = (billed(lines), parsed(lines)) else { return };
    let add = |sum: [u64; 2], one: [u64; 2]| [0, 1].map(|at| sum[at].saturating_add(one[at]));
    assert_eq!(all, lines.iter().filter_map(|line| billed(&[line])).fold([0, 0], add));
}
