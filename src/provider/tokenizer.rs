//! Counts text with OpenAI's published tokenizers. Each is loaded on first use, which blocks.

use std::collections::HashSet;
use std::sync::LazyLock;

use tiktoken_rs::CoreBPE;
use tiktoken_rs::tokenizer::{Tokenizer as Encoding, get_tokenizer};

/// Text is counted in segments of at most this size, which bounds the time and stack that one word can take.
const MAX_SEGMENT_BYTES: usize = 4096;

static O200K: LazyLock<Option<CoreBPE>> = LazyLock::new(|| tiktoken_rs::o200k_base().ok());
static CL100K: LazyLock<Option<CoreBPE>> = LazyLock::new(|| tiktoken_rs::cl100k_base().ok());

#[derive(Clone, Copy)]
pub struct Tokenizer(&'static LazyLock<Option<CoreBPE>>);

impl Tokenizer {
    pub fn of(model: &str) -> Option<Self> {
        match get_tokenizer(model.strip_prefix("openai/").unwrap_or(model))? {
            Encoding::O200kBase | Encoding::O200kHarmony => Some(Self(&O200K)),
            Encoding::Cl100kBase => Some(Self(&CL100K)),
            _ => None,
        }
    }

    /// The most tokens that `text` can make, whatever the provider puts around it. Its first and last words can
    /// merge with their neighbours, so they count a token a byte. So does a word too long for a segment.
    pub fn most_tokens(self, text: &str) -> u64 {
        let mut breaks = word_breaks(text).peekable();
        let Some(mut start) = breaks.next() else { return text.len() as u64 };
        let mut tokens = start;
        while let Some(mut end) = breaks.next() {
            while let Some(later) = breaks.next_if(|later| later - start <= MAX_SEGMENT_BYTES) {
                end = later;
            }
            tokens += self.count(&text[start..end]);
            start = end;
        }
        (tokens + text.len() - start) as u64
    }

    fn count(self, segment: &str) -> usize {
        let encoder = self.0.as_ref().filter(|_| segment.len() <= MAX_SEGMENT_BYTES);
        let counted = encoder.and_then(|encoder| encoder.count(segment, &HashSet::new()).ok());
        // cl100k joins the white space at the very end of a text, which can save a token.
        counted.map_or(segment.len(), |tokens| tokens + 1)
    }
}

/// Offsets at which both tokenizers start a new word, whatever comes before or after.
fn word_breaks(text: &str) -> impl Iterator<Item = usize> {
    let is_break = |before: char, after: char| match (before, after) {
        (_, ' ') => !before.is_whitespace(),
        ('\n', _) => !after.is_whitespace() && after != '/',
        _ => before.is_ascii_alphanumeric() && after.is_ascii_punctuation() && after != '\'',
    };
    let pairs = text.chars().zip(text.char_indices().skip(1));
    pairs.filter_map(move |(before, (offset, after))| is_break(before, after).then_some(offset))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const TEXT: &str =
        "([a-cA-C0-9]{1,6}|[ \n\r\t]{1,3}|['/_\"{.]|'s|<\\|endoftext\\|>|[é漢\u{301}\u{a0}🦀]){0,40}";

    #[test]
    fn no_surrounding_text_makes_more_tokens_than_the_bound() {
        proptest!(crate::seeded(500), |(parts in [TEXT, TEXT, TEXT])| {
            let tokenizer = Tokenizer::of("gpt-4o").unwrap();
            let real = O200K.as_ref().unwrap().count_ordinary(&parts.concat()) as u64;
            prop_assert!(real <= parts.iter().map(|part| tokenizer.most_tokens(part)).sum());
        });
    }

    #[test]
    fn prose_is_counted_closely_and_an_endless_word_by_its_bytes() {
        for model in ["gpt-5.4", "openai/gpt-4o", "gpt-4-turbo"] {
            let tokenizer = Tokenizer::of(model).unwrap();
            assert!((3000..3020).contains(&tokenizer.most_tokens(&"the quick fox ".repeat(1000))));
            assert!(tokenizer.most_tokens(&format!("a {} b", "x".repeat(100_000))) >= 100_000);
        }
        assert!(Tokenizer::of("claude-opus-5-5").is_none());
    }
}
