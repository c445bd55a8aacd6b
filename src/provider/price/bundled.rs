//! What the bundled data says besides prices.

use std::sync::LazyLock;
use std::time::SystemTime;

use regex::Regex;
use serde::Deserialize;

/// The day on which `scripts/model_limits.py` made the data.
pub fn made_on() -> Option<SystemTime> {
    humantime::parse_rfc3339(&format!("{}T00:00:00Z", include_str!("date.txt").trim())).ok()
}

/// The id of the provider that sells model calls at this URL. The data knows more of them than have presets.
pub fn seller_at(url: &str) -> Option<&'static str> {
    #[derive(Deserialize)]
    struct Seller {
        id: String,
        api_pattern: String,
    }
    static SELLERS: LazyLock<Vec<(Regex, String)>> = LazyLock::new(|| {
        let all: Vec<Seller> = serde_json::from_slice(super::DATA).unwrap_or_default();
        let compile = |one: Seller| Some((Regex::new(&format!("^(?:{})", one.api_pattern)).ok()?, one.id));
        // One with a wildcard covers a whole cloud, where much else is hosted.
        all.into_iter().filter(|one| !one.api_pattern.contains("[^")).filter_map(compile).collect()
    });
    SELLERS.iter().find(|(pattern, _)| pattern.is_match(url)).map(|(_, id)| id.as_str())
}
