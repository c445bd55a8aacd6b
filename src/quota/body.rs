//! Charging a run for the bytes of a body while they are kept.

use std::sync::Arc;

use bytes::Bytes;
use http_body::Body as _;

use super::memory::{Allowance, Pool};
use crate::base::body::{Body, watched};

/// A frame keeps the whole buffer alive that it was read into, and those are at least this large.
const SMALLEST_BUFFER: usize = 8 << 10;

/// Bytes that stay charged to `allowance` until their last clone is dropped.
pub fn paid_for(bytes: Bytes, allowance: Allowance) -> Bytes {
    struct Charged(Bytes, #[expect(dead_code, reason = "it is kept for its drop")] Allowance);
    impl AsRef<[u8]> for Charged {
        fn as_ref(&self) -> &[u8] {
            &self.0
        }
    }
    Bytes::from_owner(Charged(bytes, allowance))
}

/// Charges each frame to the pool until it has been written. A small body is covered by the request's fixed charge.
pub fn charged(body: Body, pool: &Arc<Pool>) -> Body {
    if body.size_hint().upper().is_some_and(|size| size <= SMALLEST_BUFFER as u64) {
        return body;
    }
    let pool = pool.clone();
    watched(body, move |data| {
        let Some(data) = data else { return Ok(()) };
        let allowance = pool.take(data.len().max(SMALLEST_BUFFER))?;
        *data = paid_for(std::mem::take(data), allowance);
        Ok(())
    })
}
