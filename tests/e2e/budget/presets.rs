//! Every provider's preset, in each of its wire formats: plain and streamed, each also compressed.

use aws_smithy_types::event_stream::{Header, HeaderValue, Message};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;

use super::*;

/// Preset, key variable, key header, wire format and URL. A path's streamed ending follows a `|`.
const ENDPOINTS: &str = "
    openai OPENAI_API_KEY authorization chat api.openai.com/v1/chat/completions
    openai OPENAI_API_KEY authorization responses api.openai.com/v1/responses
    openai OPENAI_API_KEY authorization embeddings api.openai.com/v1/embeddings
    azure-openai AZURE_OPENAI_API_KEY api-key chat acme.openai.azure.com/openai/deployments/test-model/chat/completions?api-version=1
    azure-openai AZURE_OPENAI_API_KEY api-key responses acme.openai.azure.com/openai/v1/responses
    anthropic ANTHROPIC_API_KEY x-api-key messages api.anthropic.com/v1/messages
    gemini GEMINI_API_KEY x-goog-api-key generate generativelanguage.googleapis.com/v1beta/models/test-model:generateContent|streamGenerateContent?alt=sse
    gemini GEMINI_API_KEY x-goog-api-key interactions generativelanguage.googleapis.com/v1beta/interactions
    vertex GOOGLE_OAUTH_ACCESS_TOKEN authorization generate aiplatform.googleapis.com/v1/projects/p/locations/global/publishers/google/models/test-model:generateContent|streamGenerateContent?alt=sse
    vertex GOOGLE_OAUTH_ACCESS_TOKEN authorization messages aiplatform.googleapis.com/v1/projects/p/locations/global/publishers/anthropic/models/test-model:rawPredict|streamRawPredict
    bedrock AWS_BEARER_TOKEN_BEDROCK authorization converse bedrock-runtime.us-east-1.amazonaws.com/model/test-model/converse|converse-stream
    bedrock AWS_BEARER_TOKEN_BEDROCK authorization messages bedrock-runtime.us-east-1.amazonaws.com/model/test-claude/invoke|invoke-with-response-stream
    openrouter OPENROUTER_API_KEY authorization chat openrouter.ai/api/v1/chat/completions
    groq GROQ_API_KEY authorization chat api.groq.com/openai/v1/chat/completions
    mistral MISTRAL_API_KEY authorization chat api.mistral.ai/v1/chat/completions
    deepseek DEEPSEEK_API_KEY authorization chat api.deepseek.com/chat/completions
    xai XAI_API_KEY authorization chat api.x.ai/v1/chat/completions
    together TOGETHER_API_KEY authorization chat api.together.xyz/v1/chat/completions
    dashscope DASHSCOPE_API_KEY authorization chat dashscope-intl.aliyuncs.com/compatible-mode/v1/chat/completions";

const PRICES: &str = "price = [
    { model = 'test-model', input_per_mtok = 100.0, output_per_mtok = 1000.0 },
    { model = 'test-claude', input_per_mtok = 100.0, output_per_mtok = 1000.0 },
]";
const KEY: &str = "real-provider-key-0123456789abcdefghij";

/// A request, its whole reply and its streamed reply. Each reads 10 tokens, and all but embeddings write 7.
fn exchange(format: &str, stream: bool) -> (Value, Value, Vec<Value>) {
    let request = |fields| with(json!({ "model": "test-model", "stream": stream }), fields);
    let usage = json!({ "input_tokens": 10, "output_tokens": 7 });
    let (request, whole) = match format {
        "chat" => (
            request(json!({ "messages": [], "max_tokens": 100 })),
            json!({ "choices": [{ "finish_reason": "stop" }], "usage": { "prompt_tokens": 10, "completion_tokens": 7 } }),
        ),
        "embeddings" => (
            request(json!({ "input": "Hi" })),
            json!({ "usage": { "prompt_tokens": 10, "total_tokens": 10 } }),
        ),
        "responses" => (
            Api::Responses.request(stream),
            json!({ "object": "response", "status": "completed", "usage": usage }),
        ),
        "messages" => (
            Api::Messages.request(stream),
            json!({ "type": "message", "stop_reason": "end_turn", "usage": usage }),
        ),
        "generate" => (
            json!({ "contents": [], "generationConfig": { "maxOutputTokens": 100 } }),
            json!({
                "candidates": [{ "finishReason": "STOP" }],
                "usageMetadata": { "promptTokenCount": 10, "candidatesTokenCount": 3, "thoughtsTokenCount": 4, "totalTokenCount": 17 },
            }),
        ),
        "interactions" => (
            request(json!({ "input": "Hi", "generation_config": { "max_output_tokens": 100 } })),
            json!({ "status": "completed", "usage": { "total_input_tokens": 10, "total_output_tokens": 7, "total_tokens": 17 } }),
        ),
        _ => (
            json!({ "messages": [], "inferenceConfig": { "maxTokens": 100 } }),
            json!({ "usage": { "inputTokens": 10, "outputTokens": 7 } }),
        ),
    };
    let events = match format {
        "responses" => vec![json!({ "type": "response.completed", "response": whole })],
        "interactions" => vec![json!({ "event_type": "interaction.completed", "interaction": whole })],
        "messages" => super::pricing::claude(json!({ "input_tokens": 10, "output_tokens": 1 }), &[7]),
        _ => vec![whole.clone()],
    };
    (request, whole, events)
}

