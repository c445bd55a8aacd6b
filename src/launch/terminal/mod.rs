//! Asking a person on their terminal, and keeping the agent off that terminal while it runs.

pub mod device;
pub mod logs;
pub mod pipe;
pub mod question;
pub mod relay;
mod screen;
mod typing;
