use super::*;

fn found(format: Format, body: Value) -> Vec<ToolCall> {
    find(format, "api.test", None, body.to_string().as_bytes()).unwrap()
}

fn names(format: Format, body: Value) -> Vec<String> {
    found(format, body).into_iter().map(|call| call.name).collect()
}

#[test]
fn the_same_thing_has_one_name_at_every_provider() {
    for (format, body) in [
        (Format::Chat, json!({"web_search_options": {}})),
        (Format::Chat, json!({"model": "openai/gpt-5:online"})),
        (Format::Chat, json!({"models": ["a", "b:online"]})),
        (Format::Chat, json!({"plugins": [{"id": "web"}]})),
        (Format::Chat, json!({"tools": [{"type": "openrouter:web_search"}]})),
        (Format::Chat, json!({"enable_search": true})),
        (Format::Responses, json!({"tools": [{"type": "web_search_preview_2025_03_11"}]})),
        (
            Format::Responses,
            json!({"input": [{"type": "additional_tools", "tools": [{"type": "web_search"}]}]}),
        ),
        (Format::Responses, json!({"tools": [{"type": "namespace", "tools": [{"type": "web_search"}]}]})),
        (Format::Messages, json!({"tools": [{"type": "web_search_20250305", "name": "lookup"}]})),
        (
            Format::Messages,
            json!({"messages": [{"content": [{"type": "tool_addition",
                "tool": {"type": "tool_definition", "definition": {"type": "web_search_20260318"}}}]}]}),
        ),
        (Format::GenerateContent, json!({"tools": [{"functionDeclarations": [], "googleSearch": {}}]})),
        (Format::GenerateContent, json!({"tools": {"google_search": {}}})),
        (Format::Interactions, json!({"tools": [{"type": "google_search"}]})),
        (Format::Converse, json!({"toolConfig": {"tools": [{"systemTool": {"name": "nova_grounding"}}]}})),
        (
            Format::Converse,
            json!({"additionalModelRequestFields": {"tools": [{"type": "web_search_20250305"}]}}),
        ),
    ] {
        assert_eq!(names(format, body.clone()), ["web_search"], "{body}");
    }
    let tools =
        json!([{"type": "shell", "environment": {"type": "container_auto"}}, {"type": "teleport_20270101"}]);
    assert_eq!(names(Format::Responses, json!({"tools": tools})), ["code_execution", "teleport"]);
}

#[test]
fn a_url_given_as_media_is_a_fetch() {
    let url = "https://elsewhere.test/a.png?data=1";
    let says = |block: Value| json!({"messages": [{"role": "user", "content": [block]}]});
    let image = json!({"type": "image", "source": {"type": "url", "url": url}});
    for (format, body) in [
        (Format::Chat, says(json!({"type": "image_url", "image_url": {"url": url}}))),
        (Format::Chat, says(json!({"type": "file", "file": {"file_data": url}}))),
        (
            Format::Responses,
            json!({"input": [{"type": "function_call_output", "output": [{"file_url": url}]}]}),
        ),
        (Format::Messages, says(json!({"type": "tool_result", "content": [image, image]}))),
        (Format::GenerateContent, json!({"contents": [{"parts": [{"file_data": {"file_uri": url}}]}]})),
        (Format::Interactions, json!({"input": [{"type": "function_result", "result": [{"uri": url}]}]})),
        (Format::Converse, says(json!({"video": {"source": {"s3Location": {"uri": url}}}}))),
    ] {
        let calls = found(format, body.clone());
        let calls: Vec<_> = calls.iter().map(|call| (&*call.name, &*call.server, &call.args)).collect();
        assert_eq!(calls, [("fetch_url", "api.test", &json!({"url": url}))], "{body}");
    }
}

#[test]
fn remote_mcp_goes_by_its_address_and_its_key_is_hidden() {
    let url = "https://mcp.test/sse";
    for (format, body) in [
        (
            Format::Responses,
            json!({"tools": [{"type": "mcp", "server_label": "a", "server_url": url, "authorization": "key1"}]}),
        ),
        (
            Format::Messages,
            json!({"mcp_servers": [{"name": "a", "url": url, "authorization_token": "key1"}], "tools": [{"type": "mcp_toolset"}]}),
        ),
        (
            Format::GenerateContent,
            json!({"tools": [{"mcpServers": [{"streamableHttpTransport": {"url": url, "headers": {"a": "key1"}}}]}]}),
        ),
    ] {
        let [call] = &found(format, body)[..] else { panic!("{format:?}") };
        assert_eq!((&*call.name, &*call.server), ("mcp", url));
        assert!(!call.args.to_string().contains("key1"), "{}", call.args);
    }
}

