//! Named values in free text and in forms: no text after a secret unmasks it, and a rule reads a form as a server does.

use std::collections::HashMap;

use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue, Method};
use percent_encoding::percent_decode_str;
use serde_json::json;
use tollgate::audit::arguments::mask::masked;
use tollgate::base::redact::{self, RedactedJson, tokens};
use tollgate::policy::form::{Form, MEDIA_TYPE};

pub fn check(input: &[u8]) {
    let Ok(text) = str::from_utf8(input) else { return };
    masking(text);
    form(text);
}

fn masking(text: &str) {
    const SECRET: &str = "Zq81xWv7Lm40pKd93RtY5";
    if !text.contains(SECRET) {
        for written in ["password=@", "https://a.test/?token=@", "db://kim:@@a.test", "Authorization: @\n"] {
            let given = format!("{} {text}", written.replacen('@', SECRET, 1));
            assert!(!redact::text(&given).contains(SECRET), "{given:?}");
        }
        assert!(!tokens::mask(&format!("{text}\n\nghp_{SECRET} {text}")).contains(SECRET));

        // In the arguments of a tool call, wherever they are cut.
        let script = format!("{text}\n\nexport PASSWORD={SECRET} {text}");
        let arguments =
            json!({"command": script, "note": [format!("password={SECRET} {text}")], "token": [SECRET]});
        let (kept, _) = masked(&arguments, 3 * text.len(), &str::to_owned);
        assert!(!kept.to_string().contains(&SECRET[..8]) || text.contains(&SECRET[..8]), "{kept}");
    }

    // A record takes a shorter way, with the same result.
    let record: [String; 1] = serde_json::from_str(RedactedJson::new(&[text]).unwrap().as_str()).unwrap();
    assert_eq!(record, [redact::text(text)]);
}

fn form(text: &str) {
    let headers = HeaderMap::from_iter([(CONTENT_TYPE, HeaderValue::from_static(MEDIA_TYPE))]);
    let Ok(form) = Form::parse(&Method::POST, &headers, text.as_bytes()) else { return };
    let decoded =
        |part: &str| percent_decode_str(&part.replace('+', " ")).decode_utf8().unwrap().into_owned();
    let fields = text.split('&').filter(|it| !it.is_empty()).map(|it| it.split_once('=').unwrap_or((it, "")));
    assert_eq!(
        form.values(),
        HashMap::from_iter(fields.map(|(name, value)| (decoded(name), decoded(value))))
    );
    assert!(serde_json::from_str::<serde_json::Map<_, _>>(text).is_err());
}
