//! Marking an index changes nothing else in it, and git's filter gives back each file whole.
//!
//! The input is tried as an index without its checksum, as what git sends to the filter, and as a file's content.

use std::path::{Component, Path};

use tollgate::sandbox::git::filter_protocol::serve;
use tollgate::sandbox::git::index::{Flag, Parsed};

pub fn check(input: &[u8]) {
    for id_length in [20, 32] {
        index([input, &vec![0; id_length]].concat());
    }
    filter(input);
}

fn index(bytes: Vec<u8>) {
    let chosen = ["a", ".vscode", ".envrc"].map(Path::new);
    let Some(before) = Parsed::new(bytes, &chosen) else { return };
    for entry in &before.entries {
        assert!(chosen.iter().any(|start| entry.path.starts_with(start)));
        assert!(
            entry.path.components().all(|part| matches!(part, Component::Normal(name) if name != ".git"))
        );
    }
    let kept = |parsed: &Parsed| {
        let entries = parsed.entries.iter();
        Vec::from_iter(entries.map(|it| (it.path.clone(), it.id.clone(), it.has_conflict, it.is_executable)))
    };
    for flag in [Some(Flag::SkipWorktree), Some(Flag::AssumeUnchanged), None] {
        // Every second one, so that some are copied as they are.
        let mut wanted = Vec::from_iter(before.entries.iter().map(|entry| entry.memory));
        for memory in wanted.iter_mut().step_by(2) {
            *memory = flag.map_or(memory.forgotten(), |flag| memory.held(flag));
        }
        let changes = Vec::from_iter(before.entries.iter().zip(wanted.clone()).step_by(2));
        let Some(mut written) = before.changed(&changes) else { return };

        let after = Parsed::new(written.clone(), &chosen).unwrap();
        assert_eq!(kept(&after), kept(&before));
        assert_eq!(Vec::from_iter(after.entries.iter().map(|entry| entry.memory)), wanted);
        assert_eq!(after.changed(&[]).as_ref(), Some(&written));
        *written.last_mut().unwrap() ^= 1;
        assert_eq!(Parsed::new(written, &chosen).unwrap().changed(&[]), None);
    }
}

fn filter(input: &[u8]) {
    let mut answer = Vec::new();
    serve((input, &mut answer), |_, _, content| Some(content)).ok();
    lists(&answer);

    // Long enough for more than one packet.
    let content = input.repeat(40);
    let mut request = b"000000000013command=smudge\n000fpathname=a\n0000".to_vec();
    for packet in content.chunks(60_000) {
        request.extend(format!("{:04x}", packet.len() + 4).bytes().chain(packet.iter().copied()));
    }
    request.extend(b"0000");
    answer.clear();
    serve((&request[..], &mut answer), |_, path, content| (path == "a").then_some(content)).unwrap();
    assert_eq!(lists(&answer)[2..], [b"status=success\n".to_vec(), content, Vec::new()]);
}

/// What lies between the flushes, as git reads it.
fn lists(mut rest: &[u8]) -> Vec<Vec<u8>> {
    let (mut lists, mut open) = (Vec::new(), Vec::new());
    while !rest.is_empty() {
        let length = usize::from_str_radix(str::from_utf8(&rest[..4]).unwrap(), 16).unwrap();
        assert!(length == 0 || (5..=65_520).contains(&length));
        match length {
            0 => lists.push(std::mem::take(&mut open)),
            _ => open.extend(&rest[4..length]),
        }
        rest = &rest[length.max(4)..];
    }
    assert!(open.is_empty());
    lists
}
