//! The record of an open call. It is copied on write, so that keeping its state at the time of sending costs nothing.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use crate::audit::Record;

pub struct OpenRecord(Arc<Record>);

impl OpenRecord {
    /// As it is now. Later changes do not show in it.
    pub(super) fn shared(&self) -> Arc<Record> {
        self.0.clone()
    }
}

impl From<Record> for OpenRecord {
    fn from(record: Record) -> Self {
        Self(record.into())
    }
}

impl Deref for OpenRecord {
    type Target = Record;

    fn deref(&self) -> &Record {
        &self.0
    }
}

impl DerefMut for OpenRecord {
    fn deref_mut(&mut self) -> &mut Record {
        Arc::make_mut(&mut self.0)
    }
}
