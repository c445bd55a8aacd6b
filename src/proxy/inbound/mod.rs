//! Where agents' connections arrive: listeners, CONNECT, TLS, and telling protocols apart.

mod client;
mod closed_port;
mod connection;
pub mod h2_buffers;
pub mod http1_sniffer;
pub mod listener;
mod replay;
pub mod sandbox;
pub mod sniff;
pub mod tcp;
mod tunnel;
