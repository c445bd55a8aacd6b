//! Recognising a secret by its form, where no field names it. For text as free as a tool's arguments.

use std::borrow::Cow;
use std::sync::LazyLock;

use regex::Regex;

/// In each, the groups are kept and the rest is masked.
const FORMS: [&str; 5] = [
    // A private key. Only its own lines go, so that a first line alone hides nothing after it.
    r"(-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----)(?:(?:[ \t\r\n]|\\n)*[+-]?[A-Za-z0-9+/=]{16,})+(?:\r?\n[A-Za-z0-9+/]{0,15}={1,2})?",
    // Keys that say who issued them.
    r"(?-u:\b)(sk-|[sr]k_live_|[sr]k_test_|whsec_|gh[pousr]_|github_pat_|glpat-|xox[abeprs]-|xapp-|hf_|npm_|pypi-|AIza|ya29\.|gsk_|xai-|tvly-)[A-Za-z0-9_-]{20,}",
    r"(?-u:\b)(AKIA|ASIA)[A-Z0-9]{16}(?-u:\b)",
    // A JSON Web Token.
    r"(?-u:\b)(eyJ)[A-Za-z0-9_-]{8,}\.eyJ[A-Za-z0-9_-]{8,}\.[A-Za-z0-9_-]*",
    // After a scheme or a flag. A value that a shell would expand or run is no secret itself.
    r#"((?-u:\b)Bearer +)[A-Za-z0-9_.~+/=-]{16,}|(--(?:[a-z]+-)*(?:password|passwd|passphrase|token|secret|api-key) +)(?:'[^'\n]*'|"[^"\n$`]*"|[^ \t\r\n'"$`;|&<>()-][^ \t\r\n'"$`;|&<>()]*)"#,
];

pub fn mask(text: &str) -> Cow<'_, str> {
    static ANY: LazyLock<Option<Regex>> = LazyLock::new(|| Regex::new(&FORMS.join("|")).ok());
    match &*ANY {
        Some(any) => any.replace_all(text, "${1}${2}${3}${4}${5}${6}***"),
        None => "***".into(),
    }
}
