//! Model APIs: which requests cost money, the most that each can cost, and what it did cost. No I/O.
//!
//! A request goes through [`Service::endpoint`], [`ModelCall::parse`] and [`Prices::quote`]. Its reply
//! goes through a [`ReplyReader`], whose [`Usage`] the [`Quote`] prices.

mod call;
pub mod content;
mod demand;
mod denials;
mod endpoint;
pub mod eventstream;
mod failure;
mod format;
mod history;
mod input;
pub mod json;
mod learned;
mod pieces;
mod price;
mod reader;
mod realtime;
mod recognise;
mod service;
mod socket;
pub mod sse;
#[cfg(test)]
mod tests;
mod tokenizer;
mod usage;

pub use crate::config::meter::Api;
pub use crate::config::price::PriceOverride;
pub use call::{CountRequest, ModelCall};
pub use denials::{Denied, DeniedCall};
pub use endpoint::{Endpoint, Route};
pub use failure::{Failure, StreamWatch};
pub use format::{BatchFile, Format, Task};
pub use history::History;
pub use price::{Prices, Quote, Unpriced, bundled, is_hosted_model, is_open_weights};
pub use reader::ReplyReader;
pub use realtime::Session;
pub use recognise::PossibleCall;
pub use service::{Service, known_service};
pub use socket::{ClientFrame, KEEP_ALIVE_FRAME, ServerFrame, client_frame, error_frame, server_frame};
pub use usage::{Outcome, Pass, Tokens, Usage};
