//! Real keys, and the stand-ins that agents hold in their place.

pub mod broker;
pub mod cache;
mod forms;
pub mod issued;
pub mod keyring;
pub mod leak;
pub mod scrub;
pub mod sigv4;
pub mod source;
pub mod stand_in;
mod starts;
pub mod swap;
