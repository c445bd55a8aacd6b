//! What an operator can do to runs, approvals and the audit log.

pub mod control;
