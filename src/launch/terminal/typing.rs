//! Telling the keys that a person types from what a terminal types by itself.
//!
//! Output can make a terminal report its cursor, title or clipboard. Every such report is an escape sequence,
//! so nothing within one counts as a key.

use std::collections::VecDeque;

/// Opens the question over a full-screen program. The program keeps the key while no call is held.
const HOTKEY: u8 = 0x1d;
pub const HOTKEY_NAME: &str = "Ctrl-]";
/// No key's sequence is longer.
const MAX_SEQUENCE: usize = 64;

#[derive(Debug, PartialEq)]
pub enum Key {
    Text(char),
    Enter,
    Erase,
    EraseLine,
    /// Ctrl-C, Ctrl-D, Ctrl-Z or Ctrl-\.
    Control(u8),
    Hotkey,
    Escape,
    Tab,
    Up,
    Down,
    PageUp,
    PageDown,
    Home,
    End,
    /// The start of pasted text, in which a line break is a space.
    Paste,
    /// Not a key: the row and column of the cursor.
    CursorReport(u16, u16),
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Within {
    #[default]
    Nothing,
    Escape,
    Sequence,
    /// A report that carries text, up to its terminator.
    Text,
    /// A mouse report of the oldest kind, with this many bytes to go. They can be any letter.
    Mouse(u8),
}

#[derive(Default)]
pub struct Keys {
    within: Within,
    /// The start of a character.
    partial: Vec<u8>,
    /// The parameters of the latest sequence.
    sequence: String,
    is_pasting: bool,
    typed: VecDeque<Key>,
}

impl Keys {
    pub fn feed(&mut self, bytes: &[u8]) {
        for &byte in bytes {
            self.within = match (self.within, byte) {
                (_, 0x03 | 0x04 | 0x1a | 0x1c) => {
                    self.is_pasting = false;
                    self.push(Key::Control(byte))
                }
                (_, 0x1b) => Within::Escape,
                (Within::Escape, b']' | b'P' | b'X' | b'^' | b'_') => Within::Text,
                (Within::Escape, b'[' | b'O') => {
                    self.sequence.clear();
                    Within::Sequence
                }
                (Within::Sequence, 0x40..=0x7e) => self.end_sequence(byte),
                (Within::Sequence, _) if self.sequence.len() < MAX_SEQUENCE => {
                    self.sequence.push(byte.into());
                    Within::Sequence
                }
                (Within::Mouse(left @ 2..), _) => Within::Mouse(left - 1),
                (Within::Escape | Within::Mouse(_), _) | (Within::Text, 0x07) => Within::Nothing,
                (Within::Nothing, b'\r' | b'\n') if self.is_pasting => self.push(Key::Text(' ')),
                (Within::Nothing, _) if self.is_pasting => self.text(byte),
                (Within::Nothing, _) => match control_key(byte) {
                    Some(key) => self.push(key),
                    None => self.text(byte),
                },
                (within, _) => within,
            };
        }
    }

    fn end_sequence(&mut self, last: u8) -> Within {
        let number = |text: &str| text.split(':').next()?.parse::<u16>().ok();
        let fields: Vec<_> = self.sequence.split(';').collect();
        let key = match (last, &fields[..]) {
            (b'M', [""]) => return Within::Mouse(3),
            (b'~', [edge @ ("200" | "201")]) => {
                self.is_pasting = *edge == "200";
                self.is_pasting.then_some(Key::Paste)
            }
            _ if self.is_pasting => None,
            (b'R', [row, column]) => number(row).zip(number(column)).map(|(y, x)| Key::CursorReport(y, x)),
            // A key that is let go.
            (_, [_, modifiers, ..]) if modifiers.ends_with(":3") => None,
            // Kitty's keyboard protocol, and xterm's `modifyOtherKeys`.
            (b'u', [code]) => encoded_key(code, 1),
            (b'u', [code, modifiers, ..]) | (b'~', ["27", modifiers, code]) => {
                encoded_key(code, number(modifiers).unwrap_or(1))
            }
            (b'A', _) => Some(Key::Up),
            (b'B', _) => Some(Key::Down),
            (b'~', ["5", ..]) => Some(Key::PageUp),
            (b'~', ["6", ..]) => Some(Key::PageDown),
            (b'H', _) | (b'~', ["1" | "7", ..]) => Some(Key::Home),
            (b'F', _) | (b'~', ["4" | "8", ..]) => Some(Key::End),
            _ => None,
        };
        self.typed.extend(key);
        Within::Nothing
    }

