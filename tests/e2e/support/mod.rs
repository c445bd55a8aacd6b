//! The harness: the real binary in a temporary home, between clients and servers on loopback.
//!
//! ```text
//! let origin = Origin::ok().await;
//! let gate = Tollgate::new(ALLOW_API).route("api.test:443", &origin).start().await;
//! gate.agent.send(get("https://api.test/")).await.assert_ok();
//! gate.agent.send(get("https://other.test/")).await.assert_refused(403, "policy_denied");
//! assert_eq!(origin.requests().len(), 1);
//! ```
//!
//! No test may send a packet off the machine, even when the code under test is broken. So names resolve
//! only at the harness's name server, and addresses other than loopback are judged only through `explain`.

mod admin;
mod compression;
mod gateway;
mod logins;
mod models;
mod net;
mod postgres;
mod process;
pub mod schema;
mod secrets;
mod slack;
mod store;
mod terminal;
mod tollgate;
mod tools;

pub use admin::*;
pub use compression::*;
pub use gateway::*;
pub use logins::*;
pub use models::*;
pub use net::*;
pub use postgres::*;
pub use process::*;
pub use slack::*;
pub use store::psql;
pub use terminal::*;
pub use tollgate::*;
pub use tools::*;

/// A policy that allows `api.test` and nothing else.
pub const ALLOW_API: &str = "rule = [{ name = 'api', action = 'allow', host = 'api.test' }]";

/// A policy that allows `api.test`, except that a DELETE waits for a person.
pub const ASK_TO_DELETE: &str = "
    approvals.unattended = 'wait'
    rule = [
        { name = 'deletes', action = 'ask', host = 'api.test', method = 'DELETE' },
        { name = 'api', action = 'allow', host = 'api.test' },
    ]
";

#[track_caller]
pub fn assert_contains(text: impl AsRef<str>, part: &str) {
    assert!(text.as_ref().contains(part), "{part:?} is missing from:\n{}", text.as_ref());
}

#[track_caller]
pub fn assert_lacks(text: impl AsRef<str>, part: &str) {
    assert!(!text.as_ref().contains(part), "{part:?} must not be in:\n{}", text.as_ref());
}
