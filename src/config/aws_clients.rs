//! The variables that make an AWS client use its stand-in, in the region that it would have used without Tollgate.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use super::environment::Environment;
use super::source::read_text;

const KEYS: [&str; 2] = ["AWS_ACCESS_KEY_ID", "AWS_BEARER_TOKEN_BEDROCK"];
/// boto3 takes the first of these that is set.
const PROFILES: [&str; 2] = ["AWS_DEFAULT_PROFILE", "AWS_PROFILE"];
/// boto3 reads only the second, and the JavaScript SDK only the first.
const REGIONS: [&str; 2] = ["AWS_REGION", "AWS_DEFAULT_REGION"];
/// Each leads to real keys, or describes them. Some SDKs prefer such a source to the keys in the environment.
const OTHER_SOURCES: [&str; 13] = [
    "AWS_SHARED_CREDENTIALS_FILE",
    "AWS_CREDENTIAL_FILE",
    "AWS_CREDENTIAL_PROFILES_FILE",
    "AWS_CREDENTIAL_EXPIRATION",
    "AWS_SESSION_TOKEN",
    "AWS_SECURITY_TOKEN",
    "AWS_ROLE_ARN",
    "AWS_ROLE_SESSION_NAME",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_AUTHORIZATION_TOKEN",
    "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE",
];

/// Whether this variable would lead a client past its stand-in. `own` holds the variables that Tollgate sets.
pub fn bypasses_stand_in(name: &str, own: &BTreeMap<String, String>) -> bool {
    has_stand_in(own)
        && !own.contains_key(name)
        && (PROFILES.contains(&name) || OTHER_SOURCES.contains(&name))
}

fn has_stand_in(own: &BTreeMap<String, String>) -> bool {
    KEYS.iter().any(|name| own.contains_key(*name))
}

/// If `own` has a stand-in for AWS, removes the other sources of keys from `variables`, except those in `passed`.
/// The region is then set, since it may have come from the profile. It is taken from the first of `outer` that has one.
pub fn adapt(
    variables: &mut BTreeMap<OsString, OsString>,
    own: &BTreeMap<String, String>,
    outer: &[&Environment],
    passed: &[String],
) {
    if !has_stand_in(own) {
        return;
    }
    let mut withheld = Vec::from_iter(PROFILES.into_iter().chain(OTHER_SOURCES));
    withheld.retain(|name| {
        let is_passed = passed.iter().any(|passed| passed == name);
        bypasses_stand_in(name, own) && !is_passed && variables.remove(OsStr::new(name)).is_some()
    });
    if !withheld.is_empty() {
        tracing::info!("withheld, so that AWS clients use the stand-in: {}", withheld.join(", "));
    }
    let Some(region) = outer.iter().find_map(|env| region(env)) else { return };
    for name in REGIONS {
        let value = variables.entry(name.into()).or_default();
        if value.is_empty() {
            *value = region.clone().into();
        }
    }
}

fn region(env: &Environment) -> Option<String> {
    if let Some(region) = REGIONS.iter().find_map(|name| env.get(name)) {
        return Some(region.to_owned());
    }
    let profile = PROFILES.iter().find_map(|name| env.get(name)).unwrap_or("default");
    let read = |variable: &str, usual: &str| {
        let named = env.get(variable).unwrap_or(usual);
        let path = match named.strip_prefix("~/") {
            Some(rest) => Path::new(env.get("HOME")?).join(rest),
            None => PathBuf::from(named),
        };
        // Reading a pipe would wait.
        path.is_file().then(|| read_text(&path).ok())?
    };
    // Where both files give a region, that of the credentials file counts.
    let in_credentials = read("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials");
    in_credentials.and_then(|text| region_in(&text, |section| section == profile)).or_else(|| {
        region_in(&read("AWS_CONFIG_FILE", "~/.aws/config")?, |section| {
            match section.strip_prefix("profile") {
                Some(name) => {
                    name.starts_with([' ', '\t']) && name.trim().trim_matches(['"', '\'']) == profile
                }
                None => section == "default" && profile == "default",
            }
        })
    })
}

/// AWS's files are INI with one more level: lines that are indented under a key belong to that key.
fn region_in(text: &str, is_wanted: impl Fn(&str) -> bool) -> Option<String> {
    let (mut is_inside, mut key_indent, mut region) = (false, usize::MAX, None);
    for line in text.lines() {
        let content = line.split(['#', ';']).next().unwrap_or_default().trim();
        let indent = line.len() - line.trim_start().len();
        if let Some(section) = content.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
            (is_inside, key_indent) = (is_wanted(section.trim()), usize::MAX);
        } else if let Some((key, value)) =
            content.split_once('=').filter(|_| is_inside && indent <= key_indent)
        {
            key_indent = indent;
            region = key.trim().eq_ignore_ascii_case("region").then_some(value.trim()).or(region);
        }
    }
    // Nothing else of a file that holds keys may reach the agent.
    let is_plain = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
    region.filter(|name| (1..=32).contains(&name.len()) && name.bytes().all(is_plain)).map(str::to_owned)
}
