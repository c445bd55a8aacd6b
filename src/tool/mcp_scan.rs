//! Spotting an MCP message in a body while it streams, in constant memory.
//!
//! serde_json cannot be fed in pieces, and would stop at a flaw that a server's parser lets pass. So this follows only
//! strings and nesting, and reads only the keys of each message and the value of `method`.

use super::mcp::METHODS;
use crate::base::json::folded;

/// Of a key or a method. The longest that matters fits even if each character is escaped.
const MAX_WORD: usize = 192;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Finding {
    Undecided,
    /// A message has `jsonrpc` and one of the wanted methods. This is known before the message ends.
    Mcp,
    /// The body is not JSON, or its first value has ended.
    Other,
}

pub struct Scanner {
    wanted: &'static [&'static str],
    finding: Finding,
    encoding: Option<Encoding>,
    /// The first four bytes until the encoding is known, and then the current code unit.
    unit: Vec<u8>,
    depth: usize,
    /// 1 for a single message and 2 in a batch; 0 before the first bracket.
    message_depth: usize,
    is_in_string: bool,
    is_escaped: bool,
    /// The latest string directly in a message, as it is written.
    word: Vec<u8>,
    is_at_method: bool,
    has_version: bool,
    has_method: bool,
}

/// Python and Express also read JSON in UTF-16 and UTF-32.
#[derive(Clone, Copy)]
struct Encoding {
    width: usize,
    is_big_endian: bool,
}

impl Encoding {
    /// As in RFC 4627, section 3, and with byte order marks.
    fn of(start: &[u8]) -> Self {
        let (width, is_big_endian) = match start {
            [0, 0, ..] => (4, true),
            [_, 0, 0, 0] | [0xff, 0xfe, 0, 0] => (4, false),
            [0, ..] | [0xfe, 0xff, ..] => (2, true),
            [_, 0, ..] | [0xff, 0xfe, ..] => (2, false),
            _ => (1, false),
        };
        Self { width, is_big_endian }
    }

    /// A byte order mark becomes a space, and any other character outside ASCII a byte that means nothing.
    fn narrow(self, unit: &[u8]) -> u8 {
        let add = |code: u32, byte: &u8| code << 8 | u32::from(*byte);
        match if self.is_big_endian { unit.iter().fold(0, add) } else { unit.iter().rev().fold(0, add) } {
            0xfeff => b' ',
            code => code.min(0x80) as u8,
        }
    }
}

impl Scanner {
    pub fn for_any_method() -> Self {
        Self::new(&METHODS)
    }

    pub fn for_tool_calls() -> Self {
        Self::new(&["tools/call"])
    }

