//! JSON as fields, scripts and diffs.
//!
//! Scripts and edits are known by the names of their arguments, so they are found under any tool's name and at any
//! depth. Values stay unparsed, since parsing would drop repeated keys and round numbers.

use std::collections::HashSet;
use std::fmt;
use std::time::{Duration, Instant};

use serde::de::{Deserialize, Deserializer, Error, IgnoredAny, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::{Content, Layout, MAX_FIELDS, Part, diff, field_name, quoted};
use crate::approval::card::formatted;
use crate::base::json::folded;

/// The old and the new text in Claude Code and Gemini CLI, opencode, the MCP filesystem server, and Anthropic's editor.
const EDIT_KEYS: [(&str, &str); 4] = [
    ("old_string", "new_string"),
    ("oldString", "newString"),
    ("oldText", "newText"),
    ("old_str", "new_str"),
];
pub const PATH_KEYS: [&str; 5] = ["file_path", "filePath", "notebook_path", "absolute_path", "path"];
const CONTENT_KEYS: [&str; 3] = ["content", "file_text", "new_source"];
const SCRIPT_KEYS: [&str; 4] = ["command", "commands", "cmd", "script"];
pub const PATCH_START: &str = "*** Begin Patch";

/// What is deeper, or has a longer name, is shown as JSON.
const MAX_DEPTH: usize = 8;
const MAX_NAME: usize = 200;
/// A list of up to this many bytes stays on one line.
const SHORT_LIST: usize = 100;
/// For all the diffs of a call together.
const DIFF_WITHIN: Duration = Duration::from_millis(100);

/// None unless it is a JSON object or list with few enough fields.
pub fn parts(body: &str, title: &str) -> Option<Vec<Part>> {
    let value: &RawValue = serde_json::from_str(body).ok()?;
    let deadline = Instant::now() + DIFF_WITHIN;
    let walk = |members: Members<'_>, title| {
        let mut walk = Walk { layout: Layout::default(), deadline };
        walk.object("", &members, 0);
        walk.layout.finish(title)
    };
    if let Some((arguments, rest)) = mcp_call(value) {
        return Some(walk(arguments, "Arguments")?.into_iter().chain(walk(rest, "MCP message")?).collect());
    }
    if let Some(members) = Members::of(value) {
        return walk(members, title);
    }
    let mut walk = Walk { layout: Layout::default(), deadline };
    walk.list("", "", &items(value)?, 0);
    walk.layout.finish(title)
}

/// The arguments of a `tools/call`, and the other members of the message and of its `params`.
fn mcp_call(message: &RawValue) -> Option<(Members<'_>, Members<'_>)> {
    let mut rest = Members::of(message).filter(Members::is_unambiguous)?;
    rest.text("method").filter(|method| method == "tools/call")?;
    let params = Members::of(rest.take("params")?)?;
    let has_own_arguments = rest.get("arguments").is_some() || rest.get("name").is_some();
    rest.0.splice(0..0, params.0);
    let arguments = (rest.is_unambiguous() && !has_own_arguments).then(|| rest.take("arguments"))??;
    Some((Members::of(arguments)?, rest))
}

struct Walk {
    layout: Layout,
    deadline: Instant,
}

impl Walk {
    fn object(&mut self, path: &str, members: &Members<'_>, depth: usize) {
        let name_of =
            |key: &str| [path, if path.is_empty() { "" } else { "." }, &field_name(key, "_-$@")].concat();
        let texts = |(old, new): &(&'static str, &'static str)| {
            Some((*old, *new, members.text(old)?, members.text(new)?))
        };
        let edit = EDIT_KEYS.iter().find_map(texts).filter(|_| members.is_unambiguous());
        if let Some((old_key, new_key, old, new)) = &edit {
            let name = format!("{} → {}", name_of(old_key), name_of(new_key));
            self.layout.others.push(diff::between(name, old, new, self.deadline));
        }
        let names_file = PATH_KEYS.iter().any(|key| members.get(key).is_some());
        for (key, value) in &members.0 {
            if edit.as_ref().is_none_or(|(old, new, ..)| key != old && key != new) {
                self.value(name_of(key), key, value, names_file, depth);
            }
        }
    }

