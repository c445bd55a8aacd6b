//! The admin listener: its API, its authentication and the web console.

mod api;
pub mod auth;
mod connection_limits;
pub mod console;
mod guard;
pub mod listener;
mod metrics;
