//! Forms as fields. Only one in the usual shape is laid out: a lenient parser would skip bytes that are sent.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use memchr::memmem;
use percent_encoding::percent_decode_str;

use super::{Layout, MAX_FIELDS, Part, field_name};
use crate::approval::HeldRequest;

const IN_NAMES: &str = "_-.[]$";

/// None if a field is not UTF-8.
pub fn url_encoded(form: &str, title: &str) -> Option<Vec<Part>> {
    let decode =
        |text: &str| percent_decode_str(&text.replace('+', " ")).decode_utf8().ok().map(String::from);
    let mut layout = Layout::default();
    for field in form.split('&').filter(|field| !field.is_empty()).take(MAX_FIELDS + 1) {
        let (name, value) = field.split_once('=').unwrap_or((field, ""));
        layout.add_text(field_name(&decode(name)?, IN_NAMES), &decode(value)?);
    }
    layout.finish(title)
}

pub fn multipart(request: &HeldRequest, content_type: &str) -> Option<Vec<Part>> {
    let boundary = multer::parse_boundary(content_type).ok()?;
    let decoded = request.body_is_base64.then(|| BASE64_STANDARD.decode(&request.body)).transpose().ok()?;
    let body = decoded.as_deref().unwrap_or(request.body.as_bytes());
    let mut rest =
        body.strip_suffix(b"\r\n").unwrap_or(body).strip_prefix(format!("--{boundary}").as_bytes())?;
    let mut layout = Layout::default();
    while rest != b"--" && !layout.is_overfull() {
        let (part, after) = split_once(rest.strip_prefix(b"\r\n")?, &format!("\r\n--{boundary}"))?;
        let (head, content) = split_once(part, "\r\n\r\n")?;
        add_part(&mut layout, std::str::from_utf8(head).ok()?, content);
        rest = after;
    }
    layout.finish("Form")
}

/// Whatever its head says beyond its name, such as a file's name and type, is a field too.
fn add_part(layout: &mut Layout, head: &str, content: &[u8]) {
    let named = head.strip_prefix("Content-Disposition: form-data; name=\"");
    let (name, more) = named.and_then(|rest| rest.split_once('"')).unwrap_or(("", head));
    let name = field_name(name, IN_NAMES);
    if !more.is_empty() {
        layout.add_text(format!("{name} (about)"), more.replace("\r\n", "; ").trim_start_matches("; "));
    }
    match std::str::from_utf8(content) {
        Ok(text) => layout.add_text(name, text),
        Err(_) => {
            let text = BASE64_STANDARD.encode(content);
            layout.others.push(Part::text("File (binary, shown in base64)", &name, text));
        }
    }
}

fn split_once<'a>(bytes: &'a [u8], separator: &str) -> Option<(&'a [u8], &'a [u8])> {
    let (before, rest) = bytes.split_at_checked(memmem::find(bytes, separator.as_bytes())?)?;
    Some((before, rest.get(separator.len()..)?))
}
