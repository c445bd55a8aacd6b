//! Cutting an input into the chunks in which a network might deliver it.

use std::hash::{DefaultHasher, Hash, Hasher};

/// The input itself decides where, so that a saved one fails again.
pub fn chunks(mut input: &[u8]) -> Vec<&[u8]> {
    let mut random = DefaultHasher::new();
    input.hash(&mut random);
    let longest = [1, 4, 16, 200][random.finish() as usize % 4];
    let mut chunks = Vec::new();
    while !input.is_empty() {
        random.write_u8(0);
        let (chunk, rest) = input.split_at((1 + random.finish() as usize % longest).min(input.len()));
        chunks.push(chunk);
        input = rest;
    }
    chunks
}
