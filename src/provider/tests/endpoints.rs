//! Which requests are metered, free or neither.

use super::*;

fn kind(endpoint: &Endpoint) -> String {
    match endpoint {
        Endpoint::Model(route) => format!("{:?}", route.format()),
        Endpoint::Stored { id, .. } => format!("Stored {id}"),
        Endpoint::Socket(_) => "Socket".to_owned(),
        Endpoint::Realtime(_) => "Realtime".to_owned(),
        Endpoint::Upload(_) => "Upload".to_owned(),
        other => format!("{other:?}"),
    }
}

#[test]
fn paths_are_matched_exactly() {
    let table = "
        POST eu.api.openai.com/v1/chat/completions Chat
        POST api.openai.com/v1/responses/input_tokens Free
        GET api.openai.com/v1/models/gpt-4o Free
        GET api.openai.com/v1/responses/resp_1 Stored resp_1
        POST api.openai.com/v1/responses/resp_1/cancel Stored resp_1
        POST api.openai.com/v1/responses/compact Responses
        POST api.openai.com/v1/batches Task(FileBatch)
        GET api.openai.com/v1/batches/batch_1 Stored batch_1
        POST api.openai.com/v1/files Upload
        POST api.openai.com/v1/conversations Free
        POST api.openai.com/v1/traces/ingest Storage
        POST api.openai.com/v1/videos Unmetered
        POST api.mistral.ai/v1/conversations Unmetered
        POST chatgpt.com/backend-api/codex/alpha/search Task(Search)
        POST generativelanguage.googleapis.com/upload/v1beta/files Storage
        POST aiplatform.googleapis.com/v1/publishers/google/models/text-embedding-005:predict Task(TextEmbedding)
        POST aiplatform.googleapis.com/v1/publishers/google/models/imagen-4.0:predict Unmetered
        POST api.openai.com/v1/chat/completions/ Unmetered
        POST api.openai.com/v1//chat/completions Unmetered
        POST api.openai.com/v1/Chat/Completions Unmetered
        POST api.openai.com/v1/chat/%63ompletions Unmetered
        POST api.openai.com/v1/threads/t/messages Unmetered
        POST api.openai.com/v1/engines/gpt-5/chat/completions Unmetered
        GET api.openai.com/v1/models/../files Unmetered
        GET api.openai.com/v1/models/%2e%2e%2ffiles Unmetered
        POST api.mistral.ai/v1/moderations Unmetered
        POST api.anthropic.com/v1/messages/batches Task(MessageBatch)
        POST api.deepseek.com/chat/completions Chat
        POST api.deepseek.com/anthropic/v1/messages Messages
        POST r.openai.azure.com/openai/deployments/d/embeddings Embeddings
        POST r.openai.azure.com/openai/v1/responses Responses
        POST generativelanguage.googleapis.com/v1beta/models/m:countTokens Free
        POST generativelanguage.googleapis.com/v1beta/models/m:predictLongRunning Unmetered
        GET generativelanguage.googleapis.com/v1beta/models/m:generateContent Unmetered
        POST aiplatform.googleapis.com/v1/projects/p/locations/l/publishers/anthropic/models/c@1:rawPredict Messages
        POST bedrock-runtime.eu-west-1.amazonaws.com/model/amazon.nova-pro-v1%3A0/invoke Invoke";
    for line in table.lines().skip(1) {
        let [method, url, expected] = line.trim().splitn(3, ' ').collect::<Vec<_>>()[..] else {
            panic!("{line}")
        };
        assert_eq!(kind(&endpoint(method.parse().unwrap(), &format!("https://{url}"))), expected, "{line}");
    }
}

#[test]
fn only_responses_and_realtime_may_be_a_websocket() {
    let service = known_service("api.openai.com").unwrap();
    let upgrade = |path| kind(&service.endpoint("api.openai.com", &Method::GET, path, true));
    assert_eq!(
        ["/v1/responses", "/v1/realtime", "/v1/models"].map(upgrade),
        ["Socket", "Realtime", "Unmetered"]
    );
}

#[test]
fn lookalike_hosts_are_not_known() {
    for host in ["api.openai.com.example.org", "xapi.openai.com", "x-aiplatform.storage.googleapis.com"] {
        assert_eq!(known_service(host), None, "{host}");
    }
}

#[test]
fn a_users_own_host_may_have_any_base_path_and_aliases() {
    let models = [("prod".to_owned(), "gpt-4o".to_owned())].into();
    let service = Service { api: Api::Azure, provider: None, models };
    let path = "/team/a/openai/deployments/prod/chat/completions";
    let Endpoint::Model(route) = service.endpoint("llm.example.org", &Method::POST, path, false) else {
        panic!()
    };
    let call =
        ModelCall::parse(&route, &HeaderMap::new(), small("gpt-4o-mini", json!({})).to_string().into());
    assert_eq!(call.unwrap().model(), "gpt-4o");
}

#[test]
fn provider_presets_allow_nothing_that_is_unmetered() {
    let list = |value: &toml::Value| match value {
        toml::Value::Array(items) => items.iter().map(|item| item.as_str().unwrap().to_owned()).collect(),
        one => vec![one.as_str().unwrap().to_owned()],
    };
    let names = "openai anthropic azure-openai gemini vertex bedrock openrouter groq mistral deepseek xai together dashscope";
    for name in names.split(' ') {
        let file = format!("{}/config/presets/{name}.toml", env!("CARGO_MANIFEST_DIR"));
        let preset: toml::Table = toml::from_str(&std::fs::read_to_string(file).unwrap()).unwrap();
        for rule in
            preset["rule"].as_array().unwrap().iter().filter(|rule| rule["action"].as_str() == Some("allow"))
        {
            let Some(method) = rule.get("method").and_then(toml::Value::as_str) else { continue };
            for host in list(&rule["host"]) {
                let host = host.replace("${AZURE_OPENAI_ENDPOINT}", "r.openai.azure.com").replace('*', "x");
                let service = known_service(&host).unwrap();
                for path in list(&rule["path"]) {
                    let websocket =
                        method == "GET" && (path.ends_with("/responses") || path.ends_with("/realtime"));
                    let found =
                        service.endpoint(&host, &method.parse().unwrap(), &path.replace('*', "x"), websocket);
                    assert_ne!(kind(&found), "Unmetered", "{method} {host}{path}");
                }
            }
        }
    }
}

#[test]
fn errors_put_the_message_where_each_sdk_looks() {
    for api in [Api::OpenAi, Api::Azure, Api::Anthropic, Api::Gemini] {
        assert_eq!(api.error_body(402, "budget_exhausted", "no")["error"]["message"], "no");
    }
    assert_eq!(Api::Bedrock.error_body(402, "budget_exhausted", "no")["message"], "no");
    let frame = error_frame(402, "budget_exhausted", "no", Some("a"));
    assert_eq!(server_frame(frame.as_bytes()), ServerFrame::Rejected { lane: Some("a".to_owned()) });
}
