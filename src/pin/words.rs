//! Which words of a diff have changed. A description is one long line, in which a new sentence is easily missed.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use similar::{Algorithm, DiffTag, capture_diff_slices_deadline};

/// After this the words that are left count as changed.
const WITHIN: Duration = Duration::from_millis(200);
/// The size of the lines that replace each other, above which they are not compared.
const MAX_BYTES: usize = 256 << 10;

/// By the number of a line in the diff, from 0: its text after the sign, in pieces of which every second has changed.
pub type Marked = BTreeMap<usize, Vec<String>>;

/// Covers the lines that replace or are replaced. A line that was only added or removed has changed as a whole.
pub fn mark(diff: &str) -> Marked {
    let (mut marked, deadline) = (Marked::new(), Instant::now() + WITHIN);
    let lines: Vec<_> = diff.split('\n').enumerate().collect();
    let is_edit = |line: &str| line.starts_with(['-', '+']);
    for edit in lines.chunk_by(|one, next| is_edit(one.1) && is_edit(next.1)) {
        if edit.len() < 2 || edit.iter().map(|(_, line)| line.len()).sum::<usize>() > MAX_BYTES {
            continue;
        }
        let [(old_lines, old), (new_lines, new)] = ['-', '+'].map(|sign| words_of(edit, sign));
        if old.is_empty() || new.is_empty() {
            continue;
        }
        for step in capture_diff_slices_deadline(Algorithm::Myers, &old, &new, Some(deadline)) {
            let (tag, in_old, in_new) = step.as_tag_tuple();
            let old_words = in_old.filter_map(|at| old_lines.get(at).zip(old.get(at)));
            for (line, word) in old_words.chain(in_new.filter_map(|at| new_lines.get(at).zip(new.get(at)))) {
                add(marked.entry(*line).or_default(), word, tag != DiffTag::Equal);
            }
        }
    }
    // Never show other text than the diff's.
    marked.retain(|at, pieces| {
        lines.get(*at).and_then(|(_, line)| line.get(1..)) == Some(pieces.concat().as_str())
    });
    marked
}

/// The words and the other characters of the lines with this sign, and the number of the line of each.
fn words_of<'a>(lines: &[(usize, &'a str)], sign: char) -> (Vec<usize>, Vec<&'a str>) {
    let (mut numbers, mut words) = (Vec::new(), Vec::new());
    for (number, line) in lines {
        let mut rest = line.strip_prefix(sign).unwrap_or_default();
        while let Some(first) = rest.chars().next() {
            let word_end = rest.find(|c: char| !c.is_alphanumeric()).unwrap_or(rest.len());
            let (word, after) = rest.split_at(word_end.max(first.len_utf8()));
            numbers.push(*number);
            words.push(word);
            rest = after;
        }
    }
    (numbers, words)
}

fn add(pieces: &mut Vec<String>, word: &str, has_changed: bool) {
    // Changed words with only a space between them read as one phrase.
    if has_changed
        && pieces.len() >= 3
        && pieces.len() % 2 == 1
        && pieces.last().is_some_and(|last| last == " ")
    {
        pieces.pop();
        pieces.last_mut().into_iter().for_each(|phrase| phrase.push(' '));
    }
    while pieces.is_empty() || pieces.len().is_multiple_of(2) != has_changed {
        pieces.push(String::new());
    }
    pieces.last_mut().into_iter().for_each(|piece| piece.push_str(word));
}
