//! Images, audio, searches and batches.

use super::*;

const OPENAI: &str = "https://api.openai.com/v1";

fn upload(path: &str, fields: &[(&str, &str)], file_bytes: usize) -> Result<ModelCall, String> {
    let part = |name: &str, more: &str, value: &str| {
        format!("--x\r\nContent-Disposition: form-data; name=\"{name}\"{more}\r\n\r\n{value}\r\n")
    };
    let mut body: String = fields.iter().map(|(name, value)| part(name, "", value)).collect();
    body += &part("file", "; filename=\"a\"", &"a".repeat(file_bytes));
    let headers = headers(&[("content-type", "multipart/form-data; boundary=x")]);
    ModelCall::parse(&route(&format!("{OPENAI}/{path}")), &headers, (body + "--x--\r\n").into())
}

/// Asserts the cost of the reply, and that the reservation covers it.
#[track_caller]
fn assert_costs(call: &ModelCall, reply: &Value, usd: f64) {
    let (quote, usage) = (quote(call), read(call, JSON, reply.to_string().as_bytes(), 9).1.usage.unwrap());
    assert_eq!((quote.cost(&usage), quote.unbounded()), (Money::from_usd(usd), None));
    assert!(quote.worst_case(quote.output_tokens()) >= quote.cost(&usage));
    assert_eq!(call.body(None), call.original);
}

#[test]
fn images_are_priced_by_their_tokens() {
    let details = json!({ "image_tokens": 1000, "text_tokens": 10 });
    let reply =
        json!({ "usage": { "input_tokens": 1010, "input_tokens_details": details, "output_tokens": 4000 } });
    for model in ["gpt-image-2", "gpt-image-2.6-flare", "gpt-image-3"] {
        let edit = upload("images/edits", &[("model", model), ("n", "2")], 100).unwrap();
        assert_costs(&edit, &reply, (10.0 * 5.0 + 1000.0 * 8.0 + 4000.0 * 30.0) / 1e6);
    }
    let of = |extra| quote(&call(&format!("{OPENAI}/images/generations"), &small("gpt-image-2", extra)));
    // Ten of the largest size at 2,770 tokens, and 2,048 to plan each.
    assert_eq!(of(json!({ "n": 10, "quality": "low" })).worst_case(0), Money::from_usd(1.4454));
    assert!(of(json!({ "output_format": "svg" })).unbounded().is_some());
}

#[test]
fn transcription_is_priced_by_the_second_or_the_token() {
    let of = |model| upload("audio/transcriptions", &[("model", model)], 100_000).unwrap();
    assert_costs(&of("whisper-1"), &json!({ "usage": { "type": "duration", "seconds": 60 } }), 0.006);
    assert_costs(&of("whisper-1"), &json!({ "duration": 59.2 }), 0.006);
    let usage =
        json!({ "input_tokens": 600, "input_token_details": { "audio_tokens": 600 }, "output_tokens": 200 });
    assert_costs(&of("gpt-4o-transcribe"), &json!({ "usage": usage }), 0.0036 + 0.002);
}

#[test]
fn a_form_that_could_be_read_in_two_ways_or_names_a_url_is_refused() {
    for second in [("model", "tts-1"), ("Model", "tts-1"), ("url", "https://a.test/")] {
        assert!(upload("audio/transcriptions", &[("model", "whisper-1"), second], 1).is_err(), "{second:?}");
    }
    assert!(
        parse(&format!("{OPENAI}/audio/transcriptions"), r#"{"model": "whisper-1", "seconds": 1}"#).is_err()
    );
}

#[test]
fn speech_by_the_character_and_searches_have_a_fixed_cost() {
    let speech = |model| {
        quote(&call(&format!("{OPENAI}/audio/speech"), &json!({ "model": model, "input": "é".repeat(1000) })))
    };
    assert_eq!(speech("tts-1").fixed_cost(), Some(Money::from_usd(0.015)));
    assert_eq!(speech("gpt-4o-mini-tts").fixed_cost(), None);
    assert!(speech("gpt-4o-mini-tts").worst_case(0) > Money::from_usd(0.048));

    let commands = json!({ "search_query": [{ "q": "a" }, { "q": "b" }], "response_length": "short" });
    let search =
        call(&format!("{OPENAI}/alpha/search"), &json!({ "model": "gpt-6.3-astra", "commands": commands }));
    assert_eq!(quote(&search).fixed_cost(), Some(Money::from_usd(0.02)));
}

#[test]
fn vertex_embeddings_are_priced_by_their_statistics() {
    let url = "https://aiplatform.googleapis.com/v1/projects/p/locations/l/publishers/google/models/gemini-embedding-001:predict";
    let call = call(url, &json!({ "instances": [{ "content": "word ".repeat(1000) }] }));
    let one = json!({ "embeddings": { "values": [0.1], "statistics": { "token_count": 500.0 } } });
    assert_costs(&call, &json!({ "predictions": [one, one] }), 0.000_15);
}

#[test]
fn a_message_batch_reserves_for_every_request_and_settles_on_whole_results() {
    let request = json!({ "params": small("claude-haiku-4-5", json!({ "max_tokens": 1000 })) });
    let batch = call(&format!("{MESSAGES}/batches"), &json!({ "requests": vec![request; 100] }));
    let quote = quote(&batch);
    assert!((Money::from_usd(0.25)..Money::from_usd(0.28)).contains(&quote.worst_case(0)));
    assert!(read(&batch, JSON, br#"{"id": "b", "type": "message_batch"}"#, 9).1.unfinished);

    let message =
        json!({ "model": "claude-haiku-4-5", "usage": { "input_tokens": 10, "output_tokens": 100 } });
    let (done, failed) = (json!({ "type": "succeeded", "message": message }), json!({ "type": "errored" }));
    let results = [&done, &failed, &done].map(|result| format!("{}\n", json!({ "result": result }))).concat();
    let usage = read(&batch, "application/binary", results.as_bytes(), 9).1.usage.unwrap();
    assert_eq!(quote.cost(&usage), Money::from_usd(0.000_51));

    assert_eq!(read(&batch, "application/binary", &results.as_bytes()[..results.len() - 9], 9).1.usage, None);
    let mut part = batch.reader(&headers(&[("content-range", "bytes 0-99/999")]));
    part.feed(results.into());
    assert_eq!(part.finish().1.usage, None);
}

#[test]
fn a_batch_from_a_file_has_no_bound_and_costs_half_at_the_rates_of_its_mean_prompt() {
    let batch = call(&format!("{OPENAI}/batches"), &json!({ "input_file_id": "file-1" }));
    assert!(quote(&batch).unbounded().is_some());
    let usage = json!({ "input_tokens": 1_000_000, "output_tokens": 100_000 });
    let done = json!({ "status": "completed", "model": "gpt-5.4", "usage": usage, "request_counts": { "completed": 100 } });
    let usage = read(&batch, JSON, done.to_string().as_bytes(), 9).1.usage.unwrap();
    assert_eq!(quote(&batch).cost(&usage), Money::from_usd((2.5 + 1.5) / 2.0));
}
