//! The shape of a path: the path with a `*` for each id, but for those that say whose things it names.

use crate::matcher::scope::PathReadings;

/// The segment after one of these names an owner, whatever it looks like.
const BEFORE_OWNER: &str = "account accounts apps buckets channels customers databases enterprises groups guilds \
    installations namespaces organisations organizations orgs project projects subscriptions teams tenants user users \
    webhooks workspaces zones";
/// The two after one of these name an owner and a repository.
const BEFORE_REPOSITORY: &str = "datasets models repo repos repositories spaces";
/// Their paths start with an owner and a repository.
const FORGES: &str = "bitbucket.org codeberg.org github.com gitlab.com huggingface.co";

/// None for a path that servers read in different ways.
pub fn shape(host: &str, path: &str) -> Option<String> {
    if PathReadings::of(path).ambiguity.is_some() {
        return None;
    }
    // The empty segment before the first slash, and the first one, are always kept.
    let mut to_keep = match () {
        () if path.contains("/git-") || path.contains(".git/") => usize::MAX,
        () if is_among(host, FORGES) => 3,
        () => 2,
    };
    let mut segments = Vec::new();
    for segment in path.split('/') {
        let wider = (to_keep == 0).then(|| any_id(segment)).flatten();
        segments.push(wider.unwrap_or_else(|| segment.replace('*', "%2A")));
        let word = percent_encoding::percent_decode_str(segment).decode_utf8_lossy().to_lowercase();
        let names =
            if is_among(&word, BEFORE_REPOSITORY) { 2 } else { usize::from(is_among(&word, BEFORE_OWNER)) };
        to_keep = to_keep.saturating_sub(1).max(names);
    }
    Some(segments.join("/"))
}

fn is_among(word: &str, words: &str) -> bool {
    words.split_whitespace().any(|one| one == word)
}

/// A number, a UUID or digest, or a token behind the name of its type, such as `ch_3MmlLrLkdIwHu7ix`.
fn any_id(segment: &str) -> Option<String> {
    let is = |text: &str, least: usize, fits: fn(u8) -> bool| {
        text.len() >= least && text.bytes().all(fits) && text.bytes().any(|byte| byte.is_ascii_digit())
    };
    if is(segment, 1, |byte| byte.is_ascii_digit())
        || is(segment, 16, |byte| byte.is_ascii_hexdigit() || byte == b'-')
    {
        return Some("*".into());
    }
    let (kind, token) = segment.split_once('_')?;
    let is_typed = kind.bytes().all(|byte| byte.is_ascii_lowercase())
        && is(token, 14, |byte| byte.is_ascii_alphanumeric());
    is_typed.then(|| format!("{kind}_*"))
}
