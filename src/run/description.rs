//! What a run is known by, besides its id: its labels and its command line.

use crate::base::labels::Labels;
use crate::base::redact::{self, tokens};
use crate::base::text::shorten;
use crate::store::{Result, Tx};

/// Characters of a command line that are kept.
pub const MAX_COMMAND_LINE: usize = 2000;

#[derive(Default)]
pub struct Description {
    /// A child gets its parent's as well.
    pub labels: Labels,
    pub command_line: Option<String>,
}

impl Description {
    pub(super) fn store(&self, tx: &mut Tx<'_>, run: &str, parent: Option<&str>) -> Result<()> {
        parent.map(|parent| tx.copy_labels(parent, run)).transpose()?;
        tx.add_labels(run, &self.labels.masked())?;
        let Some(line) = &self.command_line else { return Ok(()) };
        // Sealed as well as masked, since an argument may be a secret that looks like none.
        let line = shorten(&redact::text(&tokens::mask(line)), MAX_COMMAND_LINE).into_owned();
        let sealed = tx.key.seal(&sealed_as(run), line.as_bytes())?;
        tx.add_command_line(run, &sealed)
    }
}

/// None if it is damaged, which should not hide the run.
pub(super) fn open_command_line(tx: &Tx<'_>, run: &str, sealed: Vec<u8>) -> Option<String> {
    String::from_utf8(tx.key.open(&sealed_as(run), sealed).ok()?).ok()
}

fn sealed_as(run: &str) -> String {
    format!("the command line of {run}")
}
