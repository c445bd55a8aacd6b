//! Showing text that came from an agent, so that it stays text.

use std::borrow::Cow;

/// For one line of a terminal, page or chat: controls and unseen characters are spelled out as `\u{202e}`.
pub fn visible(text: &str) -> Cow<'_, str> {
    spell_out(text, is_unseen)
}

/// As [`visible`], but keeps line feeds and tabs.
pub fn visible_lines(text: &str) -> Cow<'_, str> {
    spell_out(text, |c| is_unseen(c) && c != '\n' && c != '\t')
}

fn spell_out(text: &str, hidden: impl Fn(char) -> bool) -> Cow<'_, str> {
    if !text.chars().any(&hidden) {
        return text.into();
    }
    let mut shown = String::with_capacity(text.len() + 16);
    for c in text.chars() {
        if hidden(c) { shown.extend(c.escape_default()) } else { shown.push(c) }
    }
    shown.into()
}

/// Controls, odd spaces, and Unicode's default-ignorable characters, which include the bidirectional marks.
pub fn is_unseen(c: char) -> bool {
    c.is_control()
        || (c.is_whitespace() && c != ' ')
        || matches!(c,
            '\u{ad}' | '\u{34f}' | '\u{61c}' | '\u{115f}' | '\u{1160}' | '\u{17b4}' | '\u{17b5}'
            | '\u{180b}'..='\u{180f}' | '\u{200b}'..='\u{200f}' | '\u{202a}'..='\u{202e}'
            | '\u{2060}'..='\u{206f}' | '\u{2800}' | '\u{3164}' | '\u{fe00}'..='\u{fe0f}' | '\u{feff}'
            | '\u{ffa0}' | '\u{fff0}'..='\u{fffb}' | '\u{1bca0}'..='\u{1bca3}' | '\u{1d173}'..='\u{1d17a}'
            | '\u{e0000}'..='\u{e0fff}')
}

/// At most `limit` characters, with a mark where it was cut.
pub fn shorten(text: &str, limit: usize) -> Cow<'_, str> {
    if text.len() <= limit {
        return text.into();
    }
    match text.char_indices().nth(limit) {
        Some((end, _)) => format!("{}…", &text[..end]).into(),
        None => text.into(),
    }
}

/// "1 call", "2 calls".
pub fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// "a, b, c and 7 more".
pub fn some_of(names: &[String]) -> String {
    const SHOWN: usize = 8;
    let first: Vec<_> = names.iter().take(SHOWN).map(|name| shorten(name, 200)).collect();
    let more =
        names.len().checked_sub(SHOWN).filter(|more| *more > 0).map(|more| format!(" and {more} more"));
    first.join(", ") + &more.unwrap_or_default()
}

pub fn byte_size(bytes: usize) -> String {
    match bytes {
        ..1024 => count(bytes as u64, "byte"),
        1024..1_048_576 => format!("{} KiB", bytes >> 10),
        _ => format!("{} MiB", bytes >> 20),
    }
}

/// ` Did you mean `x`?` for the closest known word, or nothing if none is close.
pub fn did_you_mean<'a>(given: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let given = given.to_lowercase();
    let scored = known.into_iter().map(|word| (strsim::jaro_winkler(&given, word), word));
    let best = scored.filter(|(score, _)| *score > 0.8).max_by(|a, b| a.0.total_cmp(&b.0));
    best.map(|(_, word)| format!(" Did you mean `{word}`?")).unwrap_or_default()
}

/// The message of an error and of each of its causes.
pub fn with_causes(error: &(dyn std::error::Error + 'static)) -> String {
    let mut messages: Vec<String> =
        std::iter::successors(Some(error), |error| error.source()).map(ToString::to_string).collect();
    messages.dedup();
    messages.join(": ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spells_out_what_would_move_the_cursor_or_hide() {
        assert_eq!(visible("a\x1b[2J\r\n\u{202e}é\u{e0041}"), r"a\u{1b}[2J\r\n\u{202e}é\u{e0041}");
        assert_eq!(visible_lines("a\n\tb\r\u{9b}"), "a\n\tb\\r\\u{9b}");
    }
}
