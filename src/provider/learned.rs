//! What a run's earlier replies showed that a later request does not: the requests in an uploaded file, and the model
//! behind a router's alias.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;

use super::call::ModelCall;
use super::format::{BatchFile, Format, Task};
use crate::base::crypto::{Hash, hash};

/// Of each kind, for each run. Past it the oldest is forgotten.
const MAX_ENTRIES: usize = 256;

#[derive(Default)]
pub struct Learned {
    batch_files: Recent<Arc<BatchFile>>,
    /// None where the reply named no paid model.
    aliases: Recent<Option<String>>,
}

impl Learned {
    pub fn add_batch_file(&self, host: &str, id: &str, file: Arc<BatchFile>) {
        self.batch_files.add(key(host, id), file);
    }

    pub(super) fn add_alias(&self, alias: Hash, model: Option<&str>) {
        if model.is_some() || self.aliases.get(&alias).is_none() {
            self.aliases.add(alias, model.map(str::to_owned));
        }
    }

    /// Whether a reply has by now shown what this call's model is.
    pub fn knows_model_of(&self, call: &ModelCall) -> bool {
        call.demand.alias.is_some_and(|alias| self.aliases.get(&alias).is_some())
    }

    pub(super) fn apply(&self, host: &str, call: &mut ModelCall) {
        if call.route.format() == Format::Task(Task::FileBatch) {
            let file = call.demand.input_file.as_ref().and_then(|id| self.batch_files.get(&key(host, id)));
            match file.as_deref() {
                Some(BatchFile { model, most_usage: Ok(most) }) => {
                    (call.demand.most_usage, call.demand.unbounded) = (Some(most.clone().into()), None);
                    call.model.clone_from(model);
                }
                Some(BatchFile { most_usage: Err(why), .. }) => {
                    call.demand.unbounded = Some(format!("in the batch's file, {why}"));
                }
                None => {}
            }
        } else if !call.route.has_provider() {
            let alias = key(host, call.model());
            call.demand.alias = Some(alias);
            match self.aliases.get(&alias) {
                Some(Some(model)) => call.model = model,
                Some(None) => {}
                None => call.demand.is_alias_untried = true,
            }
        }
    }
}

/// With the host, since an agent could have a server of its own say anything.
fn key(host: &str, name: &str) -> Hash {
    hash([host, name].map(str::as_bytes))
}

struct Recent<T>(Mutex<VecDeque<(Hash, T)>>);

impl<T> Default for Recent<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T: Clone> Recent<T> {
    fn add(&self, key: Hash, value: T) {
        let mut entries = self.0.lock();
        entries.truncate(MAX_ENTRIES - 1);
        entries.push_front((key, value));
    }

    fn get(&self, key: &Hash) -> Option<T> {
        self.0.lock().iter().find(|(other, _)| other == key).map(|(_, value)| value.clone())
    }
}
