//! The commands at the start of a git push (gitprotocol-pack).

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::call::{ToolCall, ToolSource};

/// Room for a mirror push of about 30,000 refs.
pub const MAX_COMMANDS: usize = 4 << 20;
pub const SERVICE: &str = "git-receive-pack";
/// Stands for the flush packet, which is the only empty one.
const FLUSH: &str = "";
/// The capabilities that change how a push is read or answered.
const CAPABILITIES: [&str; 4] = ["push-options", "report-status", "report-status-v2", "side-band-64k"];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Push {
    pub updates: Vec<Update>,
    pub options: Vec<String>,
    capabilities: BTreeSet<&'static str>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Update {
    pub old: String,
    pub new: String,
    pub name: String,
}

/// The repository that a push to this decoded path goes to, without the endings that git takes for the same one.
pub fn repository(path: &str) -> Option<&str> {
    let mut name = path.trim_end_matches('/').strip_suffix(SERVICE)?.strip_suffix('/')?;
    while let Some(shorter) = name.strip_suffix(".git").or(name.strip_suffix('/')) {
        name = shorter;
    }
    Some(name.trim_start_matches('/'))
}

/// Follows a body as it grows, so that it is parsed at each flush and not at each chunk.
#[derive(Default)]
pub struct Arrival {
    passed: usize,
}

impl Arrival {
    /// Whether enough has arrived: more of the body would not change the result of [`parse`].
    pub fn is_enough(&mut self, start: &[u8]) -> bool {
        if start.len() >= MAX_COMMANDS {
            return true;
        }
        let mut rest = start.get(self.passed..).unwrap_or_default();
        loop {
            match packet(&mut rest) {
                Err(_) => return true,
                Ok(None) => return false,
                Ok(Some(FLUSH)) if parse(start) != Ok(None) => return true,
                Ok(Some(_)) => self.passed = start.len() - rest.len(),
            }
        }
    }
}

/// None until all the commands have arrived, and if they do not end within [`MAX_COMMANDS`].
pub fn parse(bytes: &[u8]) -> Result<Option<Push>, String> {
    Ok(split(bytes)?.map(|(push, _)| push))
}

/// As [`parse`], with the start of the pack.
pub fn split(bytes: &[u8]) -> Result<Option<(Push, &[u8])>, String> {
    let mut bytes = bytes.get(..MAX_COMMANDS).unwrap_or(bytes);
    let Some(packets) = section(&mut bytes)? else { return Ok(None) };
    let (mut push, mut certificate) = (Push::default(), None::<String>);
    let mut is_signed = false;
    for packet in packets {
        // A signed push has its commands inside the certificate, whose lines may be split over packets.
        if let Some(text) = &mut certificate {
            if packet == "push-cert-end\n" {
                push.updates.extend(text.split(['\n', '\0']).filter_map(Update::parse));
                certificate = None;
            } else if packet.contains('\0') {
                return Err("its certificate holds a NUL".into());
            } else {
                *text += packet;
            }
            continue;
        }
        let line = packet.strip_suffix('\n').unwrap_or(packet);
        let (line, capabilities) = line.split_once('\0').unwrap_or((line, ""));
        push.capabilities.extend(known_capabilities(capabilities));
        if line == "push-cert" {
            // git joins them into one, so a command could begin in the first and end in the second.
            if std::mem::replace(&mut is_signed, true) {
                return Err("it has more than one certificate".into());
            }
            certificate = Some(String::new());
        } else if !line.starts_with("shallow ") {
            push.updates.push(Update::parse(line).ok_or("one of its commands is not `old new ref`")?);
        }
    }
    if certificate.is_some() {
        return Err("its certificate has no end".into());
    }
    if push.can("push-options") {
        let Some(options) = section(&mut bytes)? else { return Ok(None) };
        push.options = options.into_iter().map(|option| option.trim_end_matches('\n').to_owned()).collect();
    }
    Ok(Some((push, bytes)))
}

