//! Seeded property tests.

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use super::*;
use crate::provider::sse::{Splitter, TooLarge};

/// JSON made of the keys and values that the readers look for, in any arrangement.
fn plausible_json() -> impl Strategy<Value = Value> {
    let words = |text: &'static str| select(text.split_whitespace().collect::<Vec<_>>());
    let keys = words(
        "type usage usageMetadata response message interaction choices candidates index tools content messages
         input input_tokens prompt_tokens output_tokens total_tokens totalTokenCount inputTokens iterations cost
         max_tokens n stream stream_options generationConfig inferenceConfig thinking budget_tokens service_tier",
    );
    let leaf = prop_oneof![
        select(vec![
            json!(null),
            json!(true),
            json!(0),
            json!(-1),
            json!(i32::MAX),
            json!(u64::MAX),
            json!(1e300)
        ]),
        words("text message_delta response.completed priority tool_search_tool_bm25_20251119")
            .prop_map(Value::from),
    ];
    leaf.prop_recursive(4, 48, 6, move |inner| {
        prop_oneof![
            1 => prop::collection::vec(inner.clone(), 0..3).prop_map(Value::from),
            4 => prop::collection::vec((keys.clone(), inner), 0..6).prop_map(Value::from_iter),
        ]
    })
}

fn formats() -> [(String, &'static str); 6] {
    [
        (CHAT.to_owned(), "gpt-5.6"),
        (RESPONSES.to_owned(), "gpt-5.6"),
        (MESSAGES.to_owned(), "claude-sonnet-4-5"),
        (GEMINI.to_owned(), ""),
        (INTERACTIONS.to_owned(), "gemini-2.5-flash"),
        (format!("{BEDROCK_CLAUDE}/converse"), ""),
    ]
}

static PRICES: std::sync::LazyLock<Prices> =
    std::sync::LazyLock::new(|| Prices::new(Vec::new(), None).unwrap());

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn events_are_the_same_wherever_the_stream_is_split(
        lines in prop::collection::vec(prop::collection::vec("[a-z:]{0,5}", 1..3), 1..4),
        end in select(vec!["\n", "\r\n", "\r"]),
        size in 1..20_usize,
    ) {
        let event = |data: &Vec<String>| format!(": note{end}event: e{end}data: {}{end}{end}", data.join(&format!("{end}data:")));
        let stream = lines.iter().map(event).collect::<String>() + "rest";
        let (mut splitter, mut events) = (Splitter::new(100), Vec::new());
        for chunk in stream.as_bytes().chunks(size) {
            splitter.push(chunk);
            events.extend(std::iter::from_fn(|| splitter.next_event().unwrap()));
        }
        prop_assert_eq!(splitter.take_rest().raw, "rest");
        prop_assert_eq!(events.len(), lines.len());
        for (found, data) in events.iter().zip(&lines) {
            prop_assert_eq!(&found.raw, &event(data));
            prop_assert_eq!(found.name(), Some(&b"e"[..]));
            prop_assert_eq!(found.data().into_owned(), data.join("\n").into_bytes());
        }
    }

    #[test]
    fn any_reply_passes_unchanged_and_reads_the_same_however_split(
        events in prop::collection::vec(plausible_json(), 1..4),
        garbage in prop::collection::vec(any::<u8>(), 0..40),
        size in 1..50_usize,
        (url, model) in select(formats().to_vec()),
    ) {
        let call = call(&url, &small(model, json!({})));
        let quote = PRICES.quote_at(&call, priced_on()).unwrap();
        let frames: Vec<_> = events.iter().map(|event| ("metadata", event.clone())).collect();
        let replies = [(SSE, sse(&events)), (AWS_EVENTS, aws_events(&frames)), (JSON, events[0].to_string().into_bytes())];
        for (content_type, whole) in replies {
            for reply in [[&whole[..], &garbage].concat(), whole] {
                let (forwarded, outcome) = read(&call, content_type, &reply, size);
                prop_assert_eq!(&forwarded, &reply);
                prop_assert_eq!(&outcome, &read(&call, content_type, &reply, usize::MAX).1);
                prop_assert!(outcome.usage.is_none_or(|usage| quote.cost(&usage) >= Money::ZERO));
            }
        }
    }

    #[test]
    fn any_request_is_refused_or_can_be_held_to_a_limit(extra in plausible_json(), (url, model) in select(formats().to_vec())) {
        let body = if extra.is_object() { small(model, extra) } else { extra };
        if let Ok(call) = parse(&url, &body.to_string()) {
            let quote = PRICES.quote_at(&call, priced_on()).unwrap();
            prop_assert!(quote.worst_case(quote.least_output_tokens()) <= quote.worst_case(u64::MAX));
            let limited = ModelCall::parse(call.route(), &HeaderMap::new(), call.body(Some(300))).unwrap();
            prop_assert!(PRICES.quote_at(&limited, priced_on()).unwrap().output_tokens() <= 300);
        }
    }

    #[test]
    fn usage_within_the_bounds_costs_no_more_than_the_worst_case(
        (url, model) in select(formats().to_vec()),
        prompt in prop::array::uniform4(0..100_000_u64),
        output in 0..100_000_u64,
    ) {
        let marks = json!({"cache_control": {"ttl": "1h"}, "system": [{"cachePoint": {"ttl": "1h"}}]});
        let [input, cache_read, cache_write, cache_write_long] = prompt;
        let tokens = Tokens { input, cache_read, cache_write, cache_write_long, output, ..Tokens::default() };
        let quote = PRICES.quote_at(&call(&url, &small(model, marks)), priced_on()).unwrap().with_input_tokens(tokens.prompt());
        let usage = Usage { tokens, ..Usage::default() };
        prop_assert!(quote.cost(&usage) <= quote.worst_case(output));
    }
}

#[test]
fn an_endless_event_is_too_large() {
    let mut splitter = Splitter::new(10);
    splitter.push(b"data: 1\ndata: 2\n");
    assert_eq!(splitter.next_event(), Err(TooLarge));
}
