//! What an operator can do to runs, approvals and the audit log.

mod access;
mod api;
pub mod client;
mod console;
pub mod control;
mod guard;
mod history;
pub mod issue;
pub mod links;
pub mod listener;
mod metrics;
pub mod notify;
mod pass;
pub mod remote;
pub mod token;