/// As git reads the list: it ends at a NUL, and a name counts whatever value follows it.
fn known_capabilities(list: &str) -> impl Iterator<Item = &'static str> {
    let words = list.split('\0').next().unwrap_or_default().split([' ', '\t', '\r', '\n']);
    words.filter_map(|word| CAPABILITIES.into_iter().find(|known| word.split('=').next() == Some(known)))
}

/// The packets up to the next flush.
fn section<'a>(bytes: &mut &'a [u8]) -> Result<Option<Vec<&'a str>>, String> {
    let mut packets = Vec::new();
    loop {
        match packet(bytes)? {
            None => return Ok(None),
            Some(FLUSH) => return Ok(Some(packets)),
            Some(packet) => packets.push(packet),
        }
    }
}

/// Takes the next packet off `bytes`, if all of it is there.
fn packet<'a>(bytes: &mut &'a [u8]) -> Result<Option<&'a str>, String> {
    let Some((length, rest)) = bytes.split_first_chunk::<4>() else { return Ok(None) };
    let mut number = [0; 2];
    hex::decode_to_slice(length, &mut number).map_err(|_| "it is not made of git packets")?;
    let length = match usize::from(u16::from_be_bytes(number)) {
        0 => 0,
        1..=4 => return Err("it has a packet that a push cannot have".into()),
        length => length - 4,
    };
    let Some((packet, rest)) = rest.split_at_checked(length) else { return Ok(None) };
    *bytes = rest;
    Ok(Some(std::str::from_utf8(packet).map_err(|_| "one of its commands is not UTF-8")?))
}

impl Update {
    fn parse(line: &str) -> Option<Self> {
        let is_id =
            |word: &&str| matches!(word.len(), 40 | 64) && word.bytes().all(|byte| byte.is_ascii_hexdigit());
        let mut words = line.splitn(3, ' ');
        let (old, new) = (words.next().filter(is_id)?, words.next().filter(is_id)?);
        Some(Self { old: old.into(), new: new.into(), name: words.next()?.into() })
    }

    pub fn creates(&self) -> bool {
        self.old.bytes().all(|digit| digit == b'0')
    }

    pub fn deletes(&self) -> bool {
        self.new.bytes().all(|digit| digit == b'0')
    }
}

impl Push {
    fn can(&self, capability: &str) -> bool {
        self.capabilities.contains(capability)
    }

    /// About the memory that it and its tool call take.
    pub fn parsed_size(&self) -> usize {
        let names = self.updates.iter().map(|update| &update.name);
        names.chain(&self.options).map(|text| (2 << 10) + 4 * text.len()).sum()
    }

    /// None for the empty request with which git probes before a large push.
    pub fn tool_call(&self, server: String, repository: &str) -> Option<ToolCall> {
        self.updates.first()?;
        let names = |wanted: fn(&Update) -> bool| -> Vec<&str> {
            self.updates.iter().filter(|update| wanted(update)).map(|update| update.name.as_str()).collect()
        };
        let updates: Value =
            self.updates.iter().map(|one| json!({"ref": one.name, "old": one.old, "new": one.new})).collect();
        let args = json!({
            "repository": repository,
            "refs": names(|_| true),
            "created": names(Update::creates),
            "deleted": names(Update::deletes),
            "updates": updates,
            "options": self.options,
        });
        Some(ToolCall::new("git.push", ToolSource::Http, server, args))
    }

