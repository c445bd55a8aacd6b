//! What is written to the terminal: the agent's output, with a status line or a question laid over it.
//!
//! The output passes unchanged, so scrollback and the terminal's own features work as they do outside. The status
//! line is taken away before each piece of it and drawn again after, so the agent can neither cover nor scroll it.

use std::time::{Duration, Instant};

use super::layout::{clip, text_width};
use super::output::{AUTOWRAP, CURSOR, MOUSE_MODES, Modes, PASTE, REPORT_MODES, finished_length};
use super::shadow::Shadow;
use super::typing::HOTKEY_NAME;

/// Ends a sequence left open, VT52 mode, and output sent to a printer.
const INTERRUPT: &str = "\x18\x1b\\\x1b<\x1b[4i";
/// Leaves each mode that could hide or garble text. Saving the cursor keeps the colours and the alphabet.
const PLAIN: &str = concat!(
    "\x1b[0m\x1b(B\x0f",  // colours, conceal and other alphabets
    "\x1b]8;;\x1b\\",     // a link
    "\x1b[4l",            // insertion
    "\x1b[2l\x1b[?9001l", // a locked keyboard, and keys in the encoding of Windows
);
/// Rows count from the top of the screen, there are no side margins, and text stops at the edge.
const ABSOLUTE: &str = "\x1b[?6l\x1b[?69l\x1b[?7l";
/// Frees the last row while the cursor is there.
const SCROLL_UP: &str = "\n\x1b[A";
/// The terminal shows nothing of what comes between these two until the end.
pub const BEGIN_FRAME: &str = "\x1b[?2026h";
pub const END_FRAME: &str = "\x1b[?2026l";
/// Only where the agent may have changed the palette, since this also undoes a theme that a shell script set.
const RESET_PALETTE: &str = "\x1b]104\x1b\\\x1b]110\x1b\\\x1b]111\x1b\\";
/// An unfinished sequence waits for its end up to this length.
const MAX_UNFINISHED: usize = 256 << 10;
/// How much may be drawn, and how long it may take, before the terminal has said where its cursor is.
const MAX_BACKLOG: usize = 1 << 20;
const REPORT_WITHIN: Duration = Duration::from_millis(500);
/// Until then a late report is still kept from the agent.
const LATE_REPORT_WITHIN: Duration = Duration::from_secs(5);

/// What the status line says.
#[derive(PartialEq)]
pub struct Status {
    /// Of the first call, and safe to print.
    pub summary: String,
    pub waiting: usize,
}

pub struct Screen {
    parser: vte::Parser,
    modes: Modes,
    shadow: Shadow,
    size: (usize, usize),
    /// Whether the terminal has been asked where the copy of its main screen belongs.
    is_located: bool,
    /// When it was asked, until it answers.
    asked_at: Option<Instant>,
    /// Whether the copy waits for that answer.
    is_behind: bool,
    /// The start of a sequence or character of the agent's, kept back so that nothing of ours lands inside it.
    unfinished: Vec<u8>,
    is_mid_sequence: bool,
    status: Option<Status>,
    /// The row that the status line covers.
    covered: Option<usize>,
    /// Output that goes through a pipeline is not followed, and may have changed anything.
    pub has_pipeline: bool,
}

impl Screen {
    pub fn new(size: (usize, usize)) -> Self {
        Self {
            parser: vte::Parser::new(),
            modes: Modes::default(),
            shadow: Shadow::new(size),
            size,
            is_located: false,
            asked_at: None,
            is_behind: false,
            unfinished: Vec::new(),
            is_mid_sequence: false,
            status: None,
            covered: None,
            has_pipeline: false,
        }
    }

    pub fn is_alternate(&self) -> bool {
        self.modes.is_alternate
    }

    /// Whether writing now would split a character or an escape sequence of the agent's.
    pub fn is_mid_sequence(&self) -> bool {
        self.is_mid_sequence
    }

    pub fn has_status(&self) -> bool {
        self.status.is_some()
    }

    /// The bytes that show this output of the agent's.
    pub fn pass(&mut self, output: &[u8]) -> Vec<u8> {
        self.unfinished.extend(output);
        let finished = finished_length(&self.unfinished);
        if self.unfinished.len() - finished > MAX_UNFINISHED {
            return self.release(self.unfinished.len(), true);
        }
        self.release(finished, false)
    }

