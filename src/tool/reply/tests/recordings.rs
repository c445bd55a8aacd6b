//! Replies that providers really sent.

use super::*;
use crate::provider::{Endpoint, known_service};

#[derive(serde::Deserialize)]
struct Recording {
    id: String,
    url: String,
    request: Value,
    reply: String,
    tool_calls: Vec<String>,
}

#[test]
#[ignore = "needs ../shared/recordings"]
fn every_recorded_call_is_found_and_can_be_denied() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../shared/recordings/exchanges.jsonl");
    let mut total = 0;
    for line in std::fs::read_to_string(path).unwrap().lines() {
        let Recording { id, url, request, reply, tool_calls } = serde_json::from_str(line).unwrap();
        let url: http::Uri = url.parse().unwrap();
        let host = url.host().unwrap();
        let endpoint = known_service(host).unwrap().endpoint(host, &http::Method::POST, url.path(), false);
        let Endpoint::Model(route) = endpoint else { panic!("{id}") };
        let case = case(route.format());
        let request = request.to_string();
        crate::tool::provider::find(route.format(), host, None, request.as_bytes()).expect(&id);

        let mut calls = case.calls(reply.as_bytes());
        assert!(calls.iter().all(|(_, args)| args.is_object()), "{id}: {calls:?}");
        // The recordings list only functions, and one reply asks the client to search its tools.
        calls.retain(|(name, _)| name != "tool_search" || tool_calls.contains(name));
        assert_eq!(
            calls.iter().map(|(name, _)| name).collect::<Vec<_>>(),
            Vec::from_iter(&tool_calls),
            "{id}"
        );
        total += calls.len();

        let denied = case.feed(reply.as_bytes(), 97, true, |_| true);
        assert_eq!((denied.error, case.calls(&denied.sent)), (None, Vec::new()), "{id}");
        assert!(calls.is_empty() || String::from_utf8(denied.sent).unwrap().contains(NOTICE), "{id}");
    }
    println!("{total} calls");
    assert!(total >= 220);
}
