//! Money as a whole number of nano-dollars, so that sums and budget checks are exact.

use std::fmt;
use std::ops::{Add, AddAssign, Sub};
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

const NANOS_PER_USD: f64 = 1e9;
/// The largest amount that a person may type. It leaves room to add many of them in 63 bits.
const MAX_TYPED_USD: f64 = 1e8;

/// Never negative. Arithmetic saturates, so an absurd token count is merely unaffordable.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Money(i64);

impl Money {
    pub const ZERO: Self = Self(0);
    pub const MAX: Self = Self(i64::MAX);

    pub const fn from_nanos(nanos: i64) -> Self {
        Self(if nanos < 0 { 0 } else { nanos })
    }

    /// The nearest amount. Not-a-number counts as unaffordable, never as free.
    pub fn from_usd(usd: f64) -> Self {
        if usd.is_nan() { Self::MAX } else { Self::from_nanos((usd * NANOS_PER_USD).round() as i64) }
    }

    pub const fn nanos(self) -> i64 {
        self.0
    }

    pub fn usd(self) -> f64 {
        self.0 as f64 / NANOS_PER_USD
    }

    /// In US dollars, with every digit: `0.000000001`, `5.0`.
    pub fn exact(self) -> String {
        let fraction = format!("{:09}", self.0 % 1_000_000_000);
        format!("{}.{:0<1}", self.0 / 1_000_000_000, fraction.trim_end_matches('0'))
    }

    fn typed(usd: f64) -> Result<Self, String> {
        if (0.0..=MAX_TYPED_USD).contains(&usd) {
            Ok(Self::from_usd(usd))
        } else {
            Err(format!("{usd} is not an amount between 0 and {MAX_TYPED_USD} US dollars"))
        }
    }
}

impl Add for Money {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

impl AddAssign for Money {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

/// Stops at zero.
impl Sub for Money {
    type Output = Self;
    fn sub(self, other: Self) -> Self {
        Self::from_nanos(self.0 - other.0)
    }
}

impl fmt::Display for Money {
    /// Cents always, and as many further digits as a small amount needs to be told from zero.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let digits = match self.0 {
            ..1_000 => 9,
            1_000..10_000_000 => 6,
            _ => 4,
        };
        let text = format!("{:.digits$}", self.usd());
        let cents_end = text.len() - (digits - 2);
        f.pad(&format!("${}", &text[..text.trim_end_matches('0').len().max(cents_end)]))
    }
}

impl FromStr for Money {
    type Err = String;
    fn from_str(text: &str) -> Result<Self, String> {
        let number = text.trim().trim_start_matches('$').trim_end_matches("USD").trim();
        let usd =
            number.parse().map_err(|_| format!("{text:?} is not an amount; write it like 5 or 0.25"))?;
        Self::typed(usd)
    }
}

impl Serialize for Money {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_f64(self.usd())
    }
}

impl<'de> Deserialize<'de> for Money {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(untagged, expecting = "expected an amount in US dollars, like 5 or 0.25")]
        enum Typed {
            Number(f64),
            Text(String),
        }
        match Typed::deserialize(deserializer)? {
            Typed::Number(usd) => Self::typed(usd),
            Typed::Text(text) => text.parse(),
        }
        .map_err(de::Error::custom)
    }
}

/// Reads an amount in a record. Unlike one that a person types, it is as large as a server's usage made it.
pub fn recorded<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Money>, D::Error> {
    Ok(Option::<f64>::deserialize(deserializer)?.map(Money::from_usd))
}

/// For sums, which can have more digits than a float: a JSON number that is written and read as text.
pub mod exact {
    use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};
    use serde_json::value::RawValue;

    use super::Money;

    pub fn serialize<S: Serializer>(amount: &Money, serializer: S) -> Result<S::Ok, S::Error> {
        RawValue::from_string(amount.exact()).map_err(ser::Error::custom)?.serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Money, D::Error> {
        let raw = Box::<RawValue>::deserialize(deserializer)?;
        let (whole, fraction) = raw.get().split_once('.').unwrap_or((raw.get(), ""));
        format!("{whole}{fraction:0<9.9}").parse().map(Money::from_nanos).map_err(de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shows_cents_and_small_amounts() {
        let shown = [5.0, 0.0, 0.1234567, 0.000115, 0.00000002].map(|usd| Money::from_usd(usd).to_string());
        assert_eq!(shown, ["$5.00", "$0.00", "$0.1235", "$0.000115", "$0.00000002"]);
    }

    #[test]
    fn reads_amounts_as_people_type_them() {
        for text in ["5", "$5", " 5.00 ", "5 USD"] {
            assert_eq!(text.parse(), Ok(Money::from_nanos(5_000_000_000)));
        }
        for text in ["-1", "NaN", "inf", "1,000", "5,50", "five", "1e30"] {
            assert!(text.parse::<Money>().is_err(), "{text}");
        }
    }
}
