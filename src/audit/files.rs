//! The files that a run changed, as its record lists them. The list outlives the checkpoint.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Kind, Record};
use crate::base::text::shorten;

pub const MAX_FILES: usize = 500;
const MAX_PATH: usize = 300;
/// For all paths together. Even as escapes in JSON they fit a request to the admin listener.
const MAX_BYTES: usize = 32 << 10;

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ChangedFiles {
    pub files: Vec<ChangedFile>,
    /// How many more there are.
    pub unlisted: u64,
    /// Commits, branches, the stash and the like.
    pub touched_git: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ChangedFile {
    /// From the project's directory, if it is in there.
    pub path: String,
    pub change: FileChange,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum FileChange {
    Added,
    Changed,
    Deleted,
    /// Something in a directory that checkpoints leave out.
    Written,
}

impl ChangedFiles {
    pub fn total(&self) -> u64 {
        self.unlisted.saturating_add(self.files.len() as u64)
    }

    pub fn is_empty(&self) -> bool {
        self.total() == 0 && !self.touched_git
    }

    pub fn bounded(self) -> Self {
        let (total, mut room) = (self.total(), MAX_BYTES);
        let fit = |ChangedFile { path, change }| {
            let path = shorten(&path, MAX_PATH).into_owned();
            room = room.checked_sub(path.len())?;
            Some(ChangedFile { path, change })
        };
        let files: Vec<_> = self.files.into_iter().take(MAX_FILES).map_while(fit).collect();
        Self { unlisted: total - files.len() as u64, files, touched_git: self.touched_git }
    }

    pub fn into_record(self) -> Record {
        Record { changes: Some(Box::new(self.bounded())), ..Record::new(Kind::FilesChanged) }
    }
}
