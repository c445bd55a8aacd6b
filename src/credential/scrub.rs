//! Overwriting real keys in text on its way to an agent or a log.
//!
//! A key is overwritten by filler of the same length, so that every length field around it stays right.

use std::borrow::Cow;
use std::sync::Arc;

use aho_corasick::{AhoCorasick, AhoCorasickKind, Anchored, Input, Match, MatchKind, StartKind};
use bytes::Bytes;

use super::forms::{self, Form};
use super::leak::{self, KeyId, Leak};
use super::starts::Starts;

/// Anything shorter, such as the "ollama" that a local server takes, would be found in ordinary text.
const SHORTEST_KEY: usize = 8;
/// Past this many forms, aho-corasick does without SIMD and is twenty times slower.
const MOST_FOR_FAST_FINDER: usize = 64;
/// Valid in base64, JSON, a URL and a header.
pub const FILLER: u8 = b'x';

#[derive(Default)]
pub struct Scrubber {
    finder: Option<AhoCorasick>,
    /// Set if the finder is slow. It is then tried only at these places.
    starts: Option<Starts>,
    /// For each of the finder's patterns, the key that it is a leak of, if it is one.
    leaks: Vec<Option<(KeyId, Form)>>,
    pub(super) leak_openings: leak::KeyPrefixes,
    /// Whether some key contains a space, quote or bracket, which otherwise end a key.
    has_key_with_delimiter: bool,
    shortest: usize,
    longest: usize,
    /// One bit for each pair of bytes that some form begins with.
    openings: Vec<u64>,
}

impl Scrubber {
    pub fn new<'a>(keys: impl Iterator<Item = &'a str>) -> Result<Self, aho_corasick::BuildError> {
        let mut all = Vec::new();
        for key in keys.filter(|key| key.len() >= SHORTEST_KEY) {
            let id = (key.len() >= leak::SHORTEST_KEY).then(|| KeyId::of(key));
            all.extend(forms::of(key).map(|(text, form)| (text.into_bytes(), form, id)));
        }
        all.sort_unstable();
        all.dedup_by(|later, first| later.0 == first.0);
        let mut scrubber = Self { openings: vec![0; 1024], shortest: usize::MAX, ..Self::default() };
        for (text, form, id) in &all {
            if let Some((word, bit)) = text.first_chunk().copied().map(opening_bit) {
                scrubber.openings[word] |= bit;
            }
            let leak = id.filter(|_| *form != Form::Part).map(|id| (id, *form));
            if leak.is_some() {
                scrubber.leak_openings.add(text);
            }
            scrubber.leaks.push(leak);
            scrubber.has_key_with_delimiter |= text.iter().any(|byte| ends_word(*byte, false));
            scrubber.shortest = scrubber.shortest.min(text.len());
            scrubber.longest = scrubber.longest.max(text.len());
        }
        let (texts, mut finder) = (all.iter().map(|(text, ..)| text.as_slice()), AhoCorasick::builder());
        if all.len() > MOST_FOR_FAST_FINDER {
            scrubber.starts = Some(Starts::of(texts.clone()));
            finder.start_kind(StartKind::Anchored);
        }
        // A DFA would take milliseconds to build, and the fast finder does without it.
        let finder = finder
            .kind(Some(AhoCorasickKind::ContiguousNFA))
            .match_kind(MatchKind::LeftmostLongest)
            .build(texts)?;
        Ok(Self { finder: (!all.is_empty()).then_some(finder), ..scrubber })
    }

    fn matches<'a>(&'a self, text: &'a [u8]) -> impl Iterator<Item = Match> + 'a {
        let mut from = 0;
        std::iter::from_fn(move || self.find(text, from).inspect(|found| from = found.end()))
    }

    fn find(&self, text: &[u8], mut from: usize) -> Option<Match> {
        // Most headers are too short to be worth a search.
        let finder = self.finder.as_ref().filter(|_| text.len() - from >= self.shortest)?;
        let Some(starts) = &self.starts else { return finder.find(Input::new(text).range(from..)) };
        loop {
            let start = starts.find(text, from)?;
            match finder.find(Input::new(text).range(start..).anchored(Anchored::Yes)) {
                None => from = start + 1,
                found => return found,
            }
        }
    }

    /// The whole keys in `text`.
    pub fn leaks<'a>(&'a self, text: &'a [u8]) -> impl Iterator<Item = Leak> + 'a {
        self.matches(text).filter_map(|found| {
            let (key, form) = self.leaks[found.pattern().as_usize()]?;
            Some(Leak { key, form, place: found.range() })
        })
    }

    pub fn is_empty(&self) -> bool {
        self.finder.is_none()
    }

    /// Borrowed if there was nothing to overwrite.
    pub fn scrub<'a>(&self, text: &'a [u8]) -> Cow<'a, [u8]> {
        let mut clean = Cow::Borrowed(text);
        for found in self.matches(text) {
            clean.to_mut()[found.range()].fill(FILLER);
        }
        clean
    }

    pub fn scrub_text<'a>(&self, text: &'a str) -> Cow<'a, str> {
        match self.scrub(text.as_bytes()) {
            Cow::Borrowed(_) => text.into(),
            Cow::Owned(clean) => String::from_utf8_lossy(&clean).into_owned().into(),
        }
    }

    /// Where the ending of `text` starts that more bytes could turn into a key.
    ///
    /// An agent sees what is held back. Were that exactly a key's beginning, it could have a server echo guesses
    /// and learn the key a character at a time. So only the first two bytes of each form are compared.
    fn open_ending(&self, text: &[u8]) -> usize {
        let opens = |start: &usize| match text[*start..] {
            [first, second, ..] => {
                let (word, bit) = opening_bit([first, second]);
                self.openings[word] & bit != 0
            }
            [first] => self.openings[opening_bit([first, 0]).0..][..4].iter().any(|word| *word != 0),
            [] => false,
        };
        (self.last_word(text)..text.len()).find(opens).unwrap_or(text.len())
    }

    /// The start of the last word. A key that starts earlier cannot continue past the end of `text`.
    pub(super) fn last_word(&self, text: &[u8]) -> usize {
        let window = text.len().saturating_sub(self.longest);
        let end = text[window..].iter().rposition(|byte| ends_word(*byte, self.has_key_with_delimiter));
        end.map_or(window, |at| window + at + 1)
    }
}

