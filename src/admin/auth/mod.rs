//! Who is calling the admin API: tokens, browser sessions and OpenID Connect.

pub mod admin_token;
pub mod caller;
pub mod oidc;
pub mod rate_limit;
pub mod session;
pub mod sign_in;
