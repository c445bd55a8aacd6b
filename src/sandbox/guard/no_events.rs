//! Systems without inotify. They have no isolation either, so no guard runs there.

use std::io::{self, PipeReader};
use std::path::PathBuf;
use std::time::Duration;

use super::Event;
use crate::sandbox::survey::Survey;

pub struct Events;

impl Events {
    pub fn new() -> Self {
        Self
    }

    pub fn watch(&mut self, _: Vec<PathBuf>, _: &Survey) -> Vec<PathBuf> {
        Vec::new()
    }

    pub fn wait(&mut self, _: &PipeReader, _: Duration) -> io::Result<Option<Vec<Event>>> {
        Err(io::ErrorKind::Unsupported.into())
    }
}