    fn list(&mut self, path: &str, key: &str, items: &[&RawValue], depth: usize) {
        // As in `["bash", "-lc", SCRIPT]`.
        let is_wrapper = items.len() == 3 && matches!(items[1].get(), r#""-c""# | r#""-lc""#);
        for (at, item) in items.iter().enumerate() {
            let key = if key == "commands" || (is_wrapper && at == 2) { key } else { "" };
            self.value(format!("{path}[{at}]"), key, item, false, depth);
        }
    }

    /// `names_file` says whether there is a file's path beside it.
    fn value(&mut self, name: String, key: &str, value: &RawValue, names_file: bool, depth: usize) {
        if self.layout.is_overfull() {
            return;
        }
        let (raw, may_open) = (value.get(), depth < MAX_DEPTH && name.len() <= MAX_NAME);
        let is_short_list = raw.len() <= SHORT_LIST && !raw.contains(['\\', '{', '\n']);
        if let Ok(text) = serde_json::from_str::<String>(raw) {
            self.text(name, key, text, names_file);
        } else if may_open && let Some(members) = Members::of(value).filter(|members| !members.0.is_empty()) {
            self.object(&name, &members, depth + 1);
        } else if may_open
            && (!is_short_list || SCRIPT_KEYS.contains(&key))
            && let Some(items) = items(value).filter(|items| !items.is_empty())
        {
            self.list(&name, key, &items, depth + 1);
        } else if raw.len() <= SHORT_LIST && !raw.contains('\n') {
            self.layout.fields.push((name, raw.to_owned()));
        } else {
            self.layout.others.push(Part::text("JSON", &name, formatted(raw)));
        }
    }

    fn text(&mut self, name: String, key: &str, text: String, names_file: bool) {
        let script =
            |title: &str, name, text| Part { title: title.into(), name, content: Content::Script { text } };
        let layout = &mut self.layout;
        if text.is_empty() {
            layout.add_text(name, &text);
        } else if text.starts_with(PATCH_START) && !SCRIPT_KEYS.contains(&key) || key == "diff" && names_file
        {
            layout.others.push(diff::patch(name, &text));
        } else if CONTENT_KEYS.contains(&key) && names_file {
            layout.others.push(diff::written(name, &text));
        } else if SCRIPT_KEYS.contains(&key) && (!names_file || text.contains(char::is_whitespace)) {
            layout.scripts.push(script("Script", name, text));
        } else if key == "code" && text.contains(['\n', '(']) {
            layout.scripts.push(script("Code", name, text));
        } else if key == "query" && text.contains('{') {
            layout.scripts.push(script("Query", name, text));
        } else if !text.contains('\n') && serde_json::from_str::<IgnoredAny>(&text).is_ok() {
            // The string "false" must not look like false.
            layout.fields.push((name, quoted(&text)));
        } else {
            layout.add_text(name, &text);
        }
    }
}

/// None for a list that is too long to be laid out.
fn items(list: &RawValue) -> Option<Vec<&RawValue>> {
    let length = serde_json::from_str::<Vec<IgnoredAny>>(list.get()).ok()?.len();
    (length <= MAX_FIELDS).then(|| serde_json::from_str(list.get()).ok())?
}

/// An object's members in their order, repeated keys included.
struct Members<'a>(Vec<(String, &'a RawValue)>);

impl<'a> Members<'a> {
    fn of(object: &'a RawValue) -> Option<Self> {
        serde_json::from_str(object.get()).ok()
    }

    /// Whether no two keys are the same to any parser.
    fn is_unambiguous(&self) -> bool {
        let mut seen = HashSet::new();
        self.0.iter().all(|(key, _)| seen.insert(folded(key)))
    }

    fn get(&self, wanted: &str) -> Option<&'a RawValue> {
        self.0.iter().find(|(key, _)| key == wanted).map(|(_, value)| *value)
    }

    fn text(&self, wanted: &str) -> Option<String> {
        serde_json::from_str(self.get(wanted)?.get()).ok()
    }

    fn take(&mut self, wanted: &str) -> Option<&'a RawValue> {
        let at = self.0.iter().position(|(key, _)| key == wanted)?;
        Some(self.0.remove(at).1)
    }
}

impl<'de> Deserialize<'de> for Members<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Members<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a JSON object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut members: A) -> Result<Self, A::Error> {
        while let Some(member) = members.next_entry()? {
            if self.0.len() >= MAX_FIELDS {
                return Err(A::Error::custom("it has too many keys"));
            }
            self.0.push(member);
        }
        Ok(self)
    }
}
