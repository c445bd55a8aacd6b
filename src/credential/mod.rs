//! Real keys, and the stand-ins that agents hold in their place.

pub mod keyring;
pub mod scrub;
pub mod stand_in;
pub mod swap;
