//! The proxy. Start reading at [`admit`], the pipeline that everything an agent sends must pass.
//!
//! Each folder imports only those after it:
//!
//! - [`inbound`]: listeners, CONNECT, TLS, and telling protocols apart
//! - [`protocol`]: turning each protocol's input into calls, and a refusal into what its client understands
//! - [`outbound`]: sending an admitted request; metering and scrubbing its reply
//! - [`admit`]: the pipeline
//! - [`body`]: buffering and decompressing what an agent sends, and searching it for real keys
//! - [`exchange`]: a call's record and reservation
//! - [`state`]: what all connections of a process share

pub mod admit;
pub mod body;
pub mod exchange;
pub mod inbound;
pub mod outbound;
pub mod protocol;
pub mod state;
