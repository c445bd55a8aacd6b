//! Input bounds: by a tokenizer, by an earlier call's usage, and for images and newer kinds of item.

use super::*;

const PNG: &str = "data:image/png;base64,AAAA";

fn text(bytes: usize) -> String {
    "word ".repeat(bytes / 5)
}

fn user(content: impl Into<Value>) -> Value {
    json!({"role": "user", "content": content.into()})
}

/// Quotes the call, and has the provider report `tokens` of input for it under the id `earlier`.
fn bill(history: &History, url: &str, body: &Value, tokens: u64) -> u64 {
    let mut call = call(url, body);
    history.recall(url, "/", &mut call);
    let (quote, tokens) = (quote(&call), Tokens { input: tokens, output: 100, ..Tokens::default() });
    let usage = Some(Usage { tokens, ..Usage::default() });
    history.remember(&quote, &Outcome { usage, id: Some("earlier".into()), ..Outcome::default() });
    quote.input_tokens()
}

/// The bound for `next`, after `first` was reported as 25,000 tokens.
fn bound_after(url: &str, first: &Value, next: &Value) -> u64 {
    let history = History::default();
    bill(&history, url, first, 25_000);
    bill(&history, url, next, 1)
}

fn changed(mut body: Value, changes: Value) -> Value {
    body.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    body
}

fn appended(mut body: Value, list: &str, item: Value) -> Value {
    body[list].as_array_mut().unwrap().push(item);
    body
}

#[test]
fn a_repeated_conversation_is_bounded_by_its_usage_plus_what_is_new() {
    let (old, new) = (text(100_000), text(1000));
    let parts = |text: &str| json!({"role": "user", "parts": [{"text": text}]});
    let converse = format!("{BEDROCK_CLAUDE}/converse");
    for (url, model, list, old, new) in [
        (CHAT, "gpt-5", "messages", user(&*old), user(&*new)),
        (RESPONSES, "gpt-5", "input", user(&*old), user(&*new)),
        (MESSAGES, "claude-opus-5", "messages", user(&*old), user(&*new)),
        (GEMINI, "", "contents", parts(&old), parts(&new)),
        (&converse, "", "messages", user(json!([{"text": old}])), user(json!([{"text": new}]))),
    ] {
        let first = json!({"model": model, list: [old]});
        let bound = bound_after(url, &first, &appended(first.clone(), list, new));
        assert!((26_000..27_300).contains(&bound), "{url}: {bound}");
    }
}

#[test]
fn moved_cache_marks_and_a_changed_system_block_cost_only_their_own_bytes() {
    let system = |turn: &str| json!([{"type": "text", "text": turn}, {"type": "text", "text": text(50_000)}]);
    let marked = json!([{"type": "text", "text": text(50_000), "cache_control": {"type": "ephemeral"}}]);
    let first =
        json!({"model": "claude-opus-5", "max_tokens": 9, "system": system("1"), "messages": [user(marked)]});
    let changes = json!({"max_tokens": 99, "system": system(&text(1000)), "messages": [user(text(50_000))]});
    let bound = bound_after(MESSAGES, &first, &changed(first.clone(), changes));
    assert!((26_000..26_500).contains(&bound), "{bound}");
}

