//! The calls and texts that a stream has begun and not finished. While there are any, its events are held back.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::text::TextScanner;
use crate::config::tool_server::ReplyTool;

/// Calls and texts go by the index of their choice or block.
pub struct Open {
    tools: Vec<Arc<ReplyTool>>,
    calls: HashSet<u64>,
    texts: HashMap<u64, TextScanner>,
}

impl Open {
    pub fn new(tools: Vec<Arc<ReplyTool>>) -> Self {
        Self { tools, calls: HashSet::new(), texts: HashMap::new() }
    }

    pub fn tools(&self) -> &[Arc<ReplyTool>] {
        &self.tools
    }

    pub fn has_call(&self) -> bool {
        !self.calls.is_empty()
    }

    pub fn has_text(&self) -> bool {
        !self.texts.is_empty()
    }

    pub fn begin_call(&mut self, index: u64) {
        self.calls.insert(index);
    }

    pub fn end_call(&mut self, index: u64) {
        self.calls.remove(&index);
    }

    pub fn add_text(&mut self, index: u64, piece: &str) {
        let scanner = self.texts.remove(&index).unwrap_or_default().after(piece, &self.tools);
        self.texts.extend(scanner.map(|scanner| (index, scanner)));
    }

    pub fn end_text(&mut self, index: u64) {
        self.texts.remove(&index);
    }

    pub fn end_all(&mut self) {
        self.calls.clear();
        self.texts.clear();
    }
}
