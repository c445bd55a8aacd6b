//! Wall-clock time as the store keeps it.

use std::fmt;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// The last millisecond of the year 9999, past which RFC 3339 has no spelling.
const LATEST: i64 = 253_402_300_799_999;
/// How often a wait checks the wall clock: timers stop while a laptop sleeps, and the clock can be changed.
pub const LOOK_EVERY: Duration = Duration::from_millis(500);

/// Milliseconds since 1970, written as RFC 3339 in UTC.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Timestamp(i64);

impl Timestamp {
    pub fn now() -> Self {
        SystemTime::now().into()
    }

    pub fn from_millis(millis: i64) -> Self {
        Self(millis.clamp(0, LATEST))
    }

    pub fn millis(self) -> i64 {
        self.0
    }

    pub fn after(self, span: Duration) -> Self {
        Self::from_millis(self.0.saturating_add(span.as_millis().try_into().unwrap_or(i64::MAX)))
    }

    pub fn before(self, span: Duration) -> Self {
        Self(self.0.saturating_sub(span.as_millis().try_into().unwrap_or(i64::MAX)))
    }

    /// Zero once it has passed.
    pub fn remaining(self) -> Duration {
        self.since(Self::now())
    }

    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_millis((self.0 - earlier.0).try_into().unwrap_or(0))
    }

    pub fn has_passed(self) -> bool {
        self <= Self::now()
    }

    pub async fn reached(self) {
        while !self.has_passed() {
            tokio::time::sleep(self.remaining().min(LOOK_EVERY)).await;
        }
    }
}

impl From<SystemTime> for Timestamp {
    fn from(time: SystemTime) -> Self {
        Self(0).after(time.duration_since(UNIX_EPOCH).unwrap_or_default())
    }
}

impl fmt::Display for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        humantime::format_rfc3339_millis(UNIX_EPOCH + self.since(Self(0))).fmt(f)
    }
}

impl JsonSchema for Timestamp {
    fn inline_schema() -> bool {
        true
    }
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "Timestamp".into()
    }
    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": "string", "format": "date-time"})
    }
}

/// Reads a parameter of a query with [`parse_time`].
pub fn typed_time<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Timestamp>, D::Error> {
    let text = Option::<String>::deserialize(deserializer)?;
    text.map(|text| parse_time(&text)).transpose().map_err(de::Error::custom)
}

impl Serialize for Timestamp {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Timestamp {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        humantime::parse_rfc3339(&String::deserialize(deserializer)?)
            .map(Self::from)
            .map_err(de::Error::custom)
    }
}

/// A time as people type it: RFC 3339, a day or a time in UTC, or a span that means so long ago.
pub fn parse_time(text: &str) -> Result<Timestamp, String> {
    if let Ok(ago) = humantime::parse_duration(text) {
        let ago = ago.as_millis().try_into().unwrap_or(i64::MAX);
        return Ok(Timestamp::from_millis(Timestamp::now().0.saturating_sub(ago)));
    }
    let (local, offset) = split_offset(text).unwrap_or((text.trim_end_matches('Z'), 0));
    let whole = ["", ":00", "T00:00:00"].map(|rest| humantime::parse_rfc3339_weak(&format!("{local}{rest}")));
    let time = whole.into_iter().flatten().next().map(Timestamp::from);
    time.map(|time| Timestamp::from_millis(time.0 - offset)).ok_or_else(|| {
        "expected a time such as 2030-01-31, 2030-01-31T08:00:00Z, or 2h for two hours ago".into()
    })
}

/// Takes `+02:00` off the end, and gives it in milliseconds.
fn split_offset(text: &str) -> Option<(&str, i64)> {
    let (local, offset) = text.split_at_checked(text.len().checked_sub(6)?)?;
    let (hours, minutes) = offset.strip_prefix(['+', '-'])?.split_once(':')?;
    let minutes = i64::from(hours.parse::<u8>().ok()?) * 60 + i64::from(minutes.parse::<u8>().ok()?);
    Some((local, minutes * if offset.starts_with('-') { -60_000 } else { 60_000 }))
}

/// A timeout that expires when either clock says so: the wall clock may be set back, and the monotonic one stops while
/// a laptop sleeps. The default has already expired.
#[derive(Clone, Copy, Default)]
pub struct Countdown {
    wall: Timestamp,
    steady: Option<Instant>,
}

impl Countdown {
    pub fn of(span: Duration) -> Self {
        Self { wall: Timestamp::now().after(span), steady: Instant::now().checked_add(span) }
    }

    pub fn has_passed(self) -> bool {
        self.wall.has_passed() || self.steady.is_some_and(|end| end <= Instant::now())
    }
}

/// A span in its two largest units, such as `2h 5m`.
pub fn roughly(span: Duration) -> String {
    let whole = humantime::format_duration(Duration::from_secs(span.as_secs())).to_string();
    whole.split(' ').take(2).collect::<Vec<_>>().join(" ")
}
