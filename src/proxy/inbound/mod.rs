//! Where agents' connections arrive: listeners, CONNECT, TLS, and telling protocols apart.

mod client;
mod closed_port;
mod connection;
mod h2_buffers;
mod http1_sniffer;
pub mod listener;
mod replay;
pub mod sandbox;
pub mod sniff;
pub mod tcp;
mod tunnel;
