//! The long words that a run has written to hosts with a credential. One that comes back in a later reply is the
//! agent's own, and no token that the host has issued.

use std::collections::HashSet;
use std::hash::BuildHasher;

use parking_lot::Mutex;

const SHORTEST: usize = 16;
const MAX_REMEMBERED: usize = 10_000;

#[derive(Default)]
pub struct SentWords(Mutex<HashSet<u64>>);

impl SentWords {
    pub fn add(&self, text: &[u8]) {
        for word in long_words(text) {
            let mut known = self.0.lock();
            if known.len() == MAX_REMEMBERED {
                return;
            }
            let digest = known.hasher().hash_one(word);
            known.insert(digest);
        }
    }

    /// False for text with no long word.
    pub fn has_all_of(&self, text: &[u8]) -> bool {
        let (known, mut words) = (self.0.lock(), long_words(text).peekable());
        words.peek().is_some() && words.all(|word| known.contains(&known.hasher().hash_one(word)))
    }
}

/// Looks at few bytes of ordinary text, since it skips to the last end of a word in each window.
fn long_words(mut text: &[u8]) -> impl Iterator<Item = &[u8]> {
    let is_end = |byte: &u8| !byte.is_ascii_alphanumeric() && !b"-_".contains(byte);
    std::iter::from_fn(move || {
        while let Some(end) = text.get(..SHORTEST)?.iter().rposition(is_end) {
            text = &text[end + 1..];
        }
        let (word, rest) = text.split_at(text.iter().position(is_end).unwrap_or(text.len()));
        text = rest;
        Some(word)
    })
}
