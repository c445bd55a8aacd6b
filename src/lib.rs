//! The binary is the product. This library exists for its tests and benchmarks and promises nothing.
#![doc(hidden)]

pub mod money;
pub mod provider;
