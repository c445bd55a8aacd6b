//! What the agent's output has done to the terminal, and how to undo it before a question.

/// Ends a sequence left open, then leaves each mode that could hide, move or garble what follows.
const RESET: &str = concat!(
    "\x18\x1b\\\x1b<\x1b[4i",    // an open sequence, VT52 mode, output sent to a printer
    "\x1b7\x1b[?69l\x1b[r\x1b8", // margins, without moving the cursor
    "\x1b[0m\x1b(B\x0f",         // colours, conceal and other alphabets
    "\x1b[4l\x1b[?7h\x1b[?25h\x1b[?2026l", // insertion, no wrapping, no cursor, a frozen screen
    "\x1b[J",                    // whatever was drawn below the cursor
);
/// Only where the agent may have changed the palette, since this also undoes a theme that a shell script set.
const RESET_PALETTE: &str = "\x1b]104\x1b\\\x1b]110\x1b\\\x1b]111\x1b\\";

#[derive(Default)]
pub struct TerminalModes {
    parser: vte::Parser,
    seen: Seen,
}

#[derive(Default)]
struct Seen {
    is_alternate: bool,
    has_new_palette: bool,
    is_mid_sequence: bool,
}

impl TerminalModes {
    pub fn follow(&mut self, output: &[u8]) {
        let Some((last, rest)) = output.split_last() else { return };
        self.parser.advance(&mut self.seen, rest);
        // Unless the last byte completes something.
        self.seen.is_mid_sequence = true;
        self.parser.advance(&mut self.seen, &[*last]);
    }

    pub fn is_alternate(&self) -> bool {
        self.seen.is_alternate
    }

    /// Whether writing now would split a character or an escape sequence of the agent's.
    pub fn is_mid_sequence(&self) -> bool {
        self.seen.is_mid_sequence
    }

    /// The bytes that make the terminal show plain text again. What went through a pipeline was not followed.
    pub fn reset(&mut self, has_pipeline: bool) -> String {
        // First, because this completes a sequence that was left open.
        self.follow(RESET.as_bytes());
        let is_in_doubt = std::mem::take(&mut self.seen.has_new_palette) || has_pipeline;
        let palette = if is_in_doubt { RESET_PALETTE } else { "" };
        format!("{RESET}{palette}")
    }
}

impl vte::Perform for Seen {
    fn print(&mut self, _: char) {
        self.is_mid_sequence = false;
    }

    fn execute(&mut self, control: u8) {
        self.is_mid_sequence = false;
        // Some terminals take this for the start of a command, which the parser does not.
        self.has_new_palette |= control == 0x9d;
    }

    fn esc_dispatch(&mut self, intermediates: &[u8], _: bool, action: u8) {
        self.is_mid_sequence = false;
        self.is_alternate &= !(intermediates.is_empty() && action == b'c');
    }

    fn osc_dispatch(&mut self, params: &[&[u8]], ends_with_bell: bool) {
        self.is_mid_sequence = !ends_with_bell;
        let number = params.first().and_then(|digits| str::from_utf8(digits).ok()?.parse::<u32>().ok());
        let is_query = matches!(params, [_, b"?"] | [b"4", _, b"?"]);
        // Titles, the directory, links, notifications, the clipboard and prompt marks.
        let is_harmless = matches!(number, Some(0..=2 | 7..=9 | 52 | 133 | 633));
        self.has_new_palette |= !is_harmless && !is_query;
    }

    fn csi_dispatch(&mut self, params: &vte::Params, intermediates: &[u8], _: bool, action: char) {
        self.is_mid_sequence = false;
        let switches = intermediates == b"?" && params.iter().any(|mode| matches!(mode, [47 | 1047 | 1049]));
        if switches && matches!(action, 'h' | 'l') {
            self.is_alternate = action == 'h';
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn follows_sequences_that_are_split_between_reads() {
        let mut screen = TerminalModes::default();
        screen.follow(b"text\x1b[?25;10");
        assert!(screen.is_mid_sequence() && !screen.is_alternate());
        screen.follow(b"49h");
        assert!(!screen.is_mid_sequence() && screen.is_alternate());
        screen.follow(b"\x1b[?1049l");
        assert!(!screen.is_alternate());
    }

    #[test]
    fn resets_the_palette_only_if_it_was_changed() {
        let mut screen = TerminalModes::default();
        screen.follow(b"\x1b]11;?\x07");
        assert!(!screen.reset(false).contains(RESET_PALETTE));
        screen.follow(b"\x1b]10;#000000\x07");
        assert!(screen.reset(false).contains(RESET_PALETTE));
        screen.follow(b"\x1b]10;#000000");
        assert!(screen.reset(false).contains(RESET_PALETTE));
        assert!(screen.reset(true).contains(RESET_PALETTE));
    }
}