/// Whether this byte ends any key. No key contains a control character, and few contain spaces, quotes or brackets.
fn ends_word(byte: u8, has_key_with_delimiter: bool) -> bool {
    byte.is_ascii_control()
        || (!has_key_with_delimiter && (!byte.is_ascii() || b" \"'<>[]{},".contains(&byte)))
}

fn opening_bit(pair: [u8; 2]) -> (usize, u64) {
    let index = usize::from(u16::from_be_bytes(pair));
    (index / 64, 1 << (index % 64))
}

/// Scrubs a stream. It holds back only an ending that could be the start of a key, so that an event, which
/// ends in a blank line, is never delayed.
pub struct StreamScrubber {
    scrubber: Arc<Scrubber>,
    held: Vec<u8>,
    /// Also for a key that is still held back, because a longer one may begin with it.
    pub found: bool,
}

impl StreamScrubber {
    pub fn new(scrubber: Arc<Scrubber>) -> Self {
        Self { scrubber, held: Vec::new(), found: false }
    }

    pub fn scrubber(&self) -> &Arc<Scrubber> {
        &self.scrubber
    }

    pub fn held_bytes(&self) -> usize {
        self.held.len()
    }

    /// A stream can outlast the keys that were known when it began.
    pub fn update(&mut self, scrubber: Arc<Scrubber>) {
        self.scrubber = scrubber;
    }

    /// Returns what can be passed on now; with `is_last`, which says that no key can go on past the chunk, everything.
    pub fn push(&mut self, chunk: Bytes, is_last: bool) -> Bytes {
        if self.scrubber.is_empty() {
            return chunk;
        }
        let text = if self.held.is_empty() { chunk } else { [&self.held, &chunk[..]].concat().into() };
        let mut end = if is_last { text.len() } else { self.scrubber.open_ending(&text) };
        let mut clean = Cow::Borrowed(&text[..]);
        for found in self.scrubber.matches(&text) {
            self.found = true;
            if found.end() > end {
                end = end.min(found.start());
                break;
            }
            clean.to_mut()[found.range()].fill(FILLER);
        }
        self.held = text[end..].to_vec();
        match clean {
            Cow::Borrowed(_) => text.slice(..end),
            Cow::Owned(clean) => Bytes::from(clean).slice(..end),
        }
    }
}

#[cfg(test)]
mod tests {
    use base64::Engine;
    use base64::engine::general_purpose::STANDARD;
    use proptest::prelude::*;

    use super::*;

    const KEY: &str = "sk-live/9fK2+mQ7_xW4zR8tB1nV6cY3";

    fn scrubber() -> Arc<Scrubber> {
        Arc::new(Scrubber::new([KEY, "short"].into_iter()).unwrap())
    }

