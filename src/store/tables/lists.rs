//! Statements whose text depends on their values.

use crate::store::sql::{Param, placeholders};

/// The most values in one `IN` list, or rows in one `VALUES`.
pub const MAX_LIST: usize = 1024;

/// The values of a statement that is being put together.
#[derive(Default)]
pub struct Bindings<'a>(pub Vec<Param<'a>>);

impl<'a> Bindings<'a> {
    /// Returns its placeholder.
    pub fn one(&mut self, value: Param<'a>) -> String {
        self.0.push(value);
        placeholders(self.0.len() - 1, 1)
    }

    /// `(?1, ?2, ..)`.
    pub fn row(&mut self, values: impl IntoIterator<Item = Param<'a>>) -> String {
        let before = self.0.len();
        self.0.extend(values);
        format!("({})", placeholders(before, self.0.len() - before))
    }

    /// A list for `IN`, of at least one value. The last is repeated up to a power of two, so that few statements
    /// need preparing.
    pub fn list(&mut self, values: impl IntoIterator<Item = Param<'a>>) -> String {
        let mut values: Vec<_> = values.into_iter().collect();
        let last = values.last().copied().unwrap_or(Param::Null);
        values.resize(values.len().next_power_of_two(), last);
        self.row(values)
    }
}

/// The pattern for `LOWER(column) LIKE ? ESCAPE '\'` that finds this text in any case of its ASCII letters.
pub fn containing(text: &str) -> String {
    format!("%{}%", text.to_ascii_lowercase().replace('\\', r"\\").replace('%', r"\%").replace('_', r"\_"))
}
