//! Whatever a plain JSON parser takes for a tool call, a tool list or a sampling request, Tollgate does too.

use http::{HeaderMap, Method};
use serde_json::{Value, json};
use tollgate::approval::card::formatted;
use tollgate::approval::fingerprint;
use tollgate::base::json::parse_unambiguous;
use tollgate::tool::mcp::{Messages, is_recognised_in};
use tollgate::tool::mcp_outline;
use tollgate::tool::mcp_scan::{Finding, Scanner};
use tollgate::tool::mcp_server::{self, FromServer};

use super::cuts::chunks;
use super::json::read_plainly;

pub fn check(input: &[u8]) {
    let is_recognised = is_recognised_in(input);
    mcp_server::in_place_of(&mcp_outline::of(input), "no");
    Messages::without_arguments(input);
    let identity = |body| fingerprint::of_request(&Method::POST, "", &HeaderMap::new(), body);
    let padded = [input, b" "].concat();
    assert_ne!(identity(input), identity(&padded));

    let (mut whole, mut streamed) = (Scanner::for_tool_calls(), Scanner::for_tool_calls());
    whole.push(input);
    chunks(input).into_iter().for_each(|chunk| streamed.push(chunk));
    assert_eq!(whole.finding(), streamed.finding());

    let Some((text, Some(plain))) = read_plainly(input) else { return };
    let all = plain.as_array().map_or(std::slice::from_ref(&plain), Vec::as_slice);
    let is_call = |message: &Value| message.get("jsonrpc").is_some() && message["method"] == "tools/call";
    assert!(is_recognised || !all.iter().any(is_call) || !all.iter().all(Value::is_object));
    assert!(whole.finding() == Finding::Mcp || !all.iter().any(is_call));
    from_client(text, all);
    from_server(input, all);
}

fn from_client(text: &str, plain: &[Value]) {
    let read = |text: &str| Messages::new(parse_unambiguous(text.as_bytes()).ok()?).ok();
    let Some(messages) = read(text) else { return };
    let calls = messages.tool_calls("server");
    for message in plain.iter().filter(|message| message["method"] == "tools/call") {
        let agrees =
            |key, found: &Value| message["params"][key].is_null() || message["params"][key] == *found;
        assert!(
            calls.iter().any(|call| agrees("name", &json!(call.name)) && agrees("arguments", &call.args))
        );
    }
    assert_eq!(read(&formatted(text)).unwrap().identity(), messages.identity());

    let answers = messages.refusal("no", false).unwrap_or(json!([]));
    let answers = answers.as_array().map_or(std::slice::from_ref(&answers), Vec::as_slice);
    assert_eq!(answers.iter().map(|it| it["id"].to_string()).collect::<Vec<_>>(), messages.request_ids());

    let routed = HeaderMap::from_iter([("mcp-name".parse().unwrap(), "read".parse().unwrap())]);
    assert!(messages.check_headers(&routed).is_err() || calls.iter().all(|call| call.name == "read"));
}

fn from_server(input: &[u8], plain: &[Value]) {
    let messages = mcp_server::split(input).unwrap();
    assert_eq!(messages.len(), plain.len());
    for (message, plain) in messages.into_iter().zip(plain) {
        match mcp_server::classify(message) {
            Err(_) => {}
            // These are written out anew.
            Ok(
                FromServer::Sampling(read)
                | FromServer::ToolList(read)
                | FromServer::InputRequired(read)
                | FromServer::Task(read),
            ) => {
                assert_eq!(&read, plain);
            }
            Ok(FromServer::Answer | FromServer::Other) => {
                assert!(plain["method"] != "sampling/createMessage" && !plain["result"]["tools"].is_array());
                assert!(plain["result"]["resultType"] != "input_required");
                assert!(
                    plain["result"]["inputRequests"].is_null() && plain["params"]["inputRequests"].is_null()
                );
            }
        }
    }
}
