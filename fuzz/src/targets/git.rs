//! Every ref and option that git would act on is one that a rule sees.
//!
//! The input is tried as it is, and as packets: `|` ends one, an empty one is a flush, `~` is a NUL, and `A` and `Z`
//! are object ids.

use tollgate::tool::git::{Arrival, Push, parse};

use super::cuts::chunks;

pub fn check(input: &[u8]) {
    read(input);
    let Ok(text) = str::from_utf8(input) else { return };
    let text = text.replace('~', "\0").replace('A', &"a".repeat(40)).replace('Z', &"0".repeat(40));
    let packets: Vec<_> = text.split('|').collect();
    if packets.iter().any(|packet| packet.len() > 65_000) {
        return;
    }
    let frame = |it: &&str| if it.is_empty() { "0000".into() } else { format!("{:04x}{it}", it.len() + 4) };
    let Some(push) = read(packets.iter().map(frame).collect::<String>().as_bytes()) else { return };

    let (commands, options) = as_git_reads(&packets);
    let seen: Vec<_> = push.updates.iter().map(|it| format!("{} {} {}", it.old, it.new, it.name)).collect();
    assert!(commands.iter().all(|command| seen.contains(command)), "{commands:?} {seen:?}");
    assert_eq!(push.options, options);
    assert_eq!(push.tool_call(String::new(), "").is_some(), !seen.is_empty());
    if let Some(report) = push.rejection("no") {
        let mut rest = &report[..];
        while rest != b"0000" {
            rest = &rest[usize::from_str_radix(str::from_utf8(&rest[..4]).unwrap(), 16).unwrap().max(4)..];
        }
    }
}

/// Reading stops as soon as the commands are there, and no sooner.
fn read(body: &[u8]) -> Option<Push> {
    let (mut arrival, mut end) = (Arrival::default(), 0);
    let whole = parse(body);
    let has_stopped = chunks(body).into_iter().any(|chunk| {
        end += chunk.len();
        arrival.is_enough(&body[..end])
    });
    assert_eq!((has_stopped, &parse(&body[..end])), (whole != Ok(None), &whole));
    whole.ok().flatten()
}

/// The commands and options, as git's `receive-pack` takes them. Its strings end at a NUL.
fn as_git_reads(packets: &[&str]) -> (Vec<String>, Vec<String>) {
    let until_nul = |text: &str| text.split('\0').next().unwrap().to_owned();
    let (mut commands, mut certificate, mut has_options) = (Vec::new(), String::new(), false);
    let mut rest = packets.iter().copied();
    while let Some(packet) = rest.next().filter(|packet| !packet.is_empty()) {
        let line = packet.strip_suffix('\n').unwrap_or(packet);
        let mut features = line.split('\0').nth(1).unwrap_or_default().split([' ', '\t', '\r', '\n']);
        has_options |= features.any(|name| name == "push-options" || name.starts_with("push-options="));
        match until_nul(line) {
            line if line == "push-cert" => {
                certificate.extend(rest.by_ref().map(until_nul).take_while(|line| line != "push-cert-end\n"));
            }
            line => commands.push(line),
        }
    }
    let signed = certificate.split_once("\n\n").unwrap_or_default().1;
    commands.extend(signed.split('\n').map(str::to_owned));
    let is_id = |word: &str| word.len() == 40 && word.bytes().all(|byte| byte.is_ascii_hexdigit());
    commands.retain(|line| line.split(' ').count() > 2 && line.split(' ').take(2).all(is_id));
    let options = rest.take_while(|packet| has_options && !packet.is_empty());
    (commands, options.map(|option| option.trim_end_matches('\n').to_owned()).collect())
}
