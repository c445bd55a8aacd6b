//! Finding a real key in what an agent sends. Only a whole key counts: a part of one would stop ordinary
//! traffic, and would let an agent guess a key piece by piece.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;

use super::forms::Form;
use super::scrub::{FILLER, Scrubber};
use crate::base::crypto::{Hash, hash};

/// Anything shorter is likely a word that stands for "no key", such as `not-needed`.
pub(super) const SHORTEST_KEY: usize = crate::base::redact::SHORTEST_KEY;
/// How many bytes of a key's prefix decide what a stream holds back. The agent can observe that, and so learn them.
const PREFIX_BYTES: usize = 3;

/// Tells keys apart without holding them.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct KeyId(Hash);

impl KeyId {
    pub fn of(key: &str) -> Self {
        Self(hash([key.as_bytes()]))
    }
}

pub struct Leak {
    pub key: KeyId,
    pub(super) form: Form,
    pub(super) place: Range<usize>,
}

/// The prefixes of whole keys, up to [`PREFIX_BYTES`] long.
#[derive(Default)]
pub(super) struct KeyPrefixes(HashSet<Vec<u8>>);

impl KeyPrefixes {
    pub fn add(&mut self, form: &[u8]) {
        self.0.extend((1..=PREFIX_BYTES).filter_map(|length| form.get(..length)).map(<[u8]>::to_vec));
    }

    fn fits(&self, text: &[u8]) -> bool {
        self.0.contains(&text[..text.len().min(PREFIX_BYTES)])
    }
}

/// `text` with each key replaced by its stand-in, or by filler where none fits. None if it has no key.
pub fn replace<'a>(
    scrubber: &Scrubber,
    text: &[u8],
    stand_in: impl Fn(KeyId) -> Option<&'a str>,
) -> Option<Vec<u8>> {
    let (mut clean, mut from) = (Vec::new(), 0);
    for Leak { key, form, place } in scrubber.leaks(text) {
        clean.extend_from_slice(&text[from..place.start]);
        match stand_in(key).filter(|_| form == Form::Text) {
            Some(stand_in) => clean.extend_from_slice(stand_in.as_bytes()),
            None => clean.resize(clean.len() + place.len(), FILLER),
        }
        from = place.end;
    }
    (from > 0).then(|| [&clean, &text[from..]].concat())
}

/// Searches a stream.
pub struct Search {
    scrubber: Arc<Scrubber>,
    /// The tail of the stream, which more bytes could turn into a key.
    open: Vec<u8>,
}

impl Search {
    pub fn new(scrubber: Arc<Scrubber>) -> Self {
        Self { scrubber, open: Vec::new() }
    }

    pub fn push(&mut self, chunk: &[u8]) -> Result<(), Leak> {
        let joined = (!self.open.is_empty()).then(|| [&self.open, chunk].concat());
        let text = joined.as_deref().unwrap_or(chunk);
        if let Some(leak) = self.scrubber.leaks(text).next() {
            return Err(leak);
        }
        let word = self.scrubber.last_word(text);
        let start = (word..text.len()).find(|&start| self.scrubber.leak_openings.fits(&text[start..]));
        self.open = text[start.unwrap_or(text.len())..].to_vec();
        Ok(())
    }

    /// How many of the latest bytes could be the start of a key.
    pub fn open_bytes(&self) -> usize {
        self.open.len()
    }

    /// Whether the held-back bytes are at most a key's prefix, which the agent can learn anyway.
    pub fn is_barely_open(&self) -> bool {
        self.open.len() < PREFIX_BYTES
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const KEY: &str = "sk-live/9fK2+mQ7_xW4zR8tB1nV6cY3";

    fn scrubber() -> Arc<Scrubber> {
        Arc::new(Scrubber::new([KEY, "not-needed"].into_iter()).unwrap())
    }

    #[test]
    fn a_part_of_a_key_or_a_placeholder_is_no_leak() {
        for text in [&KEY[1..], &KEY[..KEY.len() - 1], "xW4zR8tB1nV6cY3", "not-needed"] {
            assert!(scrubber().leaks(text.as_bytes()).next().is_none(), "{text}");
        }
    }

    #[test]
    fn what_is_held_back_does_not_tell_a_right_guess_from_a_wrong_one() {
        let held = |text: String| {
            let mut search = Search::new(scrubber());
            assert!(search.push(text.as_bytes()).is_ok());
            (search.open_bytes(), search.is_barely_open())
        };
        for known in PREFIX_BYTES..KEY.len() - 1 {
            assert_eq!(held(format!("a {}", &KEY[..=known])), held(format!("a {}#", &KEY[..known])));
        }
    }

    #[test]
    fn text_gets_the_stand_in_and_hex_keeps_its_length() {
        let text = format!("{KEY} {} {}.", KEY.replace('/', "\\/"), hex::encode(KEY));
        let clean = replace(&scrubber(), text.as_bytes(), |key| (key == KeyId::of(KEY)).then_some("other"));
        assert_eq!(clean.unwrap(), format!("other other {}.", "x".repeat(2 * KEY.len())).as_bytes());
    }

    proptest! {
        #![proptest_config(crate::seeded(200))]
        #[test]
        fn no_byte_of_a_key_is_let_go_however_it_is_split(before in "[sk -]{0,60}", size in 1..40usize) {
            let (text, mut search) = (format!("{before}{KEY}"), Search::new(scrubber()));
            let passed = text.as_bytes().chunks(size).enumerate().map_while(|(index, chunk)| {
                search.push(chunk).ok().map(|()| index * size + chunk.len() - search.open_bytes())
            });
            prop_assert!(passed.max().unwrap_or(0) <= before.len());
        }
    }
}
