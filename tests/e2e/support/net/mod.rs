//! Clients and servers on loopback. Nothing here knows how Tollgate is started, so the demo uses it too.

mod body;
mod client;
mod dns;
mod message;
mod origin;
mod tls;
mod wait;
mod wire;

pub use body::*;
pub use client::*;
pub use dns::*;
pub use message::*;
pub use origin::*;
pub use tls::*;
pub use wait::*;
pub use wire::*;
