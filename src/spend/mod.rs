//! The spend cap. A call's worst case is reserved before it is sent, and settled from what it really cost.

pub mod first_call;
pub mod ledger;
pub mod period;
pub mod remaining;
pub mod reservation;
#[cfg(test)]
mod tests;
pub mod top_up_key;
