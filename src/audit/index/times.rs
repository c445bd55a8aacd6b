//! The earliest and latest time in each span of a block. A record has the time at which its request began, and
//! clocks differ and jump, so the log is not in order of time.

use super::BLOCK;
use super::members::Members;
use crate::base::clock::Timestamp;
use crate::store::tables::audit_index::TimeRow;

/// Records in a span. A search reads about this many in vain at each end of its time.
pub const SPAN: usize = 128;

pub struct Times([(i64, i64); BLOCK / SPAN]);

impl Times {
    pub fn decode(bytes: &[u8]) -> Self {
        let mut times = Self([(i64::MAX, i64::MIN); BLOCK / SPAN]);
        for (span, [earliest, latest]) in times.0.iter_mut().zip(bytes.as_chunks::<8>().0.as_chunks::<2>().0)
        {
            *span = (i64::from_le_bytes(*earliest), i64::from_le_bytes(*latest));
        }
        times
    }

    pub fn add(&mut self, place: usize, at: Timestamp) {
        // A damaged record has no time.
        if let Some((earliest, latest)) = self.0.get_mut(place / SPAN).filter(|_| at != Timestamp::default())
        {
            (*earliest, *latest) = (at.millis().min(*earliest), at.millis().max(*latest));
        }
    }

    pub fn row(&self, block: i64, last: i64) -> TimeRow {
        TimeRow {
            block,
            last,
            earliest: self.0.iter().map(|span| span.0).fold(i64::MAX, i64::min),
            latest: self.0.iter().map(|span| span.1).fold(i64::MIN, i64::max),
            spans: self.0.iter().flat_map(|span| [span.0, span.1]).flat_map(i64::to_le_bytes).collect(),
        }
    }

    /// The records of the spans that reach into this time.
    pub fn around(&self, since: i64, until: i64) -> Members {
        let mut members = Members::NONE;
        for (at, _) in self.0.iter().enumerate().filter(|(_, span)| span.1 >= since && span.0 < until) {
            (at * SPAN..(at + 1) * SPAN).for_each(|place| members.insert(place));
        }
        members
    }
}
