//! The wire formats of tool calls. Each file finds the calls in one format; none does I/O.

pub mod call;
pub mod git;
pub mod git_pack;
pub mod graphql;
pub mod http_server;
pub mod mcp;
pub mod mcp_outline;
pub mod mcp_scan;
pub mod mcp_server;
pub mod provider;
pub mod reply;
pub mod shell;
