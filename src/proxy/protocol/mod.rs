//! The adapters. Each turns its input into calls for [`super::admit`], and a refusal into what its client understands.

pub mod http;
pub mod mcp;
mod reply_tools;
pub mod self_service;
pub mod tcp;
mod websocket;
