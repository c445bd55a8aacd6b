//! The notification that a terminal passes on to the desktop.

use crate::base::text::{shorten, visible};

const MAX_SUMMARY: usize = 200;

/// Terminals that do not know the sequence ignore it.
pub fn of(summary: &str) -> String {
    let variable = |name| std::env::var(name).unwrap_or_default();
    // A semicolon would start another field.
    let text = visible(&shorten(summary, MAX_SUMMARY)).replace(';', ",");
    let knows_only_777 = variable("TERM").starts_with("rxvt")
        || ["VTE_VERSION", "KONSOLE_VERSION"].into_iter().any(|name| !variable(name).is_empty());
    let sequence = if knows_only_777 {
        format!("\x1b]777;notify;tollgate: approval needed;{text}\x07")
    } else {
        format!("\x1b]9;tollgate: approval needed: {text}\x07")
    };
    match variable("TERM").as_str() {
        "dumb" => String::new(),
        _ if variable("TMUX").is_empty() => sequence,
        // tmux forwards it if `allow-passthrough` is on.
        _ => format!("\x1bPtmux;\x1b{sequence}\x1b\\"),
    }
}