    /// A report that rejects every ref. git shows this to the user, unlike an HTTP error. None if it asked for no
    /// report.
    pub fn rejection(&self, why: &str) -> Option<Vec<u8>> {
        let packet = |content: &[u8]| [format!("{:04x}", content.len() + 4).as_bytes(), content].concat();
        if self.updates.is_empty() || !(self.can("report-status") || self.can("report-status-v2")) {
            return None;
        }
        let mut report = packet(b"unpack ok\n");
        for update in &self.updates {
            let line = format!("ng {} {why}", update.name);
            report.extend(packet(format!("{}\n", crate::base::text::shorten(&line, 8000)).as_bytes()));
        }
        report.extend(b"0000");
        if !self.can("side-band-64k") {
            return Some(report);
        }
        Some(report.chunks(60_000).flat_map(|part| packet(&[&[1], part].concat())).chain(*b"0000").collect())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn packets(lines: &[&str]) -> Vec<u8> {
        let packet = |line: &&str| {
            if line.is_empty() { "0000".into() } else { format!("{:04x}{line}", line.len() + 4) }
        };
        lines.iter().map(packet).collect::<String>().into_bytes()
    }

    #[test]
    fn reads_creations_deletions_and_options_and_waits_for_all_of_them() {
        let (none, some) = ("0".repeat(40), "a".repeat(40));
        let first = format!("{none} {some} refs/heads/new\0 report-status push-options");
        let body = packets(&[
            &format!("shallow {some}"),
            &first,
            &format!("{some} {none} refs/tags/v1\n"),
            "",
            "ci.skip",
            "",
        ]);
        assert!((0..body.len()).all(|cut| parse(&body[..cut]) == Ok(None)));
        let args = parse(&body)
            .unwrap()
            .unwrap()
            .tool_call(String::new(), repository("/acme/site.git/git-receive-pack").unwrap())
            .unwrap()
            .args;
        assert_eq!(args["repository"], "acme/site");
        assert_eq!(args["refs"], json!(["refs/heads/new", "refs/tags/v1"]));
        assert_eq!(
            (&args["created"], &args["deleted"]),
            (&json!(["refs/heads/new"]), &json!(["refs/tags/v1"]))
        );
        assert_eq!(args["options"], json!(["ci.skip"]));
    }

    #[test]
    fn finds_a_command_that_a_certificate_splits_over_packets() {
        let id = "a".repeat(40);
        let body = packets(&[
            "push-cert\0 x",
            "version 0.1\n\n",
            &format!("{id} {id} refs/heads/ma"),
            "in\n",
            "push-cert-end\n",
            "",
        ]);
        assert_eq!(parse(&body).unwrap().unwrap().updates[0].name, "refs/heads/main");
    }

    #[test]
    fn options_are_read_whenever_git_reads_them() {
        let id = "a".repeat(40);
        let options = |list: &str| {
            parse(&packets(&[&format!("{id} {id} r\0{list}"), "", "merge", ""])).unwrap().unwrap().options
        };
        for list in ["push-options=1", "push-options\0x", "x\tpush-options"] {
            assert_eq!(options(list), ["merge"], "{list:?}");
        }
        for list in ["push-options2", "x\0 push-options", "x\u{a0}push-options"] {
            assert!(options(list).is_empty(), "{list:?}");
        }
    }

    #[test]
    fn a_trickle_of_false_flushes_is_followed_to_the_true_one() {
        let id = "a".repeat(40);
        let first = format!("{id} {id} r\0push-options");
        let body = packets(&[&[&first, ""][..], &["0000"; 100_000], &[""]].concat());
        let mut arrival = Arrival::default();
        assert_eq!((0..=body.len()).find(|&end| arrival.is_enough(&body[..end])), Some(body.len()));
    }

    #[test]
    fn commands_past_the_limit_are_not_read() {
        let line = format!("shallow {}", "a".repeat(60_000));
        let body = packets(&[vec![line.as_str(); MAX_COMMANDS / 60_000 + 1], vec![""]].concat());
        assert!(Arrival::default().is_enough(&body[..MAX_COMMANDS]));
        assert_eq!(parse(&body), Ok(None));
    }

    proptest! {
        #![proptest_config(crate::seeded(256))]
        #[test]
        fn no_command_is_passed_over(lines in prop::collection::vec("(a{40} b{40} r|shallow |[ab \n\u{0}]{1,4})[a-c]{0,3}", 0..5)) {
            let body = packets(&lines.iter().map(String::as_str).chain([""]).collect::<Vec<_>>());
            if let Ok(push) = parse(&body) {
                prop_assert_eq!(push.unwrap().updates.len(), lines.iter().filter(|line| !line.starts_with("shallow ")).count());
            }
        }
    }
}
