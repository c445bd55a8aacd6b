//! Colour. Only Tollgate's own fixed words get it, and what follows them is made plain text first.

use anstream::stream::RawStream;
use anstream::{AutoStream, ColorChoice};
use clap::builder::styling::AnsiColor;

use crate::base::text::visible;

#[derive(Clone, Copy)]
pub enum Label {
    Plain(&'static str),
    Good(&'static str),
    Doubtful(&'static str),
    Bad(&'static str),
}

impl Label {
    /// One line, whatever `text` holds.
    pub fn before(self, text: &str, in_colour: bool) -> String {
        let (word, colour) = match self {
            Self::Plain(word) => (word, None),
            Self::Good(word) => (word, Some(AnsiColor::Green)),
            Self::Doubtful(word) => (word, Some(AnsiColor::Yellow)),
            Self::Bad(word) => (word, Some(AnsiColor::Red)),
        };
        let style = colour.filter(|_| in_colour).map(|colour| colour.on_default().bold()).unwrap_or_default();
        format!("{style}{word}{style:#}{}", visible(text))
    }
}

/// Goes by whether it is a terminal, and by `NO_COLOR`, `CLICOLOR_FORCE` and `TERM`.
pub fn suits(stream: &impl RawStream) -> bool {
    AutoStream::choice(stream) != ColorChoice::Never
}
