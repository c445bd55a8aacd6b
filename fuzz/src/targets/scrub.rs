//! No key survives scrubbing or the search for leaks, however the text arrives, and text with no key is unchanged.
//!
//! The first byte picks the keys. In the rest, `@` and the byte after it stand for one spelling of a key, and `<` and
//! `>` likewise for its two halves.

use std::sync::{Arc, LazyLock};

use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE, Engine};
use bytes::Bytes;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use tollgate::credential::leak::{self, Search};
use tollgate::credential::scrub::{Scrubber, StreamScrubber};

use super::cuts::chunks;
use super::models::pick;

/// Every spelling of each has a digit, and so has each long part.
const KEYS: [&[&str]; 4] = [
    &["sk-live/9fK2+mQ7_xW4zR8tB1nV6cY3"],
    // One begins another, and one ends as it begins.
    &["ghp_4Tq81LmZ0vRw27Hs95Kd", "ghp_4Tq81LmZ0vRw27Hs95Kd-and-77-more", "a1b2-c3d4-e5f6-a1b2"],
    &["p4ss \"w0rd\", <é> {7}\\", "sk-live/9fK2+mQ7_xW4zR8tB1nV6cY3"],
    &["eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiI0MiJ9.c2ln7bmF0dXJl3MDEyMzQ1Njc4OQ"],
];

struct Keys {
    scrubber: Arc<Scrubber>,
    spellings: Vec<Vec<u8>>,
}

static SETS: LazyLock<[Keys; 4]> = LazyLock::new(|| {
    KEYS.map(|keys| Keys {
        scrubber: Scrubber::new(keys.iter().copied()).unwrap().into(),
        spellings: keys.iter().flat_map(|key| spellings(key)).map(String::into_bytes).collect(),
    })
});

fn spellings(key: &str) -> Vec<String> {
    let json = serde_json::to_string(key).unwrap();
    let in_url = utf8_percent_encode(key, NON_ALPHANUMERIC).to_string();
    let mut all = vec![key.into(), json[1..json.len() - 1].replace('/', "\\/"), in_url, hex::encode(key)];
    for (before, engine) in [("", BASE64_STANDARD), ("u", BASE64_URL_SAFE), ("u:", BASE64_STANDARD)] {
        all.push(engine.encode(format!("{before}{key}\n")));
    }
    all
}

pub fn check(input: &[u8]) {
    let [set, template @ ..] = input else { return };
    let Keys { scrubber, spellings } = pick(&*SETS, *set);
    let text = expanded(template, spellings);
    let first_key = |text: &[u8]| {
        (0..text.len()).find(|&at| spellings.iter().any(|it| it[0] == text[at] && text[at..].starts_with(it)))
    };

    let clean = scrubber.scrub(&text);
    assert_eq!((clean.len(), first_key(&clean)), (text.len(), None));
    assert!(clean.iter().zip(&text).all(|(new, old)| new == old || *new == b'x'));
    assert_eq!(streamed(scrubber, &text), (clean.to_vec(), *clean != *text));

    let (mut search, mut end) = (Search::new(scrubber.clone()), 0);
    let is_stopped = chunks(&text).into_iter().any(|chunk| {
        end += chunk.len();
        search.push(chunk).is_err()
    });
    assert!(is_stopped || first_key(&text).is_none());
    assert_eq!(first_key(&leak::replace(scrubber, &text, |_| Some("other")).unwrap_or(text.clone())), None);

    let harmless: Vec<u8> = text.into_iter().filter(|byte| !byte.is_ascii_digit()).collect();
    assert_eq!(streamed(scrubber, &harmless), (harmless.clone(), false));
    assert!(Search::new(scrubber.clone()).push(&harmless).is_ok());
}

fn expanded(template: &[u8], spellings: &[Vec<u8>]) -> Vec<u8> {
    let (mut text, mut bytes) = (Vec::new(), template.iter().copied());
    while let Some(byte) = bytes.next() {
        let Some(which) = b"@<>".contains(&byte).then(|| bytes.next()).flatten() else {
            text.push(byte);
            continue;
        };
        let whole = pick(spellings, which);
        let (start, end) = whole.split_at(whole.len() / 2);
        text.extend(if byte == b'>' { &[] } else { start });
        text.extend(if byte == b'<' { &[] } else { end });
    }
    text
}

/// What is passed on, and whether a key was found.
fn streamed(scrubber: &Arc<Scrubber>, text: &[u8]) -> (Vec<u8>, bool) {
    let (mut stream, mut passed) = (StreamScrubber::new(scrubber.clone()), Vec::new());
    for chunk in chunks(text) {
        passed.extend_from_slice(&stream.push(Bytes::copy_from_slice(chunk), false));
    }
    passed.extend_from_slice(&stream.push(Bytes::new(), true));
    (passed, stream.found)
}
