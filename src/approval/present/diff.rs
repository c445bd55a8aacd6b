//! Edits as diffs. No unchanged line is folded away: it is sent too, and may be what the call is really about.

use std::time::Instant;

use similar::{Algorithm, DiffTag, capture_diff_slices_deadline};

use super::{Content, Part};
use crate::base::text::count;

/// With more lines on both sides together, the old text is shown as removed and the new one as added.
const MAX_COMPARED: usize = 10_000;

/// Past the `deadline` the diff is still right, but may be longer than it has to be.
pub fn between(name: String, old: &str, new: &str, deadline: Instant) -> Part {
    // A line feed at the end of only one side is a change, and shows as an empty line.
    let both_end = [old, new].iter().all(|text| text.is_empty() || text.ends_with('\n'));
    let (old, new) = (lines(old, both_end), lines(new, both_end));
    let mut text = String::new();
    let mut add = |sign: &str, lines: &[&str]| lines.iter().for_each(|line| text.extend([sign, line, "\n"]));
    if old.len() + new.len() > MAX_COMPARED || Instant::now() >= deadline {
        add("-", &old);
        add("+", &new);
    } else {
        for step in capture_diff_slices_deadline(Algorithm::Myers, &old, &new, Some(deadline)) {
            match step.as_tag_tuple() {
                (DiffTag::Equal, same, _) => add(" ", old.get(same).unwrap_or_default()),
                (_, removed, added) => {
                    add("-", old.get(removed).unwrap_or_default());
                    add("+", new.get(added).unwrap_or_default());
                }
            }
        }
    }
    change(name, text)
}

/// What a file is given, whatever it held before.
pub fn written(name: String, content: &str) -> Part {
    let lines = lines(content, true);
    let text = lines.iter().map(|line| format!("+{line}")).collect::<Vec<_>>().join("\n");
    let title = format!("New content: {}", count(lines.len() as u64, "line"));
    Part { title, name, content: Content::Diff { text } }
}

/// A unified diff, or a patch for `apply_patch`.
pub fn patch(name: String, patch: &str) -> Part {
    let mut text = String::new();
    for line in lines(patch, true) {
        text.extend([if line.starts_with(['+', '-', ' ']) { "" } else { "@" }, line, "\n"]);
    }
    change(name, text)
}

fn lines(text: &str, drops_last_feed: bool) -> Vec<&str> {
    match text.strip_suffix('\n').filter(|_| drops_last_feed) {
        _ if text.is_empty() => Vec::new(),
        shorter => shorter.unwrap_or(text).split('\n').collect(),
    }
}

fn change(name: String, mut text: String) -> Part {
    text.pop();
    let marked = |sign: char| text.split('\n').filter(|line| line.starts_with(sign)).count() as u64;
    let title = format!("Change: {} removed, {} added", count(marked('-'), "line"), marked('+'));
    Part { title, name, content: Content::Diff { text } }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded(500))]
        #[test]
        fn both_sides_can_be_read_back(old in "[ab+\r\n -]{0,30}", new in "[ab+\r\n -]{0,30}", seconds in 0..2u64) {
            let part = between(String::new(), &old, &new, Instant::now() + Duration::from_secs(seconds));
            let Content::Diff { text } = part.content else { panic!("no diff") };
            let side = |other: char| {
                let lines = text.split('\n').filter(|line| !line.starts_with(other));
                lines.filter_map(|line| line.get(1..)).collect::<Vec<_>>().join("\n")
            };
            for (shown, given) in [(side('+'), &old), (side('-'), &new)] {
                prop_assert!(shown == *given || shown + "\n" == *given);
            }
            prop_assert_eq!(text.split('\n').any(|line| line.starts_with(['+', '-'])), old != new);
        }
    }
}
