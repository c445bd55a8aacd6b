//! What a write keeps other writers away from.

/// Writes under one lock take turns, in all processes, and those of one process run in the order in which they came.
/// Writes under different locks may run at once. SQLite has one writer, and needs no lock.
///
/// No deadlock can arise, since a transaction takes its locks in this order: the sidecars; one root run; and then
/// either the owner's account and the profile's, or the owner's grants, or the notices. Any other name is locked alone.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Lock {
    /// The root of this run, and so all that belongs to its family: money, marks, approvals and children.
    Run(String),
    /// The root of this approval's run.
    Approval(String),
    /// Something that belongs to no run.
    Named(String),
    /// For a write that only adds rows that no other can know of, or that finds out its lock as it runs.
    Nothing,
}

impl Lock {
    pub fn run(id: &str) -> Self {
        Self::Run(id.to_owned())
    }

    pub fn approval(id: &str) -> Self {
        Self::Approval(id.to_owned())
    }

    pub fn named(name: &str) -> Self {
        Self::Named(name.to_owned())
    }

    pub(super) fn root_of(lineage: &[String]) -> Self {
        lineage.last().map_or(Self::Nothing, |root| Self::run(root))
    }
}
