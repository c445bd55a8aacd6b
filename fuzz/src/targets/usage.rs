//! A reply passes unchanged and is billed the same, however it arrives. A realtime session is billed for each response
//! that its events report.

use bytes::Bytes;
use http::header::{CONTENT_TYPE, HeaderValue};
use http::{HeaderMap, Method};
use tollgate::base::json::parse_unambiguous;
use tollgate::provider::json::Object;
use tollgate::provider::{Endpoint, Format, ModelCall, Outcome, Session, Usage, known_service, server_frame};

use super::cuts::chunks;
use super::models::{quote, reply, route};

pub fn check(input: &[u8]) {
    let [format, framing, text @ ..] = input else { return };
    if *format == b'R' {
        return realtime(text);
    }
    server_frame(text);
    let (route, (content_type, body)) = (route(*format), reply(*framing, text));
    let request = match route.format() {
        Format::Messages => r#"{"model":"claude-sonnet-4-5","stream":true}"#,
        _ => r#"{"model":"gpt-4o","stream":true}"#,
    };
    let call = ModelCall::parse(&route, &HeaderMap::new(), request.into()).unwrap();
    let headers = HeaderMap::from_iter([(CONTENT_TYPE, HeaderValue::from_static(content_type))]);

    let (sent, outcome) = read(&call, &headers, &[&body]);
    assert_eq!(read(&call, &headers, &chunks(&body)), (sent.clone(), outcome.clone()));
    if call.reader(&headers).edits() {
        // Only the usage that Tollgate asked for is left out.
        let mut given = body.iter();
        assert!(sent.iter().all(|byte| given.any(|other| other == byte)));
        assert!(sent == body || body.contains(&b'\\') || body.windows(5).any(|word| word == b"usage"));
    } else {
        assert_eq!(sent, body);
    }

    let Some(usage) = outcome.usage else { return };
    let (quote, mut longer) = (quote(&call), usage.clone());
    longer.tokens.output = longer.tokens.output.saturating_add(1000);
    assert!(quote.cost(&usage) <= quote.cost(&longer));
    let recorded: Usage = serde_json::from_str(&serde_json::to_string(&usage).unwrap()).unwrap();
    assert_eq!((recorded.tokens, recorded.extra_passes), (usage.tokens, usage.extra_passes));
}

/// For an input that starts with `R`. Each line is an event of the server's.
fn realtime(text: &[u8]) {
    const HOST: &str = "api.openai.com";
    let endpoint = known_service(HOST).unwrap().endpoint(HOST, &Method::GET, "/v1/realtime", true);
    let Endpoint::Realtime(route) = endpoint else { panic!("a session is {endpoint:?}") };
    let (quote, mut session) =
        (quote(&ModelCall::of_session(&route, "model=gpt-realtime").unwrap()), Session::default());
    for line in text.split(|byte| *byte == b'\n') {
        let (tokens, cost) = (session.usage.tokens, session.cost);
        session.read(&quote, line);
        assert!(cost <= session.cost && session.cost <= session.estimated_cost());
        let (Ok(event), Ok(_)) = (parse_unambiguous(line), Object::parse(line)) else { continue };
        assert!(event["type"] != "response.created" || !session.is_fully_reported());
        let usage = &event["response"]["usage"];
        if event["type"] == "response.done" && usage["seconds"].is_null() {
            let [input, output] = ["input_tokens", "output_tokens"].map(|it| usage[it].as_u64().unwrap_or(0));
            assert!(session.usage.tokens.prompt() >= tokens.prompt().saturating_add(input));
            assert!(session.usage.tokens.generated() >= tokens.generated().saturating_add(output));
        }
    }

    let mut asked = Session::default();
    asked.read_sent(text);
    let is_request = parse_unambiguous(text).is_ok_and(|event| event["type"] == "response.create");
    assert!(!is_request || !asked.is_fully_reported());
}

fn read(call: &ModelCall, headers: &HeaderMap, chunks: &[&[u8]]) -> (Vec<u8>, Outcome) {
    let (mut reader, mut sent) = (call.reader(headers), Vec::new());
    for chunk in chunks {
        sent.extend_from_slice(&reader.feed(Bytes::copy_from_slice(chunk)));
    }
    let (tail, outcome) = reader.finish();
    ([&sent, &tail[..]].concat(), outcome)
}
