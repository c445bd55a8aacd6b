//! Small value types and helpers that every other module may use. They import nothing from above.

pub mod basic;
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