    /// Whether the last byte was an escape, which is the Esc key if nothing follows.
    pub fn ends_in_escape(&self) -> bool {
        self.within == Within::Escape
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

fn control_key(byte: u8) -> Option<Key> {
    match byte {
        0x03 | 0x04 | 0x1a | 0x1c => Some(Key::Control(byte)),
        b'\r' | b'\n' => Some(Key::Enter),
        0x08 | 0x7f => Some(Key::Erase),
        b'\t' => Some(Key::Tab),
        0x15 => Some(Key::EraseLine),
        0x1b => Some(Key::Escape),
        HOTKEY => Some(Key::Hotkey),
        _ => None,
    }
}

/// `codes` are the key's character, that with Shift, and that of the same key on a US keyboard.
fn encoded_key(codes: &str, modifiers: u16) -> Option<Key> {
    const SHIFT: u16 = 1;
    const CTRL: u16 = 4;
    const LOCKS: u16 = 64 | 128;
    const KEYPAD_ENTER: char = '\u{e046}';
    let code = |at| char::from_u32(codes.split(':').nth(at)?.parse().ok()?);
    let c = code(0)?;
    match modifiers.saturating_sub(1) & !LOCKS {
        // On many keyboards `]` takes a modifier of its own, and terminals send the same for Ctrl-5.
        CTRL if c == '5' || code(2) == Some(']') => Some(Key::Hotkey),
        CTRL if matches!(c, '@'..='~') => control_key(c as u8 & 0x1f),
        0 | SHIFT if c == KEYPAD_ENTER => Some(Key::Enter),
        0 | SHIFT if c.is_control() => control_key(c as u8),
        // The other keys that type nothing have codes for private use.
        0 | SHIFT if !matches!(c, '\u{e000}'..='\u{f8ff}') => {
            Some(Key::Text(code(1).filter(|shifted| !shifted.is_control()).unwrap_or(c)))
        }
        _ => None,
    }
}

/// Picks what is meant for Tollgate out of the input on its way to the agent.
#[derive(Default)]
pub struct InputFilter(Keys);

#[derive(Default)]
pub struct Input {
    pub for_agent: Vec<u8>,
    pub cursor: Option<(u16, u16)>,
    pub has_hotkey: bool,
}

impl InputFilter {
    /// Whatever came together with the hotkey and after it is dropped.
    pub fn split(&mut self, bytes: &[u8], wants_hotkey: bool, wants_cursor: bool) -> Input {
        let mut input = Input::default();
        // Keys such as Esc and then `P` look like the start of a report, which would never end.
        if bytes == [HOTKEY] {
            self.0 = Keys::default();
        }
        for &byte in bytes {
            input.for_agent.push(byte);
            self.0.feed(&[byte]);
            match self.0.pop() {
                Some(Key::Hotkey) if wants_hotkey => input.has_hotkey = true,
                Some(Key::CursorReport(row, column)) if wants_cursor && input.cursor.is_none() => {
                    input.cursor = Some((row, column));
                }
                _ => continue,
            }
            let length = if byte == HOTKEY { 1 } else { self.0.sequence.len() + 3 };
            input.for_agent.truncate(input.for_agent.len().saturating_sub(length));
            if input.has_hotkey {
                break;
            }
        }
        input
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
                _ => self.length,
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
    fn reads_text_and_leaves_out_reports() {
        assert_eq!(
            keys("\x1b[?5ué\x1b[M yy\x1b[?1;2$y\x7f\r".as_bytes()),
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
