//! An entry's span holds that entry and no other, so that replacing the span hides its value.

use tollgate::config::dotenv::parse;
use tollgate::config::environment::Environment;

pub fn check(input: &[u8]) {
    let Ok(text) = str::from_utf8(input) else { return };
    // As a file is read.
    let (text, outer) = (text.replace('\r', "\n"), Environment::from([("OUTER", "set")]));
    let mut end = 0;
    for entry in parse(&text, &outer).entries {
        assert!(end <= entry.span.start);
        end = entry.span.end;
        let written = &text[entry.span];
        let alone = parse(written, &outer);
        let [again] = &alone.entries[..] else { panic!("{written:?} is not one entry") };
        assert_eq!((&again.name, alone.bad_line), (&entry.name, None));
        assert!(again.value == entry.value || written.contains("${"), "{written:?}");
    }

    if !text.contains("${") {
        for quote in ["'", "\""] {
            let escaped = text.replace('\\', r"\\").replace(quote, &format!("\\{quote}"));
            let entries = parse(&format!("A={quote}{escaped}{quote} # note\nB=1"), &outer).entries;
            assert_eq!(entries.iter().map(|entry| &*entry.value).collect::<Vec<_>>(), [&*text, "1"]);
        }
    }
}