    /// Gives up waiting for the end of a sequence. The output may be in another encoding, or not be text at all.
    pub fn flush(&mut self) -> Vec<u8> {
        self.release(if self.has_status() { 0 } else { self.unfinished.len() }, true)
    }

    fn release(&mut self, length: usize, is_mid_sequence: bool) -> Vec<u8> {
        if length == 0 {
            return Vec::new();
        }
        let mut output: Vec<u8> = self.unfinished.drain(..length).collect();
        let uncover = self.uncover();
        self.follow(&output);
        self.is_mid_sequence = is_mid_sequence;
        if !self.has_status() {
            return output;
        }
        // The agent's frames end with ours, or the status line would flicker.
        for start in Vec::from_iter(memchr::memmem::find_iter(&output, END_FRAME)) {
            output[start..start + END_FRAME.len()].copy_from_slice(BEGIN_FRAME.as_bytes());
        }
        [BEGIN_FRAME.as_bytes(), uncover.as_bytes(), &output, self.cover().as_bytes()].concat()
    }

    fn follow(&mut self, output: &[u8]) {
        self.parser.advance(&mut self.modes, output);
        if !self.is_behind || self.modes.drawing.len() > MAX_BACKLOG {
            self.catch_up();
        }
    }

    fn catch_up(&mut self) {
        self.is_behind = false;
        self.shadow.draw(&self.modes.drawing);
        self.modes.drawing.clear();
    }

    /// Asks where the cursor is, if that is not known. A program that draws inline starts wherever the shell was.
    /// The status line goes until the answer has come.
    pub fn locate(&mut self) -> String {
        if self.is_located || self.is_alternate() || self.is_mid_sequence || self.awaits_cursor() {
            return String::new();
        }
        let status = self.set_status(None);
        (self.is_located, self.is_behind, self.asked_at) = (true, true, Some(Instant::now()));
        status + "\x1b[6n"
    }

    pub fn awaits_cursor(&self) -> bool {
        self.asked_at.is_some_and(|at| at.elapsed() < LATE_REPORT_WITHIN)
    }

    /// How much longer the terminal's answer is worth waiting for.
    pub fn report_due_in(&self) -> Option<Duration> {
        REPORT_WITHIN.checked_sub(self.asked_at?.elapsed())
    }

    pub fn cursor_was_at(&mut self, row: u16, column: u16) {
        self.asked_at = None;
        if self.is_behind {
            self.shadow.align(row, column);
            self.catch_up();
        }
    }

    /// Something else has written to the main screen, such as the shell while the job was stopped.
    pub fn forget(&mut self) {
        if !self.is_alternate() {
            self.modes.drawing.clear();
            (self.shadow, self.is_located, self.is_behind) = (Shadow::new(self.size), false, false);
        }
    }

    /// The bytes that move the status line, if the size is new.
    pub fn resize(&mut self, size: (usize, usize)) -> Option<String> {
        let before = std::mem::replace(&mut self.size, size);
        if before == size {
            return None;
        }
        self.catch_up();
        let cursor_row = self.shadow.cursor_row();
        self.shadow.resize(size);
        self.modes.margins.clear();
        // The terminal may have wrapped its lines anew, or brought some back from its scrollback.
        self.is_located = false;
        // A narrower terminal may have broken the status line into several rows.
        let below = self.covered.and_then(|row| row.checked_sub(cursor_row + 1));
        let pieces = below
            .filter(|_| size.0 < before.0 && !self.is_alternate())
            .map(|rows| format!("{INTERRUPT}\x1b7\x1b[0m\x1b[{}E\x1b[J{}", rows + 1, self.resume("\x1b8")));
        // The status line has kept its distance from the cursor, unless it was cut off.
        let moved = self.covered.and_then(|row| (row + self.shadow.cursor_row()).checked_sub(cursor_row));
        self.covered = moved.filter(|row| *row < size.1);
        Some(pieces.unwrap_or_default() + &self.uncover() + &self.cover())
    }

