use super::*;

fn shell() -> Case {
    case(Format::Chat).with("name = 'rm'\nfence = ['sh', 'bash']").with("name = 'py'\nfence = 'python'")
}

fn code() -> Case {
    case(Format::Chat).with("name = 'rm'\njson_field = 'code'")
}

fn joined(events: &[Value]) -> String {
    events.iter().filter_map(|event| event["choices"][0]["delta"]["content"].as_str()).collect()
}

/// The calls in a text and what is left of it, which must not depend on how it is streamed.
#[track_caller]
fn screened(case: &Case, text: &str) -> (Vec<Value>, String) {
    let letters: Vec<String> = text.chars().map(String::from).collect();
    let [whole, by_letter] = [vec![text], letters.iter().map(String::as_str).collect()].map(|pieces| {
        let calls = case.calls(&sse(&says(&pieces))).into_iter().map(|(_, args)| args).collect();
        (calls, joined(&case.denying_events(&says(&pieces))))
    });
    assert_eq!(whole, by_letter);
    whole
}

#[test]
fn a_denied_fence_is_replaced_and_its_neighbours_stay() {
    let (calls, left) =
        screened(&shell(), "Run `é`:\n```Bash\nrm -r a\n```\nthen\n```python\n1\n```\n```text\nb\n```");
    assert_eq!(
        calls,
        [json!({"text": "rm -r a", "language": "bash"}), json!({"text": "1", "language": "python"})]
    );
    assert_eq!(left, "Run `é`:\nNot run.\nthen\n```python\n1\n```\n```text\nb\n```");
    for hidden in [
        "```sh\nrm",
        "so ```sh rm```",
        "```shrm```",
        "````text\n```sh\nrm\n```\n````",
        "```python\n1```\n```sh\nrm\n```",
    ] {
        assert!(!screened(&shell(), hidden).1.contains("rm"), "{hidden}");
    }
    let any = case(Format::Chat).with("name = 'rm'\nfence = '*'");
    assert_eq!(screened(&any, "```\na\n```\nand\n~~~c\nb\n~~~").1, "Not run.\nand\nNot run.");
}

#[test]
fn many_fences_cost_little_more_than_their_text() {
    let calls = |text: &str| shell().feed(&sse(&says(&[text])), usize::MAX, true, |_| false).calls;
    assert_eq!(calls(&"```sh\n```\n".repeat(100_000)), []);

    // None is closed, so each holds all that follow it.
    let nested = format!("```sh\n{}\n", "a".repeat(500)).repeat(1000);
    let calls = calls(&nested);
    assert!(calls.iter().map(|(_, args)| args.to_string().len()).sum::<usize>() < 5 * nested.len());
    assert!(calls.last().unwrap().1.as_str().is_some_and(|rest| nested.ends_with(rest)));
}

#[test]
fn a_json_field_is_found_in_prose_and_in_broken_json() {
    let (calls, left) = screened(&code(), r#"Use {x}: {"why": "}", "code": "rm a"} or {"code": null}"#);
    assert_eq!((calls, &*left), (vec![json!({"text": "rm a"})], r#"Use {x}: Not run. or {"code": null}"#));
    for unclear in [
        "{\"code\": \"rm\na\"}",
        "{'code': 'rm'}",
        r#"{"\u0063ode": "rm",}"#,
        r#"{"code": "ls", "code": "rm"}"#,
    ] {
        assert_eq!(screened(&code(), unclear), (vec![unclear.into()], NOTICE.into()));
    }
    let nested = case(Format::Chat).with("name = 'rm'\njson_field = '/steps/0/run'");
    assert_eq!(screened(&nested, r#"{"steps": [{"run": "a"}]}"#).0, [json!({"text": "a"})]);
}

#[test]
fn text_is_held_only_from_where_a_block_could_begin() {
    let released = |case: &Case, pieces: &[&str]| case.feed(&sse(&says(pieces)), 9, false, |_| false).sent;
    let harmless = ["a `", "b` {", "``", "`te", "xt\n", "c"];
    assert_eq!(released(&shell(), &harmless), sse(&says(&harmless)));
    assert_eq!(released(&shell(), &["a", "``", "`s", "h\n", "rm"]), sse(&says(&["a"])));
    assert_eq!(released(&code(), &["a ```", "{", "\"code"]), sse(&says(&["a ```"])));
}

#[test]
fn every_format_has_its_text_read_once() {
    let (head, tail) = ("a ``", "`sh\nrm\n```");
    let text = format!("{head}{tail}");
    let part = json!({"type": "output_text", "text": text});
    let item = json!({"type": "message", "content": [part]});
    let pieces = |event: fn(&str) -> Value| vec![event(head), event(tail)];
    let mut responses = pieces(|text| json!({"type": "response.output_text.delta", "delta": text}));
    responses.extend([
        json!({"type": "response.output_text.done", "text": text}),
        json!({"type": "response.content_part.done", "part": part}),
        json!({"type": "response.output_item.done", "item": item}),
        json!({"type": "response.completed", "response": {"output": [item]}}),
    ]);
    for (format, events) in [
        (Format::Responses, responses),
        (Format::Completions, pieces(|text| json!({"choices": [{"text": text}]}))),
        (Format::Messages, pieces(|text| json!({"type": "content_block_delta", "delta": {"text": text}}))),
        (Format::Messages, vec![json!({"content": [{"text": head}, {"text": tail}]})]),
        (
            Format::GenerateContent,
            pieces(|text| json!({"candidates": [{"content": {"parts": [{"text": text}]}}]})),
        ),
        (
            Format::Interactions,
            pieces(|text| json!({"event_type": "step.delta", "delta": {"type": "text", "text": text}})),
        ),
        (Format::Converse, pieces(|text| json!({"contentBlockDelta": {"delta": {"text": text}}}))),
    ] {
        let case = Case { format, ..shell() };
        assert_eq!(case.calls(&sse(&events)).len(), 1, "{format:?}");
        let denied = json!(case.denying_events(&events)).to_string();
        assert!(
            denied.contains("a Not run.") && !denied.contains(['`']) && !denied.contains("rm"),
            "{denied}"
        );
    }
}

proptest! {
    #![proptest_config(crate::seeded(256))]

    #[test]
    fn the_split_of_a_text_changes_nothing(
        words in prop::collection::vec(
            prop::sample::select(&["`", "```", "~~~", "sh", "x", "\n", " ", "é", "{", "}", "\"code\":", "\"a\""][..]),
            0..16,
        )
    ) {
        screened(&shell(), &words.concat());
        screened(&code(), &words.concat());
    }
}
