//! A tool's arguments as they are kept: without secrets, and within a size.

use serde_json::{Map, Value};

use crate::base::redact::{self, STAND_IN_LABEL, is_secret_field, tokens};
use crate::base::text::{byte_size, shorten};

/// They hold a script. They come first, so that no other argument can crowd them out.
const SCRIPT_KEYS: [&str; 3] = ["command", "cmd", "commands"];
const MAX_KEY: usize = 200;
/// No text is cut shorter to make room for others.
const SHORTEST_CUT: usize = 256;
/// How far beyond a cut secrets are looked for, since half of one may not be recognised.
const PAST_THE_CUT: usize = 4096;
/// For a number, or for the quotes, commas and brackets around a value.
const PER_VALUE: usize = 8;

struct Masking<'a> {
    mask_keys: &'a dyn Fn(&str) -> String,
    /// The size at which each text is cut.
    longest: usize,
    room: usize,
    is_cut: bool,
}

/// Takes about `room` bytes as JSON. Also says whether anything was left out. `mask_keys` hides the keys that are known.
pub fn masked(args: &Value, room: usize, mask_keys: &dyn Fn(&str) -> String) -> (Value, bool) {
    let mut sizes = Vec::new();
    let structure = measure(args, &mut sizes);
    let longest = fair_share(sizes, room.saturating_sub(structure)).max(SHORTEST_CUT);
    let mut masking = Masking { mask_keys, longest, room, is_cut: false };
    (masking.value(args, false), masking.is_cut)
}

/// Lists the sizes of the texts, and returns the size of all else.
fn measure(value: &Value, texts: &mut Vec<usize>) -> usize {
    PER_VALUE
        + match value {
            Value::String(text) => {
                texts.push(text.bytes().map(size_in_json).sum());
                0
            }
            Value::Array(items) => items.iter().map(|item| measure(item, texts)).sum(),
            Value::Object(members) => {
                members.iter().map(|(key, item)| key.len() + measure(item, texts)).sum()
            }
            _ => 0,
        }
}

fn size_in_json(byte: u8) -> usize {
    match byte {
        b'"' | b'\\' | b'\n' | b'\r' | b'\t' => 2,
        0..0x20 => 6,
        _ => 1,
    }
}

/// The largest size at which texts can be cut so that all fit. Short ones leave their room to the long ones.
fn fair_share(mut sizes: Vec<usize>, mut room: usize) -> usize {
    sizes.sort_unstable();
    for (done, size) in sizes.iter().enumerate() {
        let share = room / (sizes.len() - done);
        if *size > share {
            return share;
        }
        room -= size;
    }
    usize::MAX
}

impl Masking<'_> {
    fn value(&mut self, value: &Value, is_script: bool) -> Value {
        self.room = self.room.saturating_sub(PER_VALUE);
        match value {
            Value::String(text) => self.text(text, is_script).into(),
            Value::Array(items) => {
                items.iter().map_while(|item| self.has_room().then(|| self.value(item, is_script))).collect()
            }
            Value::Object(members) => self.object(members).into(),
            other => other.clone(),
        }
    }

    fn has_room(&mut self) -> bool {
        self.is_cut |= self.room == 0;
        self.room > 0
    }

    fn object(&mut self, members: &Map<String, Value>) -> Map<String, Value> {
        let is_script = |key: &str| SCRIPT_KEYS.contains(&key);
        let scripts = members.iter().filter(|(key, _)| is_script(key));
        let mut kept = Map::new();
        for (key, value) in scripts.chain(members.iter().filter(|(key, _)| !is_script(key))) {
            if !self.has_room() {
                break;
            }
            let name = without_secrets(&shorten(&(self.mask_keys)(key), MAX_KEY + PAST_THE_CUT));
            let name = shorten(&name, MAX_KEY).into_owned();
            self.room = self.room.saturating_sub(name.bytes().map(size_in_json).sum());
            let value = match value {
                Value::Null | Value::Bool(_) => self.value(value, false),
                _ if is_secret_field(&name) => self.secret(value),
                _ => self.value(value, is_script(key)),
            };
            self.is_cut |= kept.insert(name, value).is_some();
        }
        kept
    }

    /// The label of a stand-in is no secret, and says which key was used.
    fn secret(&mut self, value: &Value) -> Value {
        let text = value.as_str().filter(|text| text.len() <= MAX_KEY).map(self.mask_keys);
        let is_label =
            |text: &String| text.starts_with(STAND_IN_LABEL) && text.find(']') == Some(text.len() - 1);
        self.value(&text.filter(is_label).unwrap_or_else(|| "***".into()).into(), false)
    }

    fn text(&mut self, text: &str, is_script: bool) -> String {
        let (whole, longest) = ((self.mask_keys)(text), self.longest.min(self.room.max(SHORTEST_CUT)));
        let start = &whole[..whole.floor_char_boundary(longest.saturating_add(PAST_THE_CUT))];
        let mut kept = if is_script { script_without_secrets(start) } else { without_secrets(start) };
        let mut size = 0;
        let fitting = kept.bytes().take_while(|byte| {
            size += size_in_json(*byte);
            size <= longest
        });
        let end = kept.floor_char_boundary(fitting.count());
        self.room = self.room.saturating_sub(size);
        let left_out = (kept.len() - end) + (whole.len() - start.len());
        if left_out > 0 {
            self.is_cut = true;
            kept.truncate(end);
            kept += &format!("… [{} left out]", byte_size(left_out));
        }
        kept
    }
}

fn without_secrets(text: &str) -> String {
    redact::text(&tokens::mask(text)).into_owned()
}

/// Each command is masked by itself, so that what looks like a secret in one cannot hide the next.
fn script_without_secrets(script: &str) -> String {
    let (script, mut quote, mut is_escaped) = (tokens::mask(script), None, false);
    let mut ends_command = |c: char| {
        let was_escaped = std::mem::take(&mut is_escaped);
        match (c, quote) {
            ('\n', _) => quote = None,
            _ if was_escaped => return false,
            ('\\', None | Some('"')) => is_escaped = true,
            ('"' | '\'', None) => quote = Some(c),
            _ if quote == Some(c) => quote = None,
            _ => {}
        }
        quote.is_none() && matches!(c, '\n' | ';' | '|' | '&')
    };
    let (mut masked, mut start) = (String::with_capacity(script.len()), 0);
    for (at, c) in script.char_indices().filter(|(_, c)| ends_command(*c)) {
        masked += &redact::text(&script[start..at]);
        masked.push(c);
        start = at + 1;
    }
    masked + &redact::text(&script[start..])
}