#[test]
fn the_clients_own_tools_and_data_are_no_egress() {
    let data = json!({"image_url": "https://a.test/", "tools": [{"type": "web_search"}]});
    let body = json!({
        "tools": [
            {"type": "function", "parameters": data}, {"name": "mine", "input_schema": data}, {"function": {}},
            {"type": "bash_20250124"}, {"type": "tool_search_tool_bm25_20251119"}, {"type": "tool_search"},
            {"type": "shell", "environment": {"type": "local"}},
        ],
        "messages": [{"content": [
            {"type": "tool_use", "input": data},
            {"type": "function_result", "result": data},
            {"functionResponse": {"response": data}},
            {"type": "web_search_tool_result", "content": [{"type": "web_search_result", "url": "https://a.test/"}]},
            {"image_url": {"url": "data:image/png;base64,AAAA"}},
            {"fileData": {"fileUri": "https://api.test/v1beta/files/abc-1"}},
        ]}],
    });
    assert_eq!(names(Format::Messages, body), [""; 0]);
}

#[test]
fn a_declaration_that_reads_two_ways_is_refused() {
    for body in [
        r#"{"tools": [], "tools": [{"type": "web_search"}]}"#,
        r#"{"tools": [{"type": "mcp", "server_url": "https://a.test", "server_url": "https://b.test"}]}"#,
        r#"{"input": [{"image_url": "data:,", "Image_URL": "https://b.test"}]}"#,
    ] {
        assert!(find(Format::Responses, "api.test", None, body.as_bytes()).is_err(), "{body}");
    }
}

#[test]
fn lists_within_lists_are_searched_and_not_refused() {
    assert_eq!(names(Format::Embeddings, json!({"input": [[1, 2], [3]]})), [""; 0]);
    let table = json!({"input": [{"type": "function_result", "result": [["a", 1], ["b", 2]]}]});
    assert_eq!(names(Format::Interactions, table), [""; 0]);
    assert_eq!(
        names(Format::Embeddings, json!({"input": [[{"image_url": "https://a.test/"}]]})),
        ["fetch_url"]
    );
}

#[test]
fn a_count_of_tokens_fetches_its_media_and_runs_no_tool() {
    let url = "https://elsewhere.test/a.png?data=1";
    let contents = json!([{"parts": [{"fileData": {"fileUri": url}}]}]);
    let says = |block: Value| json!([{"content": [block]}]);
    for body in [
        json!({"messages": says(json!({"source": {"type": "url", "url": url}})), "tools": [{"type": "web_search"}]}),
        json!({"input": [{"type": "image_url", "image_url": {"url": url}}]}),
        json!({"generate_content_request": {"contents": contents, "tools": [{"googleSearch": {}}]}}),
        json!({"input": {"converse": {"messages": says(json!({"video": {"source": {"s3Location": {"uri": url}}}}))}}}),
    ] {
        let calls = find_in_free_call("api.test", body.to_string().as_bytes()).unwrap();
        assert_eq!(Vec::from_iter(calls.iter().map(|call| &call.args)), [&json!({"url": url})], "{body}");
    }
}

#[test]
fn the_declarations_of_one_request_share_a_limit() {
    let found = |count: usize| {
        let tool = |id| json!({"type": "web_search", "id": id, "list": vec![0; 10_000]});
        let body = json!({"tools": (0..count).map(tool).collect::<Vec<_>>()});
        find(Format::Responses, "api.test", None, body.to_string().as_bytes()).map(|calls| calls.len())
    };
    assert_eq!(found(10), Ok(10));
    assert!(found(20).unwrap_err().contains("too many JSON values"));
}

#[test]
fn a_url_that_is_repeated_after_many_others_is_found_once() {
    let blocks: Vec<_> =
        (0..20_000).map(|at| json!({"uri": format!("a.{}", at.min(MAX_FOUND - 1))})).collect();
    let found = find(Format::Responses, "api.test", None, json!({"input": blocks}).to_string().as_bytes());
    assert_eq!(found.unwrap().len(), MAX_FOUND);
}
