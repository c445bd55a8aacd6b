//! Finding the few places in a text where one of many keys could start.
//!
//! It goes by a form's first four bytes only, as aho-corasick's own fast finder does. A filter on more of them would
//! be quicker, but its timing would tell an agent when a guess at those bytes is right.

const BLOCK: usize = 64;
const SHORTEST_WORD: usize = 8;
const LONGEST_WORD: usize = 16;
/// The punctuation that most often breaks up a long word in prose, code and JSON.
const BREAKS: [u8; 4] = *b".:(\"";
const HASH_BITS: u32 = 18;

pub(super) struct Starts {
    /// One bit for the hash of each form's first four bytes.
    openings: Box<[u64; 1 << (HASH_BITS - 6)]>,
    /// None if some form has a space or a byte that is not ASCII near its start.
    word: Option<Word>,
}

/// Every form starts with `length` bytes of printable ASCII, of which none is among `breaks`.
#[derive(Clone, Copy)]
struct Word {
    length: usize,
    breaks: [u8; 4],
}

impl Starts {
    pub fn of<'a>(forms: impl Iterator<Item = &'a [u8]>) -> Self {
        let (mut openings, mut word) = (Box::new([0; _]), Word { length: LONGEST_WORD, breaks: BREAKS });
        for form in forms {
            if let Some((at, bit)) = form.first_chunk().copied().map(opening_bit) {
                openings[at] |= bit;
            }
            let start = form.get(..word.length).unwrap_or(form);
            word.breaks = word.breaks.map(|stop| if start.contains(&stop) { b' ' } else { stop });
            word.length = start.iter().take_while(|byte| word.has(**byte)).count();
        }
        Self { openings, word: Some(word).filter(|word| word.length >= SHORTEST_WORD) }
    }

    /// The first such place at or after `from`.
    pub fn find(&self, text: &[u8], mut from: usize) -> Option<usize> {
        let opens = |rest: &[u8]| {
            let opening = rest.first_chunk().copied().map(opening_bit);
            opening.is_some_and(|(at, bit)| self.openings[at] & bit != 0)
        };
        while let Some(word) = self.word
            && let Some(block) = text[from..].first_chunk()
        {
            let mut places = word.starts_in(block);
            while places != 0 {
                let place = places.trailing_zeros() as usize;
                if opens(&block[place..]) {
                    return Some(from + place);
                }
                places &= places - 1;
            }
            from += BLOCK - word.length + 1;
        }
        text[from..].windows(4).position(opens).map(|place| from + place)
    }
}

/// These have no branch, so that they compile to SIMD.
impl Word {
    fn has(self, byte: u8) -> bool {
        let is_printable = byte.cast_signed() > b' '.cast_signed();
        self.breaks.iter().fold(is_printable, |has, stop| has & (byte != *stop))
    }

    /// One bit for each place where such a word begins.
    fn starts_in(self, block: &[u8; BLOCK]) -> u64 {
        let flags: [u8; BLOCK] = std::array::from_fn(|at| self.has(block[at]).into());
        // The product has the lowest bit of each of the eight bytes in its top byte.
        let gather = |flags: &[u8; 8]| u64::from_le_bytes(*flags).wrapping_mul(0x0102_0408_1020_4080) >> 56;
        let bits = flags.as_chunks().0.iter().rev().fold(0, |bits, flags| (bits << 8) | gather(flags));
        [1, 2, 4, self.length - SHORTEST_WORD].into_iter().fold(bits, |bits, by| bits & (bits >> by))
    }
}

fn opening_bit(opening: [u8; 4]) -> (usize, u64) {
    let hash = u32::from_le_bytes(opening).wrapping_mul(0x9e37_79b1) >> (u32::BITS - HASH_BITS);
    (hash as usize / 64, 1 << (hash % 64))
}
