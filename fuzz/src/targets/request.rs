//! A model request is refused, or can be held to a limit with nothing else in it changed.

use bytes::Bytes;
use http::HeaderMap;
use serde_json::Value;
use serde_json::value::RawValue;
use tollgate::approval::card::formatted;
use tollgate::provider::json::{Object, looks_like};
use tollgate::provider::{Format, ModelCall, Route, client_frame};
use tollgate::tool::provider::{find, find_in_free_call, find_in_session};

use super::models::{quote, route};

#[rustfmt::skip]
const EDITED: &[&str] = &[
    "max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict", "stream_options", "generationConfig",
    "inferenceConfig",
];

pub fn check(input: &[u8]) {
    let [format, body @ ..] = input else { return };
    let (route, body) = (route(*format), Bytes::copy_from_slice(body));
    client_frame(&route, body.clone()).ok();
    find_in_free_call("api.test", &body).ok();
    // White space hides no tool.
    let spaced = formatted(&String::from_utf8_lossy(&body));
    if let (Some(tools), Some(spaced)) = (tools(&route, &body), tools(&route, spaced.as_bytes())) {
        assert_eq!(tools, spaced);
    }
    // Nor does a realtime session, which takes the tools of the Responses API.
    let event = [br#"{"type":"session.update","session":"#, &body[..], b"}"].concat();
    if route.format() == Format::Responses
        && let (Some(tools), Ok(in_session)) = (tools(&route, &body), find_in_session("api.test", &event))
        // Some models search by themselves.
        && Object::parse(&body).is_ok_and(|body| body.has("model") == Ok(false))
    {
        assert_eq!(tools, Vec::from_iter(in_session.into_iter().map(|call| (call.name, call.args))));
    }

    let parse = |body| ModelCall::parse(&route, &HeaderMap::new(), body);
    let Ok(call) = parse(body.clone()) else { return };
    if let Some(count) = call.count_request() {
        serde_json::from_slice::<&RawValue>(&count.body).unwrap();
    }
    let bound = quote(&call);
    let (least, most) = (bound.least_output_tokens(), bound.output_tokens());
    let money = bound.worst_case(least.midpoint(most));
    assert!(bound.worst_case(least) <= money && money <= bound.worst_case(most));
    let limit = bound.affordable_output(money).unwrap();
    assert!((least..=most).contains(&limit) && bound.worst_case(limit) <= money);

    let sent = call.body(Some(limit));
    // An object with the most keys that one may have has no room for the limit, and is not sent.
    if sent.is_empty() || body.iter().filter(|byte| **byte == b',').count() > 250 {
        return assert!(body.len() > 1000);
    }
    let limited = parse(sent.clone()).unwrap();
    assert!(quote(&limited).output_tokens() <= limit);
    assert_eq!((limited.model(), unedited(&sent)), (call.model(), unedited(&body)));
}

fn tools(route: &Route, body: &[u8]) -> Option<Vec<(String, Value)>> {
    let found = find(route.format(), "api.test", route.model_in_path(), body).ok()?;
    Some(found.into_iter().map(|call| (call.name, call.args)).collect())
}

fn unedited(body: &[u8]) -> Vec<(String, String)> {
    let object = Object::parse(body).unwrap();
    let kept = object.members().filter(|(key, _)| !EDITED.iter().any(|name| looks_like(key, name)));
    kept.map(|(key, value)| (key.to_owned(), value.get().to_owned())).collect()
}
