//! Printing a result, as JSON or for a person.

use std::io::Write;

use anyhow::Result;
use serde::Serialize;

use super::colour::{self, Label};
use crate::base::text::{is_unseen, visible, visible_lines};

#[derive(Clone, Copy)]
pub struct Output {
    pub json: bool,
}

impl Output {
    /// Returns the exit status for success.
    pub fn show<T: Serialize>(self, value: &T, for_people: impl FnOnce(&T) -> String) -> Result<u8> {
        let text = if self.json {
            json_text(&serde_json::to_string_pretty(value)?)
        } else {
            visible_lines(&for_people(value)).into_owned()
        };
        unless_closed(print(text.trim_end()))?;
        Ok(0)
    }

    /// As [`Self::show`], for lines that each start with a label.
    pub fn show_labelled<T: Serialize>(self, value: &T, lines: &[(Label, String)]) -> Result<u8> {
        if self.json {
            return self.show(value, |_| String::new());
        }
        let in_colour = colour::suits(&std::io::stdout());
        unless_closed(lines.iter().try_for_each(|(label, text)| print(&label.before(text, in_colour))))?;
        Ok(0)
    }
}

pub fn print(line: &str) -> Result<()> {
    Ok(writeln!(std::io::stdout().lock(), "{line}")?)
}

/// The same JSON, with what a terminal would act on or hide written as escapes.
pub fn json_text(json: &str) -> String {
    let mut safe = String::with_capacity(json.len());
    for c in json.chars() {
        if is_unseen(c) && c != '\n' {
            safe.extend(c.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")));
        } else {
            safe.push(c);
        }
    }
    safe
}

/// `tollgate audit list | head` is no failure.
pub fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<std::io::Error>().is_some_and(|error| error.kind() == std::io::ErrorKind::BrokenPipe)
}

/// The command goes on to its own status, so that `tollgate check | head -1` still fails if a test does.
fn unless_closed(printed: Result<()>) -> Result<()> {
    printed.or_else(|error| if is_closed_pipe(&error) { Ok(()) } else { Err(error) })
}

/// Aligned columns. A cell stays on its line whatever it holds.
pub fn table<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> String {
    let rows: Vec<_> = rows.into_iter().map(|row| row.map(|cell| visible(&cell).into_owned())).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0).min(80);
    let widths: [usize; N] = std::array::from_fn(width);
    let line = |row: &[String; N]| {
        let cells: Vec<_> = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        format!("{}\n", cells.join("  ").trim_end())
    };
    rows.iter().map(line).collect()
}
