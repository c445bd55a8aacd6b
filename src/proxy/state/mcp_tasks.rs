//! The sampling requests in MCP tasks that a person has approved. One that is forgotten is asked about again.

use std::collections::VecDeque;

use parking_lot::Mutex;

use crate::base::crypto::{Hash, hash};
use crate::base::json::canonical;
use crate::run::Run;
use crate::tool::call::ToolCall;

const MAX_REMEMBERED: usize = 1024;

#[derive(Clone)]
pub enum Progress {
    /// For these reasons to ask.
    Approved(Vec<String>),
    /// The client has sent its answer.
    Answered,
}

#[derive(Default)]
pub struct Tasks(Mutex<VecDeque<Request>>);

struct Request {
    input: Hash,
    args: Hash,
    progress: Progress,
}

/// Identifies an entry of a task's `inputRequests`.
pub fn input(run: &Run, server: &str, task: &str, key: &str) -> Hash {
    hash([&run.id, server, task, key].map(str::as_bytes))
}

fn digest(call: &ToolCall) -> Hash {
    hash([canonical(&call.args).as_bytes()])
}

impl Tasks {
    pub fn progress(&self, input: Hash, call: &ToolCall) -> Option<Progress> {
        let args = digest(call);
        self.0
            .lock()
            .iter()
            .find(|known| known.input == input && known.args == args)
            .map(|known| known.progress.clone())
    }

    pub fn approved(&self, input: Hash, call: &ToolCall, reasons: Vec<String>) {
        let request = Request { input, args: digest(call), progress: Progress::Approved(reasons) };
        let mut all = self.0.lock();
        all.push_front(request);
        all.truncate(MAX_REMEMBERED);
    }

    pub fn answered(&self, inputs: impl Iterator<Item = Hash>) {
        for input in inputs.take(MAX_REMEMBERED) {
            let mut all = self.0.lock();
            all.iter_mut()
                .filter(|known| known.input == input)
                .for_each(|known| known.progress = Progress::Answered);
        }
    }
}
