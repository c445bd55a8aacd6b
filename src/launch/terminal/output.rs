//! Reading the agent's output: the modes that it sets, and what it draws.

use std::collections::BTreeMap;
use std::fmt::Write;

const ESC: u8 = 0x1b;
pub const MOUSE_MODES: [u16; 4] = [9, 1000, 1002, 1003];
/// Focus reports, the encoding of mouse reports, bracketed paste, and reports of the theme and the size.
pub const REPORT_MODES: [u16; 5] = [1004, 1006, 2004, 2031, 2048];
pub const AUTOWRAP: u16 = 7;
pub const CURSOR: u16 = 25;
pub const PASTE: u16 = 2004;
/// More changes of colour than this are undone for a question, and not made again.
const MAX_PALETTE: usize = 16 << 10;
/// No count in a sequence is taken to be larger, so that a few bytes cannot ask for much work.
const MAX_COUNT: u16 = 1000;
/// What `_` to `~` stand for in the line-drawing character set.
const LINE_DRAWING: &str = " ◆▒␉␌␍␊°±␤␋┘┐┌└┼⎺⎻─⎼⎽├┤┴┬│≤≥π≠£·";

/// Where a sequence or character starts that `bytes` leave unfinished, or else their length.
pub fn finished_length(bytes: &[u8]) -> usize {
    let is_open = |sequence: &[u8]| match sequence {
        _ if sequence.iter().any(|byte| matches!(byte, 0x18 | 0x1a)) => false,
        [b'[', rest @ ..] => !rest.iter().any(|byte| matches!(byte, 0x40..=0x7e)),
        [b']', rest @ ..] => !rest.contains(&0x07),
        [b'P' | b'X' | b'^' | b'_', ..] => true,
        rest => rest.iter().all(|byte| *byte < 0x30),
    };
    // An escape at the very end may be the start of a string's terminator.
    let body = bytes.strip_suffix(&[ESC]).unwrap_or(bytes);
    let open = memchr::memrchr(ESC, body).filter(|start| is_open(&body[start + 1..]));
    open.unwrap_or_else(|| {
        let end =
            body[body.len().saturating_sub(3)..].utf8_chunks().last().map_or(&[][..], |it| it.invalid());
        let is_cut =
            body.len() == bytes.len() && str::from_utf8(end).is_err_and(|error| error.error_len().is_none());
        body.len() - if is_cut { end.len() } else { 0 }
    })
}

/// The state that the output has left the terminal in.
#[derive(Default)]
pub struct Modes {
    pub is_alternate: bool,
    pub is_inserting: bool,
    /// The sequence that set the scroll region, if there is one.
    pub margins: String,
    /// Whether a cursor has been saved and not yet restored.
    pub has_saved_cursor: bool,
    /// The sequences that changed colours, if any may have.
    pub palette: Option<String>,
    /// How many sets of flags are on the stack of kitty's keyboard protocol.
    pub keyboard_depth: u16,
    /// Whether xterm's `modifyOtherKeys` is on.
    pub modifies_keys: bool,
    /// Whether the alternate screen has something that the emulator does not keep, such as a link.
    pub has_extras: bool,
    /// What has been drawn since this was last taken, in the sequences that the emulator knows.
    pub drawing: String,
    private: BTreeMap<u16, bool>,
    /// Whether G0 and G1 are the line-drawing set, and whether G1 is in use.
    draws_lines: [bool; 2],
    is_shifted: bool,
}

impl Modes {
    pub fn is_set(&self, mode: u16) -> bool {
        self.private.get(&mode).copied().unwrap_or(matches!(mode, AUTOWRAP | CURSOR))
    }

    /// The sequence that puts a private mode back as the agent has it.
    pub fn restore(&self, mode: u16) -> String {
        format!("\x1b[?{mode}{}", if self.is_set(mode) { 'h' } else { 'l' })
    }

    /// Turns off those of `modes` that are on.
    pub fn turn_off(&self, modes: &[u16]) -> String {
        modes.iter().filter(|mode| self.is_set(**mode)).map(|mode| format!("\x1b[?{mode}l")).collect()
    }

    fn set_private(&mut self, mode: u16, action: char) {
        let is_on = action == 'h';
        if matches!(mode, 47 | 1047 | 1049) {
            (self.is_alternate, self.has_extras, self.has_saved_cursor) = (is_on, false, false);
        }
        if matches!(mode, 6 | 47 | 1047 | 1049 | CURSOR) {
            write!(self.drawing, "\x1b[?{}{action}", if mode == 1047 { 47 } else { mode }).ok();
        }
        if [&MOUSE_MODES[..], &REPORT_MODES, &[AUTOWRAP, CURSOR]].iter().any(|known| known.contains(&mode)) {
            self.private.insert(mode, is_on);
        }
    }

    fn save_cursor(&mut self, is_saving: bool) {
        self.has_saved_cursor = is_saving;
        self.drawing += if is_saving { "\x1b7" } else { "\x1b8" };
    }

