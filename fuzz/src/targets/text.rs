//! What an agent wrote cannot steer a terminal, and ordinary text is shown as it is.

use tollgate::base::text::{shorten, visible, visible_lines};

pub fn check(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let steers = |c| {
        matches!(c, '\0'..='\x1f' | '\x7f'..='\u{9f}' | '\u{61c}' | '\u{200e}' | '\u{200f}')
            || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    };
    let (line, lines) = (visible(&text), visible_lines(&text));
    assert!(!line.contains(steers) && !lines.replace(['\n', '\t'], "").contains(steers));
    assert_eq!((visible(&line), visible(&lines)), (line.clone(), line.clone()));
    assert_eq!(lines.matches('\n').count(), text.matches('\n').count());

    // Nothing is dropped.
    let mut shown = line.chars();
    assert!(text.chars().filter(|c| c.is_ascii_graphic()).all(|c| shown.any(|other| other == c)));
    assert!(line.chars().count() >= text.chars().count());
    assert!(line == text || text.contains(|c| !matches!(c, ' '..='~')));

    let limit = input.len() / 2;
    let kept: String = text.chars().take(limit).collect();
    assert_eq!(shorten(&text, limit), if kept == text { kept } else { kept + "…" });
}
