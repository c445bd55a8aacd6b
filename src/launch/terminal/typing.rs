//! Telling the keys that a person types from what a terminal types by itself.
//!
//! Output can make a terminal report its cursor, title or clipboard. Every such report is an escape sequence,
//! so nothing within one counts as a key.

use std::collections::VecDeque;

#[derive(Debug, PartialEq)]
pub enum Key {
    Text(char),
    Enter,
    Erase,
    EraseLine,
    /// Ctrl-C, Ctrl-D, Ctrl-Z or Ctrl-\.
    Control(u8),
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Within {
    #[default]
    Nothing,
    Escape,
    Sequence,
    /// A report that carries text, up to its terminator.
    Text,
}

#[derive(Default)]
pub struct Keys {
    within: Within,
    /// The start of a character.
    partial: Vec<u8>,
    typed: VecDeque<Key>,
}

impl Keys {
    pub fn feed(&mut self, bytes: &[u8]) {
        for &byte in bytes {
            self.within = match (self.within, byte) {
                (_, 0x03 | 0x04 | 0x1a | 0x1c) => self.push(Key::Control(byte)),
                (_, 0x1b) => Within::Escape,
                (Within::Escape, b']' | b'P' | b'X' | b'^' | b'_') => Within::Text,
                (Within::Escape, b'[' | b'O') => Within::Sequence,
                (Within::Escape, _) | (Within::Sequence, 0x40..=0x7e) | (Within::Text, 0x07) => {
                    Within::Nothing
                }
                (Within::Nothing, b'\r' | b'\n') => self.push(Key::Enter),
                (Within::Nothing, 0x08 | 0x7f) => self.push(Key::Erase),
                (Within::Nothing, 0x15) => self.push(Key::EraseLine),
                (Within::Nothing, _) => self.text(byte),
                (within, _) => within,
            };
        }
    }

    pub fn pop(&mut self) -> Option<Key> {
        self.typed.pop_front()
    }

    pub fn has_text(&self) -> bool {
        self.typed.iter().any(|key| matches!(key, Key::Text(_)))
    }

    fn push(&mut self, key: Key) -> Within {
        self.typed.push_back(key);
        Within::Nothing
    }

    fn text(&mut self, byte: u8) -> Within {
        self.partial.push(byte);
        match str::from_utf8(&self.partial) {
            Err(error) if error.error_len().is_none() => return Within::Nothing,
            Err(_) => {}
            Ok(text) => self.typed.extend(text.chars().filter(|c| !c.is_control()).map(Key::Text)),
        }
        self.partial.clear();
        Within::Nothing
    }
}

/// Whether the person has begun a line and not ended it, whoever the line was for.
#[derive(Default)]
pub struct LineTracker {
    keys: Keys,
    length: usize,
}

impl LineTracker {
    pub fn follow(&mut self, bytes: &[u8]) {
        self.keys.feed(bytes);
        while let Some(key) = self.keys.pop() {
            self.length = match key {
                Key::Text(_) => self.length.saturating_add(1),
                Key::Erase => self.length.saturating_sub(1),
                Key::Enter | Key::EraseLine | Key::Control(_) => 0,
            };
        }
    }

    pub fn is_mid_line(&self) -> bool {
        self.length > 0
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn keys(bytes: &[u8]) -> Vec<Key> {
        let mut keys = Keys::default();
        bytes.chunks(1).for_each(|byte| keys.feed(byte));
        keys.typed.into()
    }

    #[test]
    fn reads_text_and_leaves_out_arrows_and_cursor_reports() {
        assert_eq!(
            keys("\x1b[12;1Ré\x1bOA\x1b[?1;2$y\x7f\r".as_bytes()),
            [Key::Text('é'), Key::Erase, Key::Enter]
        );
    }

    proptest! {
        #![proptest_config(crate::seeded(256))]
        #[test]
        fn no_report_types_a_key(kind in "[\\]P_^X]", text in "[ -~\r\n]{0,20}", end in "\x07|\x1b\\\\") {
            prop_assert_eq!(keys(format!("\x1b{kind}{text}{end}n").as_bytes()), [Key::Text('n')]);
        }
    }
}