    fn new(wanted: &'static [&'static str]) -> Self {
        Self {
            wanted,
            finding: Finding::Undecided,
            encoding: None,
            unit: Vec::new(),
            depth: 0,
            message_depth: 0,
            is_in_string: false,
            is_escaped: false,
            word: Vec::new(),
            is_at_method: false,
            has_version: false,
            has_method: false,
        }
    }

    /// Whether a body with this start could be a JSON object or array.
    pub fn may_be_json(start: &[u8]) -> bool {
        start.first().is_none_or(|byte| b"{[ \t\r\n\0\xef\xfe\xff".contains(byte))
    }

    pub fn finding(&self) -> Finding {
        self.finding
    }

    pub fn push(&mut self, mut bytes: &[u8]) {
        let encoding = match self.encoding {
            Some(encoding) => encoding,
            None => {
                let (start, rest) = bytes.split_at(bytes.len().min(4 - self.unit.len()));
                self.unit.extend_from_slice(start);
                let Ok(start) = <[u8; 4]>::try_from(&self.unit[..]) else { return };
                let encoding = *self.encoding.insert(Encoding::of(&start));
                self.unit.clear();
                self.push(start.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&start));
                bytes = rest;
                encoding
            }
        };
        while self.finding == Finding::Undecided {
            if encoding.width == 1 && self.is_in_string && !self.is_escaped {
                let (plain, rest) =
                    bytes.split_at(memchr::memchr2(b'"', b'\\', bytes).unwrap_or(bytes.len()));
                self.keep(plain);
                bytes = rest;
            }
            let Some((&byte, rest)) = bytes.split_first() else { return };
            bytes = rest;
            if encoding.width == 1 {
                self.step(byte);
                continue;
            }
            self.unit.push(byte);
            if self.unit.len() == encoding.width {
                self.step(encoding.narrow(&self.unit));
                self.unit.clear();
            }
        }
    }

    fn step(&mut self, byte: u8) {
        if self.is_in_string {
            return self.step_in_string(byte);
        }
        let is_in_message = self.depth == self.message_depth;
        match byte {
            b' ' | b'\t' | b'\r' | b'\n' => {}
            b'{' | b'[' => {
                if self.depth == 0 {
                    self.message_depth = if byte == b'{' { 1 } else { 2 };
                }
                self.depth += 1;
                if self.depth == self.message_depth {
                    (self.is_at_method, self.has_version, self.has_method) = Default::default();
                }
            }
            _ if self.depth == 0 => self.finding = Finding::Other,
            b'}' | b']' if self.depth == 1 => self.finding = Finding::Other,
            b'}' | b']' => self.depth -= 1,
            b'"' => {
                self.is_in_string = true;
                self.word.clear();
            }
            b':' if is_in_message => {
                self.is_at_method = self.is_key("method");
                self.has_version |= self.is_key("jsonrpc");
                self.conclude();
            }
            b',' if is_in_message => self.is_at_method = false,
            _ => {}
        }
    }

    fn step_in_string(&mut self, byte: u8) {
        if byte != b'"' || self.is_escaped {
            self.is_escaped = byte == b'\\' && !self.is_escaped;
            return self.keep(&[byte]);
        }
        self.is_in_string = false;
        if self.is_at_method && self.depth == self.message_depth {
            let method = self.unescaped();
            self.has_method |= self.wanted.iter().any(|wanted| method.starts_with(wanted));
            self.conclude();
        }
    }

    fn keep(&mut self, bytes: &[u8]) {
        if self.depth == self.message_depth {
            self.word.extend_from_slice(&bytes[..bytes.len().min(MAX_WORD - self.word.len())]);
        }
    }

    fn conclude(&mut self) {
        if self.has_version && self.has_method {
            self.finding = Finding::Mcp;
        }
    }

    fn is_key(&self, name: &str) -> bool {
        if self.word.is_ascii() && !self.word.contains(&b'\\') {
            return self.word.eq_ignore_ascii_case(name.as_bytes());
        }
        folded(&self.unescaped()) == name
    }

    /// The word may have been cut in the middle of an escape, which has up to twelve bytes.
    fn unescaped(&self) -> String {
        let read =
            |end| serde_json::from_str(&format!("\"{}\"", String::from_utf8_lossy(&self.word[..end]))).ok();
        (0..=self.word.len()).rev().take(12).find_map(read).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The finding, and how many bytes it took. It must not depend on how the body is cut.
    fn scan(body: &[u8]) -> (Finding, usize) {
        let (mut whole, mut by_byte) = (Scanner::for_tool_calls(), Scanner::for_tool_calls());
        whole.push(body);
        let undecided = body.iter().take_while(|byte| {
            by_byte.push(&[**byte]);
            by_byte.finding() == Finding::Undecided
        });
        let taken = undecided.count() + 1;
        assert_eq!(whole.finding(), by_byte.finding());
        (whole.finding(), taken)
    }

    #[test]
    fn a_call_is_found_before_its_last_byte_in_each_encoding() {
        for text in [
            r#"{"jsonrpc":"2.0","method":"tools/call"}"#,
            r#" {"params":{"a":"}\"\\","b":[{"method":"x"}],"c":"∢"},"method" : "tools\/call","JSONRPC":NaN}"#,
            r#"[1,{"jsonrpc":"2.0","method":"ping"},{"\u006dethod":"\u0074ools/call","jsonrpc":"2.0"}]"#,
            "\u{feff}{\"jsonrpc\":\"2.0\",\"method\":\"tools/call\",\"method\":\"ping\"}",
        ] {
            for body in [
                text.as_bytes().to_vec(),
                text.encode_utf16().flat_map(u16::to_le_bytes).collect(),
                text.encode_utf16().flat_map(u16::to_be_bytes).collect(),
                text.chars().flat_map(|c| u32::from(c).to_le_bytes()).collect(),
                text.chars().flat_map(|c| u32::from(c).to_be_bytes()).collect(),
            ] {
                let (finding, taken) = scan(&body);
                assert!(finding == Finding::Mcp && taken < body.len(), "{text}: {finding:?} after {taken}");
            }
        }
    }

    #[test]
    fn other_uploads_are_left_alone() {
        for text in [
            r#"{"jsonrpc":"2.0","method":"eth_call","params":["tools/call"]}"#,
            r#"{"log":{"jsonrpc":"2.0","method":"tools/call"}}"#,
            r#"[{"jsonrpc":"2.0"},{"method":"tools/call"}]"#,
            r#"{"a":1} {"jsonrpc":"2.0","method":"tools/call"}"#,
            r#"text {"jsonrpc":"2.0","method":"tools/call"}"#,
            "\0\0\0\0\0",
        ] {
            assert_eq!(scan(text.as_bytes()).0, Finding::Other, "{text}");
        }
    }
}