    fn in_pieces(text: &[u8], cuts: &[usize]) -> Vec<u8> {
        let (mut stream, mut out, mut from) = (StreamScrubber::new(scrubber()), Vec::new(), 0);
        for &cut in cuts.iter().chain([&text.len()]) {
            out.extend(stream.push(Bytes::copy_from_slice(&text[from..cut]), false));
            from = cut;
        }
        out.extend(stream.push(Bytes::new(), true));
        out
    }

    #[test]
    fn each_form_is_overwritten_wherever_it_is_split() {
        for form in [KEY, "sk-live%2F9fK2%2BmQ7_xW4zR8tB1nV6cY3", r"sk-live\/9fK2+mQ7_xW4zR8tB1nV6cY3"] {
            let (text, expected) =
                (format!("a short {form}."), format!("a short {}.", "x".repeat(form.len())));
            for cut in 0..=text.len() {
                assert_eq!(in_pieces(text.as_bytes(), &[cut]), expected.as_bytes());
            }
        }
    }

    #[test]
    fn base64_hides_no_key_at_any_offset() {
        for user in ["", "a", "ab", "x-access-token:"] {
            let clean = in_pieces(STANDARD.encode(format!("{user}{KEY}!")).as_bytes(), &[]);
            let decoded = STANDARD.decode(clean).unwrap();
            assert!(KEY.as_bytes().windows(3).all(|part| !decoded.windows(3).any(|other| other == part)));
        }
    }

    #[test]
    fn another_jwt_of_the_same_issuer_is_left_alone() {
        let token = |signature| format!("eyJhbGciOiJSUzI1NiJ9.eyJpc3MiOiJhY21lLWNvcnAifQ.{signature}");
        let (own, other) = (token("aFirstSignature0123456789"), token("anotherSignature012345678"));
        let scrubber = Scrubber::new([own.as_str()].into_iter()).unwrap();
        assert_eq!(
            (scrubber.scrub_text(&other), scrubber.scrub_text(&own)),
            (other.as_str().into(), "x".repeat(own.len()).into())
        );
    }

    #[test]
    fn a_whole_event_is_not_held_back() {
        let event = Bytes::from("data: sk-li\n\n");
        assert_eq!(StreamScrubber::new(scrubber()).push(event.clone(), false), event);
    }

    #[test]
    fn what_is_held_back_does_not_tell_a_right_guess_from_a_wrong_one() {
        let passed = |text: String| StreamScrubber::new(scrubber()).push(text.into(), false).len();
        for known in 2..KEY.len() - 1 {
            assert_eq!(
                passed(format!("echo {}", &KEY[..=known])),
                passed(format!("echo {}#", &KEY[..known]))
            );
        }
    }

    proptest! {
        #![proptest_config(crate::seeded(200))]
        #[test]
        fn many_other_keys_change_nothing(
            parts in prop::collection::vec(("(sk-l|[a ,.:é\n]){0,90}", 0..4usize, any::<bool>()), 0..6),
            other in prop::sample::select(&["another-key-", "an odd key, ", "ya29.a-long:key(-", "eight-b"][..]),
        ) {
            let others: Vec<_> = (0..9).map(|number| format!("{other}{number}")).collect();
            let spelt = |is_packed, key| if is_packed { hex::encode(key) } else { String::from(key) };
            let keys = [KEY, &KEY[1..], &others[0][..], &others[0][1..]];
            let text: String = parts.into_iter().map(|(gap, key, is_packed)| gap + &spelt(is_packed, keys[key])).collect();
            let few = Scrubber::new([&others[0][..], KEY].into_iter()).unwrap();
            let many = Scrubber::new(others.iter().map(String::as_str).chain([KEY])).unwrap();
            prop_assert!(many.starts.is_some());
            let forms = forms::of(KEY).chain(forms::of(&others[0])).map(|(text, _)| text);
            let plain = AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(forms).unwrap();
            let mut expected = text.clone().into_bytes();
            plain.find_iter(&text).for_each(|found| expected[found.range()].fill(FILLER));
            prop_assert_eq!(many.scrub(text.as_bytes()), &expected[..]);
            prop_assert_eq!(few.scrub(text.as_bytes()), &expected[..]);
        }

        #[test]
        fn splitting_changes_nothing(parts in prop::collection::vec((0..KEY.len(), 0..40usize), 0..6), seeds: [u16; 4]) {
            let text: String = parts.iter().map(|&(from, to)| &KEY[from % 3 * 8..to.clamp(16, KEY.len())]).collect();
            let mut cuts = seeds.map(|seed| usize::from(seed) % (text.len() + 1));
            cuts.sort_unstable();
            prop_assert_eq!(in_pieces(text.as_bytes(), &cuts), scrubber().scrub(text.as_bytes()).into_owned());
        }
    }
}
