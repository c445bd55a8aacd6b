//! The bounds and prices of images and recordings.

use serde_json::json;

use super::*;

/// Twenty seconds of silence, from `ffmpeg -f lavfi -i anullsrc=r=8000:cl=mono -t 20 NAME`.
fn silence(name: &str) -> Vec<u8> {
    std::fs::read(format!("{}/tests/fixtures/silence/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

/// With the bytes from `offset` after the first `name` overwritten.
fn edited(mut file: Vec<u8>, name: &[u8], offset: usize, bytes: &[u8]) -> Vec<u8> {
    let at = file.windows(name.len()).position(|window| window == name).unwrap() + offset;
    file[at..at + bytes.len()].copy_from_slice(bytes);
    file
}

fn wav(codec: u8, rate: u8, bytes: usize) -> Vec<u8> {
    let format = [codec, 0, 1, 0, rate, 0, 0, 0, 0, 0, 1, 0, 1, 0, 8, 0];
    [&b"RIFF\0\0\0\0WAVEfmt \x10\0\0\0"[..], &format, b"data\0\0\0\0", &vec![0; bytes]].concat()
}

fn transcribe(file: &[u8]) -> Call {
    upload("audio/transcriptions", &[("model", "whisper-1"), ("response_format", "text")], file)
}

#[tokio::test]
async fn a_recording_is_bounded_by_its_frames_whatever_its_size_and_its_header() {
    let gate = start("", &Origin::ok().await).await;
    let names = ["a.flac", "a.mp3", "a.aac", "a.m4a", "fragments.mp4", "opus.ogg", "vorbis.ogg", "live.webm"];
    let mut files = Vec::from(names.map(silence));
    files.push(wav(1, 100, 2000));
    files.push(edited(silence("a.flac"), b"fLaC", 22, &[0, 0, 0, 1]));
    files.push(edited(edited(silence("a.m4a"), b"mvhd", 20, &[0; 4]), b"mdhd", 20, &[0; 4]));

    for file in &files {
        gate.agent.send(transcribe(file)).await.assert_ok();
    }

    for (number, record) in gate.audited_requests(files.len()).await.iter().enumerate() {
        let seconds = usd(&record["cost_usd"]) / 0.0001;
        assert!((20.0..23.0).contains(&seconds) && !has_flag(record, "unbounded"), "{number}: {record}");
    }
}

#[tokio::test]
async fn a_long_recording_in_a_small_file_is_refused_and_one_that_cannot_be_measured_asks() {
    let origin = Origin::ok().await;
    let gate = start("limits.budget_usd = 0.01", &origin).await;
    let flac = silence("a.flac");
    let frames = &flac[flac.windows(2).position(|sync| sync == [0xFF, 0xF8]).unwrap()..];
    let stated = edited(flac.clone(), b"fLaC", 22, &[1, 0, 0, 0]);

    for file in [[flac.clone(), frames.repeat(5)].concat(), stated, wav(1, 1, 200)] {
        gate.agent.send(transcribe(&file)).await.assert_refused(402, "budget_exhausted");
    }
    tokio::select! {
        _ = gate.agent.send(transcribe(&wav(0x31, 100, 200))) => panic!("it was not held"),
        _ = gate.pending_approval() => {}
    }

    assert!(origin.requests().is_empty());
}

#[tokio::test]
async fn models_that_bill_by_the_image_cost_what_their_size_quality_and_number_say() {
    let gate = start("", &Origin::ok().await).await;
    let generate = |changes| {
        openai(&gate, "images/generations", with(json!({ "model": "dall-e-3", "prompt": "A cat" }), changes))
    };
    let (calls, costs): (Vec<_>, Vec<_>) = [
        (generate(json!({})), 0.04),
        (generate(json!({ "quality": "hd" })), 0.08),
        (generate(json!({ "quality": "standard", "size": "1792x1024" })), 0.08),
        (generate(json!({ "quality": "hd", "size": "1024x1792" })), 0.12),
        (generate(json!({ "model": "dall-e-2", "size": "256x256", "n": 10 })), 0.16),
        (upload("images/edits", &[("model", "dall-e-2"), ("size", "512x512"), ("n", "2")], b"PNG"), 0.036),
    ]
    .into_iter()
    .unzip();

    for call in calls {
        gate.agent.send(call).await.assert_ok();
    }

    for (record, cost) in gate.audited_requests(costs.len()).await.iter().zip(costs) {
        assert_usd(&record["cost_usd"], cost);
        assert!(record["flags"].is_null(), "{record}");
    }
}

#[tokio::test]
async fn an_image_reserves_the_tokens_of_its_size_and_quality() {
    let gate = start("", &Origin::ok().await).await;
    // What OpenAI's calculator gives for the dearest model.
    let images = [("low", "2880x2880", 2768), ("medium", "1024x1024", 1756), ("max", "auto", 23_719)];

    for (quality, size, _) in images {
        let image = json!({ "model": "gpt-image-2.6-flare", "prompt": "", "quality": quality, "size": size });
        gate.agent.send(openai(&gate, "images/generations", image)).await.assert_ok();
    }

    for (record, (.., tokens)) in gate.audited_requests(3).await.iter().zip(images) {
        let ratio = usd(&record["reserved_usd"]) / (f64::from(tokens) * 30e-6);
        assert!((1.0..1.01).contains(&ratio), "{record}");
    }
}

#[tokio::test]
async fn audio_that_is_billed_by_the_token_is_bounded_by_the_models_limit_or_asks() {
    let origin = Origin::ok().await;
    let mut gate = start("", &origin).await;
    let speak =
        |gate: &Gateway, model| openai(gate, "audio/speech", json!({ "model": model, "input": "Hi" }));
    let hear = |model, field| {
        upload("audio/transcriptions", &[("model", model), (field, "auto")], &silence("a.mp3"))
    };

    for (call, why) in [
        (speak(&gate, "gpt-4o-mini-tts"), "no known `max_output_tokens`"),
        (hear("gpt-4o-transcribe", "chunking_strategy"), "any number of times"),
        (hear("gpt-4o-transcribe-diarize", "chunking_strategy[type]"), "any number of times"),
    ] {
        let held = gate.agent.spawn(call);
        let id = gate.pending_approval().await;
        assert_contains(json!(gate.approvals().await).to_string(), why);
        gate.cli(&["approvals", "deny", &id]).await.assert_success();
        held.await.unwrap().assert_refused(403, "approval_denied");
    }
    assert!(origin.requests().is_empty());

    for call in
        [speak(&gate, "tts-1"), hear("gpt-4o-transcribe", "language"), hear("whisper-1", "chunking_strategy")]
    {
        gate.agent.send(call).await.assert_ok();
    }
    let limits = "policy.presets = 'openai'
    price = [
        { model = 'gpt-4o-mini-tts', max_output_tokens = 10000 },
        { model = 'gpt-4o-transcribe', max_output_tokens = 50000 },
    ]";
    gate.reconfigure(limits).await;
    gate.agent.send(speak(&gate, "gpt-4o-mini-tts")).await.assert_ok();
    gate.agent.send(hear("gpt-4o-transcribe", "language")).await.assert_ok();
    for (record, output) in gate.audited_requests(8).await[6..].iter().zip([0.12, 0.5]) {
        assert!((output..output + 0.01).contains(&usd(&record["reserved_usd"])), "{record}");
    }
}
