//! Small value types and helpers that every other module may use. They import nothing from above.

pub mod basic;
pub mod batching;
pub mod body;
pub mod children;
pub mod clock;
pub mod crypto;
pub mod dir;
pub mod files;
pub mod json;
pub mod labels;
pub mod metrics;
pub mod model_metrics;
pub mod money;
pub mod process;
pub mod redact;
pub mod refusal;
pub mod stream;
pub mod target;
pub mod tasks;
pub mod text;

/// For maps that every request consults. Its hash is weaker than the usual one, so an agent must not be able to fill one
/// with keys of its choice.
pub type FastMap<K, V> = std::collections::HashMap<K, V, foldhash::fast::RandomState>;