fn aws_events(events: &[Value]) -> Vec<u8> {
    let mut stream = Vec::new();
    for event in events {
        let (name, payload) = match event.get("type") {
            Some(_) => ("chunk", json!({ "bytes": BASE64_STANDARD.encode(event.to_string()) })),
            None => ("metadata", event.clone()),
        };
        let name = Header::new(":event-type", HeaderValue::String(name.into()));
        let message = Message::new(payload.to_string()).add_header(name);
        aws_smithy_eventstream::frame::write_message_to(&message, &mut stream).unwrap();
    }
    stream
}

/// Sends the four kinds of call, and checks what the agent gets and what each costs.
async fn check(tollgate: Tollgate, format: &str, url: &str, key: Option<(&str, &'static str)>) {
    let replies = Journal::<(&'static str, Vec<u8>, bool)>::default();
    let next = replies.clone();
    let origin = Origin::new(Transport::Tls, move |_| {
        std::future::ready(match next.all().pop().unwrap() {
            (kind, body, true) => {
                respond(200, &[("content-type", kind), ("content-encoding", "gzip")], full(gzip(&body)))
            }
            (kind, body, false) => respond(200, &[("content-type", kind)], full(body)),
        })
    })
    .await;
    let gate = tollgate.route(&format!("{}:443", url.split('/').next().unwrap()), &origin).start().await;
    for (stream, compressed) in [(false, false), (false, true), (true, false), (true, true)] {
        let stream = stream && format != "embeddings";
        let (request, whole, events) = exchange(format, stream);
        let (kind, body) = match (stream, url.starts_with("bedrock")) {
            (false, _) => ("application/json", whole.to_string().into_bytes()),
            (true, false) => ("text/event-stream", sse(&events).into_bytes()),
            (true, true) => ("application/vnd.amazon.eventstream", aws_events(&events)),
        };
        replies.push((kind, body.clone(), compressed));
        let url = match url.split_once('|') {
            Some((plain, ending)) if stream => {
                format!("{}{ending}", &plain[..=plain.rfind([':', '/']).unwrap()])
            }
            Some((plain, _)) => plain.to_owned(),
            None => url.to_owned(),
        };
        let mut call = post_json(&format!("https://{url}"), request).header("accept-encoding", "gzip");
        if let Some((variable, header)) = key {
            let stand_in = &gate.agent.env[variable];
            call =
                if header == "authorization" { call.bearer(stand_in) } else { call.header(header, stand_in) };
        }

        assert_eq!(gate.agent.send(call).await.assert_ok().body, body, "{url}");
        if let Some((_, header)) = key {
            assert_contains(origin.requests().last().unwrap().header(header).unwrap(), KEY);
        }
    }
    for record in gate.audited_requests(4).await {
        let expected = if format == "embeddings" { 0.001 } else { 0.008 };
        assert!((usd(&record["cost_usd"]) - expected).abs() < 1e-8, "{record}");
    }
}

#[tokio::test]
async fn every_preset_allows_swaps_and_meters_its_calls() {
    for line in ENDPOINTS.trim().lines() {
        let [preset, variable, header, format, url] = line.split_whitespace().collect::<Vec<_>>()[..] else {
            panic!("{line}")
        };
        let tollgate = Tollgate::new(&format!("policy.presets = '{preset}'\n{PRICES}"))
            .env(variable, KEY)
            .env("AZURE_OPENAI_ENDPOINT", "https://acme.openai.azure.com/");
        check(tollgate, format, url, Some((variable, header))).await;
    }
}

#[tokio::test]
async fn a_compatible_server_is_metered_through_config() {
    let config = format!("meter = [{{ host = 'api.test', api = 'openai' }}]\n{PRICES}\n{ALLOW_API}");
    check(Tollgate::new(&config), "chat", "api.test/team/v1/chat/completions", None).await;
}
