//! A copy of the screen in an emulator, from which whatever Tollgate draws over is put back.

use std::num::NonZeroU16;
use std::panic::{AssertUnwindSafe, catch_unwind};

/// Of a larger window, only this many rows and columns are kept.
const MAX_SIDE: usize = 1000;
/// Marks a row that was on the screen before the copy began. It scrolls and is erased like any other text.
const UNKNOWN: &str = "\u{10fffd}";

/// Whether text was styled in a way that the emulator does not keep.
#[derive(Default)]
struct LostStyle(bool);

impl vt100::Callbacks for LostStyle {
    fn unhandled_csi(
        &mut self,
        _: &mut vt100::Screen,
        _: Option<u8>,
        _: Option<u8>,
        params: &[&[u16]],
        action: char,
    ) {
        // Blinking, concealed, struck through, a double underline, an overline and the colour of an underline.
        self.0 |=
            action == 'm' && params.iter().any(|style| matches!(style, [5 | 6 | 8 | 9 | 21 | 53 | 58, ..]));
    }
}

pub struct Shadow(vt100::Parser<LostStyle>);

fn side(length: usize) -> NonZeroU16 {
    NonZeroU16::new(length.min(MAX_SIDE) as u16).unwrap_or(NonZeroU16::MIN)
}

impl Shadow {
    pub fn new((columns, rows): (usize, usize)) -> Self {
        Self(vt100::Parser::new_with_callbacks(side(rows), side(columns), 0, LostStyle::default()))
    }

    pub fn size(&self) -> (usize, usize) {
        let (rows, columns) = self.0.screen().size();
        (columns.get().into(), rows.get().into())
    }

    pub fn resize(&mut self, (columns, rows): (usize, usize)) {
        self.0.set_size(side(rows), side(columns));
    }

    /// The emulator is not hardened against hostile output. If it fails, the copy is lost and the run goes on.
    pub fn draw(&mut self, drawing: &str) {
        if catch_unwind(AssertUnwindSafe(|| self.0.process(drawing.as_bytes()))).is_err() {
            *self = Self::new(self.size());
        }
    }

    /// Moves the copy so that its cursor is where the terminal says that its own is. Both count from 1.
    pub fn align(&mut self, row: u16, column: u16) {
        let (own, row) = (self.0.screen().cursor_position().0 + 1, row.min(side(self.size().1).get()));
        let moved = match row.checked_sub(own) {
            Some(0) => String::new(),
            Some(down) => {
                let marks = String::from_iter((1..=down).map(|row| format!("\x1b[{row}H{UNKNOWN}")));
                format!("\x1b[{down}T{marks}")
            }
            None => format!("\x1b[{}S", own - row),
        };
        self.draw(&format!("{moved}\x1b[{row};{column}H"));
    }

    pub fn cursor_row(&self) -> usize {
        self.0.screen().cursor_position().0.into()
    }

    /// The last row, unless the cursor is there, as at a prompt. Then the first other row that can be put back.
    pub fn row_for_status(&self) -> Option<usize> {
        let last = self.size().1 - 1;
        if self.cursor_row() < last {
            return Some(last);
        }
        self.0.screen().rows(0, u16::MAX).take(last).position(|row| !row.contains(UNKNOWN))
    }

    /// Draws one row, given a blank one with the cursor at its start.
    pub fn row(&self, row: usize) -> String {
        // Any width but the screen's own makes each row stand alone, also one that continues the row above.
        let width = self.0.screen().size().1.get() + 1;
        self.0.screen().rows_formatted(0, width).nth(row).unwrap_or_default().replace(UNKNOWN, " ")
    }

    pub fn contents(&self) -> String {
        self.0.screen().contents_formatted()
    }

    /// Saves the cursor that the program has saved, and goes back to the current one.
    pub fn save_cursor_again(&self) -> String {
        let place = |screen: &vt100::Screen| {
            let (row, column) = screen.cursor_position();
            format!("\x1b[{};{}H{}", row + 1, column + 1, screen.attributes_formatted())
        };
        let mut saved = vt100::Parser::default();
        saved.screen_mut().clone_from(self.0.screen());
        saved.process(b"\x1b8");
        format!("{}\x1b7{}", place(saved.screen()), place(self.0.screen()))
    }

    pub fn take_lost_style(&mut self) -> bool {
        std::mem::take(&mut self.0.callbacks_mut().0)
    }
}
