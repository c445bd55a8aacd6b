//! The sources of keys, other than variables and files.

pub mod aws;
pub mod command;
pub mod git;
pub mod github_app;
mod jwt;
pub mod login;
pub mod oauth;
mod rotation;
pub mod vault;
