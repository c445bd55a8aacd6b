//! A reply passes unchanged and is billed the same, however it arrives.

use bytes::Bytes;
use http::HeaderMap;
use http::header::{CONTENT_TYPE, HeaderValue};
use tollgate::provider::{Format, ModelCall, Outcome, Usage, server_frame};

use super::cuts::chunks;
use super::models::{quote, reply, route};

pub fn check(input: &[u8]) {
    let [format, framing, text @ ..] = input else { return };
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

fn read(call: &ModelCall, headers: &HeaderMap, chunks: &[&[u8]]) -> (Vec<u8>, Outcome) {
    let (mut reader, mut sent) = (call.reader(headers), Vec::new());
    for chunk in chunks {
        sent.extend_from_slice(&reader.feed(Bytes::copy_from_slice(chunk)));
    }
    let (tail, outcome) = reader.finish();
    ([&sent, &tail[..]].concat(), outcome)
}
