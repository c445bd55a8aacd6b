//! No pack shows that a ref moves forward from a commit that nothing descends from.
//!
//! The input is the body of a push. It is also tried with another old commit, which it cannot name as a parent.

use std::hash::{DefaultHasher, Hasher};

use tollgate::tool::git_pack::rewritten;

pub fn check(body: &[u8]) {
    rewritten(body, true);
    // A packet's length, and then the old commit.
    if body.get(4..44).is_some_and(|old| old.iter().all(u8::is_ascii_hexdigit)) {
        let unknown = hex_of(body);
        let edited = [&body[..4], unknown.as_bytes(), &body[44..]].concat();
        let is_deletion = body.iter().skip(45).take(40).all(|digit| *digit == b'0');
        let is_command =
            body[..4] >= b"0056"[..] && body.get(44) == Some(&b' ') && body.get(85) == Some(&b' ');
        assert!(!is_command || is_deletion || rewritten(&edited, false).is_none_or(|refs| !refs.is_empty()));
    }
}

/// An id that depends on all of `bytes`, so that they cannot hold it.
fn hex_of(bytes: &[u8]) -> String {
    let mut hasher = DefaultHasher::new();
    hasher.write(bytes);
    format!("{:f>40x}", hasher.finish())
}
