//! A set of the records of one block, by their places in it.

use super::BLOCK;

const WORDS: usize = BLOCK / 64;
const BITMAP_BYTES: usize = BLOCK / 8;

pub struct Members([u64; WORDS]);

impl Members {
    pub const NONE: Self = Self([0; WORDS]);
    pub const ALL: Self = Self([u64::MAX; WORDS]);

    pub fn insert(&mut self, place: usize) {
        if let Some(word) = self.0.get_mut(place / 64) {
            *word |= 1 << (place % 64);
        }
    }

    pub fn keep_only(&mut self, other: &Self) {
        self.0.iter_mut().zip(&other.0).for_each(|(own, other)| *own &= other);
    }

    /// In rising order.
    pub fn places(&self) -> impl DoubleEndedIterator<Item = usize> {
        let words = self.0.iter().enumerate().filter(|(_, word)| **word != 0);
        words.flat_map(|(at, word)| {
            (0..64).filter(move |bit| (word >> bit) & 1 == 1).map(move |bit| at * 64 + bit)
        })
    }

    /// A list of places while that is shorter than a bitmap. The length tells which it is.
    pub fn encode(&self) -> Vec<u8> {
        if self.0.iter().map(|word| 2 * word.count_ones() as usize).sum::<usize>() < BITMAP_BYTES {
            self.places().flat_map(|place| (place as u16).to_le_bytes()).collect()
        } else {
            self.0.iter().flat_map(|word| word.to_le_bytes()).collect()
        }
    }

    pub fn decode(bytes: &[u8]) -> Self {
        let mut members = Self::NONE;
        if bytes.len() == BITMAP_BYTES {
            members
                .0
                .iter_mut()
                .zip(bytes.as_chunks().0)
                .for_each(|(word, bytes)| *word = u64::from_le_bytes(*bytes));
        } else {
            bytes.as_chunks().0.iter().for_each(|place| members.insert(u16::from_le_bytes(*place).into()));
        }
        members
    }
}
