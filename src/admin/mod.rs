//! What an operator can do to runs, approvals and the audit log.

mod access;
mod api;
mod caller;
pub mod client;
mod console;
pub mod control;
mod failures;
mod guard;
mod history;
pub mod issue;
pub mod links;
pub mod listener;
mod metrics;
pub mod notify;
mod oidc;
mod pass;
mod places;
pub mod remote;
pub mod token;
pub mod tokens;