    fn draw(&mut self, params: &vte::Params, action: char) {
        let start = self.drawing.len();
        self.drawing += "\x1b[";
        for (at, param) in params.iter().enumerate() {
            // The emulator has one style of underline, and knows no colour space.
            let param = match (action, param) {
                ('m', [4, 0]) => &[24],
                ('m', [4, _]) => &[4],
                ('m', &[layer, 2, _, red, green, blue]) => &[layer, 2, red, green, blue][..],
                _ => param,
            };
            for (part, number) in param.iter().enumerate() {
                self.drawing += if part > 0 {
                    ":"
                } else if at > 0 {
                    ";"
                } else {
                    ""
                };
                write!(self.drawing, "{}", MAX_COUNT.min(*number)).ok();
            }
        }
        self.drawing.push(action);
        if action == 'r' {
            self.margins = self.drawing[start..].to_owned();
        }
    }
}

impl vte::Perform for Modes {
    fn print(&mut self, c: char) {
        let index =
            (c as usize).checked_sub('_' as usize).filter(|_| self.draws_lines[usize::from(self.is_shifted)]);
        self.drawing.push(index.and_then(|index| LINE_DRAWING.chars().nth(index)).unwrap_or(c));
    }

    fn execute(&mut self, control: u8) {
        match control {
            0x08..=0x0d => self.drawing.push(control.into()),
            0x0e | 0x0f => self.is_shifted = control == 0x0e,
            // Some terminals take this for the start of a command, which the parser does not.
            0x9d => drop(self.palette.get_or_insert_default()),
            _ => {}
        }
    }

    fn esc_dispatch(&mut self, intermediates: &[u8], _: bool, action: u8) {
        match (intermediates, action) {
            ([], b'7' | b'8') => self.save_cursor(action == b'7'),
            ([], b'D') => self.drawing += "\n",
            ([], b'E') => self.drawing += "\r\n",
            ([], b'M') => self.drawing += "\x1bM",
            ([], b'c') => {
                let drawing = std::mem::take(&mut self.drawing) + "\x1bc";
                *self = Self { drawing, palette: self.palette.take(), ..Self::default() };
            }
            ([set @ (b'(' | b')')], _) => self.draws_lines[usize::from(*set == b')')] = action == b'0',
            _ => {}
        }
    }

    fn osc_dispatch(&mut self, params: &[&[u8]], _: bool) {
        let number = params.first().and_then(|digits| str::from_utf8(digits).ok()?.parse::<u32>().ok());
        let is_query = matches!(params, [_, b"?"] | [b"4", _, b"?"]);
        self.has_extras |= number == Some(8);
        // Titles, the directory, links, notifications, the cursor's colour, the clipboard, prompt marks and progress.
        let is_harmless =
            matches!(number, Some(0..=2 | 7..=9 | 12 | 22 | 52 | 99 | 112 | 133 | 633 | 777 | 7501));
        if !is_harmless && !is_query {
            let palette = self.palette.get_or_insert_default();
            let command = String::from_utf8_lossy(&params.join(&b';')).replace(char::is_control, "");
            let is_colour = matches!(number, Some(4 | 10 | 11 | 104 | 110 | 111)) && !command.contains('?');
            if is_colour && palette.len() + command.len() < MAX_PALETTE {
                write!(palette, "\x1b]{command}\x1b\\").ok();
            }
        }
    }

    fn csi_dispatch(&mut self, params: &vte::Params, intermediates: &[u8], _: bool, action: char) {
        let mut numbers = params.iter().filter_map(|param| param.first().copied());
        match (intermediates, action) {
            (b"?", 'h' | 'l') => numbers.for_each(|mode| self.set_private(mode, action)),
            (b"", 'h' | 'l') if params.iter().any(|mode| mode == [4]) => self.is_inserting = action == 'h',
            (b"", 's' | 'u') => self.save_cursor(action == 's'),
            (b">", 'u') => self.keyboard_depth = self.keyboard_depth.saturating_add(1),
            (b"<", 'u') => {
                self.keyboard_depth = self.keyboard_depth.saturating_sub(numbers.next().unwrap_or(1).max(1));
            }
            (b">", 'm') => {
                self.modifies_keys = matches!((numbers.next(), numbers.next()), (Some(4), Some(1..)))
            }
            (b"", _) | (b"?", 'J' | 'K') => self.draw(params, action),
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_what_is_unfinished() {
        for (finished, open) in [
            (&b"text\x1b[1m"[..], &b""[..]),
            (b"text", b"\x1b[?25;10"),
            (b"\x1b]0;title\x07", b"\x1b"),
            (b"\x1b7", b"\x1b]0;title\x1b"),
            (b"\x1bP1$r\x1b\\", b"\x1b("),
            ("é".as_bytes(), b"\xe2\x94"),
            ("😀".as_bytes(), b""),
        ] {
            assert_eq!(finished_length(&[finished, open].concat()), finished.len());
        }
    }
}
