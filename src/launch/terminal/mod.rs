//! Asking a person on their terminal, and keeping the agent off that terminal while it runs.

pub mod asking;
mod choices;
pub mod device;
mod layout;
pub mod logs;
pub mod notification;
pub mod output;
mod overlay;
pub mod pipe;
pub mod prompt;
pub mod question;
mod queue;
pub mod relay;
mod screen;
mod shadow;
pub mod typing;