#[test]
fn usage_covers_nothing_that_it_may_have_left_out() {
    let (big, small) = (text(100_000), user("Go on"));
    let plain = json!({"model": "claude-opus-5", "messages": [user(&*big)]});
    let with = |changes| changed(plain.clone(), changes);
    let thinking = json!({"role": "assistant", "content": [{"type": "thinking", "signature": big}]});
    let temporary = json!({"role": "system", "clear_at": "next_user_message", "content": big});
    let clearing = json!({"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}});
    let deferred = json!({"messages": [], "tools": [{"description": big, "defer_loading": true}]});
    let responses = |changes| changed(json!({"model": "gpt-5", "input": [user(&*big)]}), changes);
    for (url, first) in [
        (MESSAGES, with(json!({"messages": [thinking]}))),
        (MESSAGES, with(json!({"messages": [temporary]}))),
        (MESSAGES, with(clearing)),
        (MESSAGES, appended(with(deferred), "messages", small.clone())),
        (RESPONSES, responses(json!({"truncation": "auto"}))),
        (RESPONSES, responses(json!({"generate": false}))),
    ] {
        let next = appended(first.clone(), if url == MESSAGES { "messages" } else { "input" }, small.clone());
        assert!(bound_after(url, &first, &next) > 100_000, "{:.200}", first.to_string().replace("word ", ""));
    }
    for changes in [
        json!({"model": "claude-sonnet-4-5"}),
        json!({"thinking": {"type": "adaptive"}}),
        json!({"messages": [user(big.replacen('w', "W", 1))]}),
        json!({"messages": [small, user(&*big)]}),
        json!({"messages": [user(&*big), user(&*big)]}),
    ] {
        assert!(bound_after(MESSAGES, &plain, &with(changes)) > 100_000);
    }
    let block = json!({"type": "text", "text": big});
    let (once, twice) = (with(json!({"system": [block]})), with(json!({"system": [block, block]})));
    assert!(bound_after(MESSAGES, &once, &twice) > 125_000);
}

#[test]
fn usage_is_not_taken_from_another_server_or_believed_if_it_is_tiny() {
    let (history, body) = (History::default(), json!({"model": "gpt-5", "messages": [user(text(80_000))]}));
    let mut elsewhere = call(CHAT, &body);
    assert!(bill(&history, CHAT, &body, 1) > 80_000);
    history.recall("evil.example", "/", &mut elsewhere);
    assert!(quote(&elsewhere).input_tokens() > 80_000);
    assert!((10_000..11_000).contains(&bill(&history, CHAT, &body, 1)));
}

#[test]
fn a_stored_response_is_bounded_by_its_usage_and_an_unknown_one_by_the_window() {
    let thread =
        |id: &str| json!({"thread": {"type": "continue", "previous_message_id": id}, "messages": []});
    let response = |id: &str| json!({"previous_response_id": id, "input": "Go on"});
    let interaction = |id: &str| json!({"previous_interaction_id": id, "input": "Go on"});
    let big = text(100_000);
    type Build<'a> = &'a dyn Fn(&str) -> Value;
    let cases: [(_, _, Build<'_>); 3] = [
        (RESPONSES, json!({"model": "gpt-5", "input": big}), &response),
        (INTERACTIONS, json!({"model": "gemini-2.5-pro", "input": big}), &interaction),
        (
            MESSAGES,
            json!({"model": "claude-opus-5", "thread": {"type": "create"}, "messages": [user(&*big)]}),
            &thread,
        ),
    ];
    for (url, first, continuing) in cases {
        let bound = |id| bound_after(url, &first, &changed(first.clone(), continuing(id)));
        assert!((25_100..25_500).contains(&bound("earlier")), "{url}: {}", bound("earlier"));
        assert!(bound("other") >= 200_000);
    }
}

#[test]
fn a_stored_response_keeps_the_reasoning_that_later_usage_leaves_out() {
    let history = History::default();
    let reasoning = json!({"type": "reasoning", "encrypted_content": text(50_000)});
    let next = json!({"model": "gpt-5", "previous_response_id": "earlier", "input": "Go on"});
    bill(&history, RESPONSES, &json!({"model": "gpt-5", "input": [reasoning]}), 10);
    bill(&history, RESPONSES, &next, 20);
    assert!(bill(&history, RESPONSES, &next, 30) > 50_000);
}

#[test]
fn a_tokenizer_counts_text_and_leaves_schemas_their_bytes() {
    let output =
        json!({"type": "function_call_output", "output": [{"type": "input_text", "text": text(50_000)}]});
    let counted = |body| call(RESPONSES, &body).tokenize();
    let bound = counted(json!({"model": "gpt-5", "instructions": text(50_000), "input": [output]})).unwrap();
    assert!((20_000..21_600).contains(&bound), "{bound}");
    assert!(counted(json!({"model": "gpt-5", "tools": [{"description": text(50_000)}]})) > Some(50_000));
    assert_eq!(counted(json!({"model": "gpt-5", "input": "Hi", "conversation": "conv_1"})), None);
    assert_eq!(counted(json!({"model": "gpt-6-astra", "input": "Hi"})), None);
}

#[test]
fn an_image_is_bounded_by_the_most_that_its_model_bills() {
    let openrouter = "https://openrouter.ai/api/v1/chat/completions";
    let converse = format!("{BEDROCK_CLAUDE}/converse");
    let data = "A".repeat(90_000);
    let by_url =
        |url: &str| json!({"messages": [user(json!([{"type": "image_url", "image_url": {"url": url}}]))]});
    let source = json!({"type": "base64", "media_type": "image/png", "data": data});
    let inline =
        |kind| json!({"contents": [{"parts": [{"inline_data": {"mime_type": kind, "data": data}}]}]});
    let screenshot =
        json!({"type": "computer_call_output", "output": {"type": "computer_screenshot", "image_url": PNG}});
    for (url, model, body, most) in [
        (CHAT, "gpt-4o", by_url("https://example.org/a"), Some(4000)),
        (CHAT, "gpt-4o-mini", by_url(PNG), Some(50_000)),
        (RESPONSES, "gpt-5.4", json!({"input": [screenshot]}), Some(36_000)),
        (openrouter, "google/gemini-2.5-pro", by_url(&format!("{PNG}{data}")), Some(6500)),
        (
            MESSAGES,
            "claude-opus-5",
            json!({"messages": [user(json!([{"type": "image", "source": source}]))]}),
            Some(5000),
        ),
        (
            &converse,
            "",
            json!({"messages": [user(json!([{"image": {"source": {"bytes": data}}}]))]}),
            Some(5000),
        ),
        (GEMINI, "", inline("image/jpeg"), Some(2500)),
        (GEMINI, "", inline("application/pdf"), None),
        (openrouter, "google/gemini-2.5-pro", by_url("https://example.org/film"), None),
        (openrouter, "google/gemini-2.5-pro", by_url("data:video/mp4;base64,AAAA"), None),
        ("https://api.mistral.ai/v1/chat/completions", "pixtral-12b-latest", by_url(PNG), None),
    ] {
        let bound = quote(&call(url, &changed(body, json!({"model": model})))).input_tokens();
        let expected = most.map_or(100_000..u64::MAX, |most| most..most + 1400);
        assert!(expected.contains(&bound), "{url} {model}: {bound}");
    }
}

#[test]
fn the_items_that_current_sdks_send_are_bounded_by_their_bytes() {
    let item = |item: Value| (RESPONSES, json!({"model": "gpt-5", "input": [item]}));
    let claude = |changes| (MESSAGES, small("claude-opus-5", changes));
    let result = json!({"stdout": "a", "stderr": "", "outcome": {"type": "exit", "exit_code": 0}});
    for (url, body) in [
        item(json!({"type": "shell_call", "action": {"commands": ["ls"]}})),
        item(json!({"type": "shell_call_output", "output": [result]})),
        item(json!({"type": "compaction", "encrypted_content": "gAAA"})),
        item(json!({"type": "compaction_trigger"})),
        item(json!({"type": "configuration_update", "tools": {"add": [{"type": "function", "name": "f"}]}})),
        (RESPONSES, json!({"model": "gpt-5", "tools": [{"type": "shell"}, {"type": "computer"}]})),
        claude(json!({"messages": [user(json!([{"type": "compaction", "content": "So far"}]))]})),
        claude(json!({"compaction": {"type": "summarize"}})),
        claude(json!({"thread": {"type": "create"}, "resumption": {"type": "enabled", "token": "t"}})),
        claude(json!({"tools": [{"type": "wait_20261101"}]})),
    ] {
        let quote = quote(&call(url, &body));
        assert!(quote.unbounded().is_none() && quote.input_tokens() < 6000, "{body}");
    }
    let (url, body) = item(json!({"type": "compaction_trigger"}));
    assert_eq!(quote(&call(url, &body)).least_output_tokens(), 20_000);
    let (url, body) = item(json!({"type": "compaction", "id": "cmp_1"}));
    assert!(quote(&call(url, &body)).input_tokens() > 200_000);
}
