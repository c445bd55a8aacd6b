//! A question on the terminal, before a command starts.

use std::io::{IsTerminal, Write};

use crate::base::text::visible;

pub fn person_is_there() -> bool {
    std::io::stdin().is_terminal() && std::io::stderr().is_terminal() && super::tree::is_in_foreground()
}

/// No, unless a person is at the terminal and says yes.
pub fn confirm(question: &str) -> bool {
    let mut answer = String::new();
    person_is_there()
        && write!(std::io::stderr(), "tollgate: {} [y/N] ", visible(question)).is_ok()
        && std::io::stdin().read_line(&mut answer).is_ok()
        && matches!(answer.trim().to_ascii_lowercase().as_str(), "y" | "yes")
}
