//! A path that counts as plain leads nowhere else on a server that decodes and tidies it.

use http::Method;
use percent_encoding::percent_decode_str;
use tollgate::matcher::scope::PathReadings;
use tollgate::provider::{Endpoint, known_service};
use tollgate::tool::git;

const MODEL_HOSTS: [&str; 4] = [
    "api.openai.com",
    "a.openai.azure.com",
    "aiplatform.googleapis.com",
    "bedrock-runtime.us-east-1.amazonaws.com",
];

pub fn check(input: &[u8]) {
    let Ok(path) = str::from_utf8(input) else { return };
    if !path.starts_with('/') || path.contains('?') {
        return;
    }
    let readings = PathReadings::of(path);
    let (once, twice) = (decoded(path), decoded(&decoded(path)));
    assert_eq!(readings.first().matches('/').count(), path.matches('/').count());
    assert_eq!(readings.second().unwrap_or(readings.first()), once);
    if readings.ambiguity.is_none() {
        assert_eq!((tidied(&once), tidied(&twice)), (once.clone(), twice.clone()));
        assert_eq!(once.matches('/').count(), twice.matches('/').count());
    }

    if let Some(name) = git::repository(&once).filter(|name| !name.is_empty()) {
        assert_eq!(git::repository(&format!("/{name}.git/{}", git::SERVICE)), Some(name));
    }

    for (host, method) in MODEL_HOSTS.iter().flat_map(|host| [(host, Method::GET), (host, Method::POST)]) {
        let endpoint = known_service(host).unwrap().endpoint(host, &method, path, false);
        let leads_elsewhere = twice.contains([';', '\\', '?', '#']) || twice.split('/').any(|it| it == "..");
        assert!(matches!(endpoint, Endpoint::Unmetered) || !leads_elsewhere, "{endpoint:?}");
    }
}

fn decoded(path: &str) -> String {
    percent_decode_str(path).decode_utf8_lossy().into_owned()
}

/// With everything done to it that some server does before it routes.
fn tidied(path: &str) -> String {
    let mut kept = Vec::new();
    for segment in path.split('\0').next().unwrap().split(['/', '\\']) {
        match segment.split(';').next().unwrap() {
            "" | "." => {}
            ".." => drop(kept.pop()),
            name => kept.push(name),
        }
    }
    kept.extend(path.ends_with('/').then_some(""));
    format!("/{}", kept.join("/"))
}
