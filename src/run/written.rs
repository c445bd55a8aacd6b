//! What a run has lately written to hosts with a credential. A word of it that comes back in a reply is the agent's own,
//! and no token that the host has issued.

use std::collections::VecDeque;

use parking_lot::Mutex;

const MAX_KEPT: usize = 128 << 10;
const SHORTEST_WORD: usize = 16;

/// It is kept as it came, since nearly every write adds to it and few replies have a token to look up.
#[derive(Default)]
pub struct Written(Mutex<VecDeque<u8>>);

impl Written {
    pub fn add(&self, text: &[u8]) {
        let (mut kept, text) = (self.0.lock(), &text[text.len().saturating_sub(MAX_KEPT)..]);
        let excess = (kept.len() + text.len()).saturating_sub(MAX_KEPT);
        kept.drain(..excess);
        kept.extend(text);
    }

    /// Whether it has each long word of `token`. False for a token with none.
    pub fn has(&self, token: &str) -> bool {
        let words = token.split(|c: char| !c.is_ascii_alphanumeric() && !"-_".contains(c));
        let (mut kept, mut words) =
            (self.0.lock(), words.filter(|word| word.len() >= SHORTEST_WORD).peekable());
        let kept = kept.make_contiguous();
        words.peek().is_some() && words.all(|word| memchr::memmem::find(kept, word.as_bytes()).is_some())
    }
}
