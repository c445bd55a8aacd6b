//! HTTP's Basic authentication.

use base64::prelude::{BASE64_STANDARD, Engine};

/// The value of an `Authorization` or `Proxy-Authorization` header for `user:password`.
pub fn header(login: &str) -> String {
    format!("Basic {}", BASE64_STANDARD.encode(login))
}
