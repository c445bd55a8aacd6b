//! Model calls to hosts that nobody declared.

use super::*;
use crate::base::target::Target;

pub fn recognised(url: &str, body: &str) -> Option<Route> {
    let url: Uri = url.parse().unwrap();
    let candidate = PossibleCall::of(&http::Request::post(&url).body(()).unwrap().into_parts().0, false)?;
    let target = Target::from_url(&url).unwrap();
    match candidate.is_confirmed_by(body.as_bytes()).then(|| candidate.into_endpoint(&target, url.path()))? {
        Endpoint::Model(route) => Some(route),
        other => panic!("{other:?}"),
    }
}

#[test]
fn a_call_is_recognised_under_any_base_and_in_any_spelling() {
    let body = small("m", json!({})).to_string();
    for (path, format, model) in [
        ("/team/a/v1/chat/completions", Format::Chat, None),
        ("//v1/Chat/%63ompletions/", Format::Chat, None),
        ("/v1/chat%2Fcompletions", Format::Chat, None),
        ("/v1/chat/x/../completions;a=b", Format::Chat, None),
        ("/openai/deployments/prod/chat/completions", Format::Chat, Some("prod")),
        ("/responses", Format::Responses, None),
        ("/v1/projects/p/locations/l/workspaces/w/invoke/v1/messages", Format::Messages, None),
        ("/gemini/v1beta/models/g:streamGenerateContent", Format::GenerateContent, Some("g")),
        ("/v1internal:generateContent", Format::GenerateContent, None),
        ("/bedrock/model/arn%3Aa%2Fb/converse", Format::Converse, Some("arn:a/b")),
    ] {
        let route = recognised(&format!("https://llm.test{path}"), &body).expect(path);
        assert_eq!((route.format(), route.model_in_path()), (format, model), "{path}");
    }
}

#[test]
fn other_apis_with_the_same_paths_are_left_alone() {
    for (path, body) in [
        ("/surveys/1/responses", r#"{"model": "Civic", "rating": 5}"#),
        ("/v1/messages", r#"{"to": "+1555", "messages": ["hi"]}"#),
        ("/v1/messages", "model=a&messages=b"),
        ("/v1/orders", r#"{"model": "a", "input": "b"}"#),
    ] {
        assert!(recognised(&format!("https://api.test{path}"), body).is_none(), "{path} {body}");
    }
}

#[test]
fn json_that_only_a_lenient_server_reads_is_still_a_call() {
    let body = r#"{"model": "m", "input": "hi", "temperature": NaN}"#;
    let utf16: String = body.chars().flat_map(|c| ['\0', c]).collect();
    for body in [body, &format!("\u{feff}{body}"), &utf16] {
        let route = recognised("https://llm.test/v1/responses", body).unwrap();
        assert!(ModelCall::parse(&route, &HeaderMap::new(), body.to_owned().into()).is_err());
    }
}

#[test]
fn code_assist_is_read_inside_its_wrapping() {
    let body = json!({ "model": "gemini-3.1-pro-preview", "request": { "contents": [] } }).to_string();
    let route = recognised("https://cloudcode-pa.googleapis.com/v1internal:generateContent", &body).unwrap();
    let call = ModelCall::parse(&route, &HeaderMap::new(), body.into()).unwrap();
    let sent: Value = serde_json::from_slice(&call.body(Some(300))).unwrap();
    assert_eq!(sent["request"]["generationConfig"]["maxOutputTokens"], 300);

    let usage = json!({ "promptTokenCount": 1000, "candidatesTokenCount": 100, "totalTokenCount": 1100 });
    let event = json!({ "response": { "candidates": [{ "finishReason": "STOP" }], "usageMetadata": usage } });
    let usage = read(&call, SSE, &sse(&[event]), 7).1.usage.unwrap();
    assert_eq!(quote(&call).cost(&usage), Money::from_usd(0.0032));
}
