//! Recognising a secret by its name.

use percent_encoding::percent_decode_str;

/// Whether a variable, header or query field is named like something that holds a secret.
pub fn is_secret_name(name: &str) -> bool {
    const ANYWHERE: [&str; 9] = [
        "secret",
        "password",
        "passwd",
        "passphrase",
        "credential",
        "apikey",
        "authorization",
        "cookie",
        "signature",
    ];
    const AT_END_OF_WORD: [&str; 2] = ["token", "key"];
    const WHOLE_WORD: [&str; 9] = ["auth", "pass", "pat", "dsn", "jwt", "sig", "keys", "bearer", "webhook"];
    let name = name.to_ascii_lowercase();
    let is_secret =
        |word: &str| WHOLE_WORD.contains(&word) || AT_END_OF_WORD.iter().any(|end| word.ends_with(end));
    ANYWHERE.iter().any(|part| name.contains(part))
        || name.split(['_', '-', '.']).any(is_secret)
        || name.ends_with("_pwd")
        // What unlocks 1Password and Bitwarden for a secret command.
        || name.starts_with("op_session")
        || name == "bw_session"
}

/// As [`is_secret_name`], for a field of a URL, a form or JSON, where `key` and `token` often name identifiers.
pub fn is_secret_field(name: &str) -> bool {
    #[rustfmt::skip]
    const IDENTIFIERS: [&str; 14] = [
        "issuekey", "projectkey", "spacekey", "idempotencykey", "partitionkey", "primarykey", "sortkey",
        "objectkey", "cachekey", "publickey", "pagetoken", "continuationtoken", "signatureversion",
        "signaturemethod",
    ];
    // Such as the hour in a time.
    if !name.contains('%') && name.bytes().filter(u8::is_ascii_alphabetic).count() < 3 {
        return false;
    }
    // `dbPass2` has the words `db` and `pass`.
    let (mut spaced, mut was_small) = (String::with_capacity(2 * name.len()), false);
    for c in percent_decode_str(name).decode_utf8_lossy().chars() {
        spaced.extend((was_small && c.is_ascii_uppercase()).then_some('_'));
        spaced.push(c.to_ascii_lowercase());
        was_small = c.is_ascii_lowercase();
    }
    let words: Vec<_> = spaced.split(|c: char| !c.is_ascii_alphabetic()).collect();
    let joined = words.concat();
    (joined == "pwd" || is_secret_name(&joined) || (words.len() > 1 && is_secret_name(&words.join("_"))))
        && !IDENTIFIERS.contains(&joined.as_str())
}
