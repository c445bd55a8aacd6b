//! What Tollgate repeats of an agent's output asks the terminal nothing, and no report of the terminal's types a key.
//!
//! The input is tried as the agent's output, as what the terminal sends, and as the text of a report.

use tollgate::launch::terminal::output::{Modes, finished_length};
use tollgate::launch::terminal::typing::{InputFilter, Key, Keys};

use super::cuts::chunks;

pub fn check(input: &[u8]) {
    output(input);
    typing(input);
}

fn output(input: &[u8]) {
    // Only a sequence or a character is kept back.
    let kept_back = &input[finished_length(input)..];
    assert!(kept_back.first().is_none_or(|first| *first == 0x1b || (*first >= 0xc2 && kept_back.len() < 4)));

    let (mut parser, mut modes) = (vte::Parser::new(), Modes::default());
    chunks(input).into_iter().for_each(|chunk| parser.advance(&mut modes, chunk));
    for command in modes.palette.unwrap_or_default().split_terminator("\x1b\\") {
        let text = command.strip_prefix("\x1b]").unwrap();
        assert!(
            [4, 10, 11, 104, 110, 111].contains(&text.split(';').next().unwrap().parse::<u32>().unwrap())
        );
        assert!(!text.contains(|c: char| c == '?' || c.is_control()), "{text:?}");
    }
    let margins = modes.margins.replace(|c: char| c.is_ascii_digit() || ";:".contains(c), "");
    assert!(["", "\x1b[r"].contains(&&*margins), "{margins:?}");
}

fn typing(input: &[u8]) {
    let keys = |bytes: &[u8]| {
        let mut keys = Keys::default();
        chunks(bytes).into_iter().for_each(|chunk| keys.feed(chunk));
        Vec::from_iter(std::iter::from_fn(|| keys.pop()))
    };
    assert!(!keys(input).iter().any(|key| matches!(key, Key::Text(c) if c.is_control())));

    // A terminal leaves out of a report what would end it or interrupt it.
    let text =
        Vec::from_iter(input.iter().copied().filter(|byte| !b"\x03\x04\x07\x1a\x1b\x1c".contains(byte)));
    for start in [b"\x1b]", b"\x1bP", b"\x1b_"] {
        assert_eq!(keys(&[&start[..], &text, b"\x1b\\n"].concat()), [Key::Text('n')]);
    }

    let mut filter = InputFilter::default();
    let passed = chunks(input).into_iter().flat_map(|chunk| filter.split(chunk, false, false).for_agent);
    assert_eq!(Vec::from_iter(passed), input);
}
