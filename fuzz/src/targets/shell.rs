//! A plain script reads the same once its words are quoted, and a substitution after it is seen.

use tollgate::tool::shell::{Script, quoted};

pub fn check(input: &[u8]) {
    let Ok(text) = str::from_utf8(input) else { return };
    let script = Script::parse(text);
    assert!(script.commands.iter().all(|words| !words.is_empty()));
    assert!(script.is_plain || !script.is_read_only);
    if !script.is_plain {
        return;
    }
    let line = |words: &Vec<String>| words.iter().map(|word| quoted(word)).collect::<Vec<_>>().join(" ");
    let again = Script::parse(&script.commands.iter().map(line).collect::<Vec<_>>().join("\n"));
    assert!(!again.is_plain || again.commands == script.commands, "{again:?}");

    let longer = Script::parse(&format!("{text}\n\necho $(zz)"));
    assert!(!longer.is_plain);
    assert!(longer.is_opaque || longer.commands.iter().any(|words| words == &["zz"]), "{longer:?}");
}