    /// The bytes that show, change or remove the status line.
    pub fn set_status(&mut self, status: Option<Status>) -> String {
        let is_shown = status == self.status && (status.is_none() || !self.has_pipeline);
        if is_shown || (status.is_some() && self.is_behind && self.report_due_in().is_some()) {
            return String::new();
        }
        self.status = status;
        let palette = if self.has_status() { "" } else { self.modes.palette.as_deref().unwrap_or_default() };
        palette.to_owned() + &self.uncover() + &self.cover()
    }

    fn cover(&mut self) -> String {
        let Some(Status { summary, waiting }) = &self.status else { return String::new() };
        let columns = self.shadow.size().0;
        let held = if *waiting > 1 { format!("{waiting} held") } else { "held".into() };
        let (left, key) = match columns {
            60.. => (format!(" tollgate: {held}: {summary}"), format!(" {HOTKEY_NAME} to answer ")),
            _ => (format!(" tollgate: {summary}"), format!(" {HOTKEY_NAME} ")),
        };
        let line = bar(&left, &key, columns);
        self.catch_up();
        let free = self.shadow.row_for_status();
        let scroll = if free.is_none() { SCROLL_UP } else { "" };
        let start = self.interrupt();
        self.follow(scroll.as_bytes());
        let row = free.unwrap_or(self.shadow.size().1 - 1);
        self.covered = Some(row);
        let palette = if self.modes.palette.is_some() { RESET_PALETTE } else { "" };
        format!("{start}{scroll}{}{palette}{END_FRAME}", self.draw_row(row, &line))
    }

    fn uncover(&mut self) -> String {
        self.covered.take().map(|row| self.draw_row(row, &self.shadow.row(row))).unwrap_or_default()
    }

    fn draw_row(&mut self, row: usize, text: &str) -> String {
        let start = self.interrupt();
        format!("{start}\x1b7{PLAIN}{ABSOLUTE}\x1b[{};1H\x1b#5\x1b[2K{text}{}", row + 1, self.resume("\x1b8"))
    }

    /// The bytes that must come before any of ours.
    pub fn interrupt(&mut self) -> &'static str {
        self.parser.advance(&mut self.modes, b"\x18");
        self.is_mid_sequence = false;
        INTERRUPT
    }

    /// Puts back the modes that drawing changed, and the cursor with `restore`.
    fn resume(&self, restore: &str) -> String {
        let insertion = if self.modes.is_inserting { "\x1b[4h" } else { "" };
        // The terminal has one place for a saved cursor, which we have just used.
        let saved = if self.modes.has_saved_cursor { self.shadow.save_cursor_again() } else { String::new() };
        format!("{}{insertion}{restore}{saved}", self.modes.restore(AUTOWRAP))
    }

    /// Gives a question the whole screen. The main screen is left untouched behind the alternate one.
    pub fn open_overlay(&mut self) -> String {
        let (status, start) = (self.set_status(None), self.interrupt());
        let save = if self.is_alternate() { "\x1b7" } else { "\x1b[?1049h" };
        let (mouse, palette) = (self.modes.turn_off(&MOUSE_MODES), self.reset_palette());
        format!("{status}{start}{save}{PLAIN}{ABSOLUTE}{palette}{mouse}\x1b[?{PASTE}h\x1b[2J")
    }

    pub fn close_overlay(&mut self) -> String {
        self.catch_up();
        // The question has read any answer that was on its way.
        self.asked_at = None;
        let mouse = MOUSE_MODES.into_iter().filter(|mode| self.modes.is_set(*mode));
        let modes: String = mouse.chain([PASTE, CURSOR]).map(|mode| self.modes.restore(mode)).collect();
        let screen = if self.is_alternate() {
            format!("\x1b[r\x1b[?7h{}{}{}", self.shadow.contents(), self.modes.margins, self.resume("\x1b8"))
        } else {
            format!("\x1b[0m\x1b[2J{}", self.resume("\x1b[?1049l"))
        };
        let palette = self.modes.palette.as_deref().unwrap_or_default();
        format!("{BEGIN_FRAME}{screen}{modes}{palette}{END_FRAME}")
    }

    /// Whether the program should draw its screen again, because the copy lacks some of it.
    pub fn needs_redraw(&mut self) -> bool {
        let is_lacking = self.shadow.take_lost_style() | std::mem::take(&mut self.modes.has_extras);
        (is_lacking && self.is_alternate()) || self.has_pipeline
    }

    fn reset_palette(&self) -> &'static str {
        if self.modes.palette.is_some() || self.has_pipeline { RESET_PALETTE } else { "" }
    }

    /// The bytes that make the terminal show plain text again, for a question among the agent's lines.
    pub fn reset(&mut self) -> String {
        // A sequence left open ends here, or it would swallow what the agent writes after the question.
        self.unfinished.clear();
        // No margins, wrapping, a cursor, and nothing below it.
        let reset = format!("{INTERRUPT}\x1b7\x1b[?69l\x1b[r\x1b8{PLAIN}\x1b[?7h\x1b[?25h{END_FRAME}\x1b[J");
        // First, because this completes a sequence that was left open.
        self.follow(reset.as_bytes());
        let reset = reset + self.reset_palette();
        (self.modes.palette, self.asked_at, self.is_mid_sequence) = (None, None, false);
        self.forget();
        reset
    }

    /// Undoes what a program left on that was ended before it could tidy up.
    pub fn tidy(&mut self) -> String {
        let Modes { is_alternate, keyboard_depth, modifies_keys, .. } = self.modes;
        let mut undo = self.modes.turn_off(&MOUSE_MODES) + &self.modes.turn_off(&REPORT_MODES);
        let keyboard = format!("\x1b[<{keyboard_depth}u");
        let steps = [
            (keyboard_depth > 0, keyboard.as_str()),
            (is_alternate, "\x1b[?1049l\x1b[0m"),
            // Each screen has a stack of its own.
            (is_alternate && keyboard_depth > 0, &keyboard),
            (modifies_keys, "\x1b[>4m"),
            (self.modes.palette.is_some(), RESET_PALETTE),
            (!self.modes.is_set(CURSOR), "\x1b[?25h"),
        ];
        undo.extend(steps.into_iter().filter_map(|(is_needed, step)| is_needed.then_some(step)));
        if undo.is_empty() { undo } else { format!("{}{undo}", self.interrupt()) }
    }
}

