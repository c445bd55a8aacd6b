//! Fitting text into a terminal's columns.

pub const BAR: &str = "  | ";
/// Stands in for the bar where a line of the request goes on.
const CONTINUED: &str = "  : ";
/// A narrower window is treated as this wide, so that every row has room for some text.
const MIN_COLUMNS: usize = 12;

/// At least the columns that it takes, for all but a few rare characters.
pub fn width(c: char) -> usize {
    if c < '\u{1100}' { 1 } else { 2 }
}

pub fn text_width(text: &str) -> usize {
    text.chars().map(width).sum()
}

/// The longest start of `text` that fits.
fn head(text: &str, columns: usize) -> &str {
    let mut used = 0;
    let end = text.find(|c| {
        used += width(c);
        used > columns
    });
    &text[..end.unwrap_or(text.len())]
}

/// The start of `text`, with a mark if the rest does not fit.
pub fn clip(text: &str, columns: usize) -> String {
    if text_width(text) <= columns {
        return text.to_owned();
    }
    format!("{}…", head(text, columns.saturating_sub(width('…'))).trim_end())
}

/// The longest end of `text` that fits.
pub fn tail(text: &str, columns: usize) -> String {
    let reversed = String::from_iter(text.chars().rev());
    head(&reversed, columns).chars().rev().collect()
}

/// Breaks a sentence at spaces. The first row starts with `lead`, and the others are indented as far.
pub fn wrap(lead: &str, mut text: &str, columns: usize) -> Vec<String> {
    let room = columns.max(MIN_COLUMNS) - lead.len();
    let mut rows = Vec::new();
    loop {
        let mut row = head(text, room);
        let rest = &text[row.len()..];
        // A word that would not fit a row of its own either, such as a URL, is broken where it stands.
        if !rest.is_empty()
            && !rest.starts_with(' ')
            && let Some(space) = row.rfind(' ')
            && let after = &text[space + 1..]
            && let next = head(after, room + 1)
            && (next.contains(' ') || next.len() == after.len())
        {
            row = &row[..space];
        }
        rows.push(format!("{:1$}{row}", if rows.is_empty() { lead } else { "" }, lead.len()));
        text = &text[row.len()..];
        text = text.strip_prefix(' ').unwrap_or(text);
        if text.is_empty() {
            return rows;
        }
    }
}

/// Breaks a line of a card before the terminal would, so that no part of the request stands without its bar.
pub fn card_rows(line: &str, columns: usize) -> Vec<String> {
    let Some(content) = line.strip_prefix(BAR) else { return wrap("", line, columns) };
    let content = content.replace('\t', "    ");
    let (mut rows, mut rest) = (Vec::new(), content.as_str());
    loop {
        let row = head(rest, columns.max(MIN_COLUMNS) - BAR.len());
        rows.push(format!("{}{row}", if rows.is_empty() { BAR } else { CONTINUED }));
        rest = &rest[row.len()..];
        if rest.is_empty() {
            return rows;
        }
    }
}
