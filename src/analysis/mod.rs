//! Answering questions about a config or a past run, without sending any request.

pub mod doctor;
pub mod learn;
pub mod lint;