/// A row in reverse video, with all of `right` and as much of `left` as fits. The cursor must be at its start.
pub fn bar(left: &str, right: &str, columns: usize) -> String {
    let room = columns.saturating_sub(text_width(right));
    format!("\x1b[7m{:columns$}\r{}\x1b[{}G\x1b[1m{right}\x1b[0m", "", clip(left, room), room + 1)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn resets_the_palette_only_if_it_was_changed() {
        let mut screen = Screen::new((80, 24));
        screen.pass(b"\x1b]11;?\x07");
        assert!(!screen.reset().contains(RESET_PALETTE));
        screen.pass(b"\x1b]10;#000000\x07");
        assert!(screen.reset().contains(RESET_PALETTE));
        screen.pass(b"\x1b]10;#000000");
        screen.flush();
        assert!(screen.reset().contains(RESET_PALETTE));
    }

    proptest! {
        #![proptest_config(crate::seeded(128))]
        #[test]
        fn no_output_hides_the_status_line_or_is_changed_by_it(
            output in "([a-z ]{1,30}|é|語|\r\n|\x1bM|\x1b\\[[0-9]?(;[0-9])?[A-HJ-MPSTX@mr]|\x1b\\]0;x\x07){0,40}",
            is_alternate: bool,
            piece in 1..20usize,
        ) {
            let terminal = || vt100::Parser::new(6.try_into().unwrap(), 30.try_into().unwrap(), 0);
            let (mut with, mut without, mut screen) = (terminal(), terminal(), Screen::new((30, 6)));
            let output = format!("{}{output}", if is_alternate { "\x1b[?1049h" } else { "" });
            with.process(screen.set_status(Some(Status { summary: "Push".into(), waiting: 1 })).as_bytes());
            for piece in output.as_bytes().chunks(piece) {
                with.process(&screen.pass(piece));
                prop_assert_eq!(with.screen().contents().matches("tollgate: Push").count(), 1);
            }
            with.process((screen.open_overlay() + "question" + &screen.close_overlay()).as_bytes());
            without.process(output.as_bytes());
            let state = |it: &vt100::Parser| {
                let rows = it.screen().rows(0, 30).map(|row| row.trim_end().to_owned());
                (Vec::from_iter(rows), it.screen().cursor_position())
            };
            prop_assert_eq!(state(&with), state(&without));
        }
    }
}
