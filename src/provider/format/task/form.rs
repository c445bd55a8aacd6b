//! Images and audio are uploaded as a multipart form. Its fields are put into JSON, so that they are read, and
//! refused if they are ambiguous, in the same way as those of any other call.

use bytes::Bytes;
use futures_util::{FutureExt, stream};
use http::HeaderMap;
use http::header::CONTENT_TYPE;
use serde_json::Value;

use super::Task;
use crate::provider::demand::shown;
use crate::provider::format::Format;
use crate::provider::json::{Parsed, looks_like};

/// Those that the cost depends on.
const FIELDS: &[&str] = &["model", "n", "quality", "partial_images", "output_format", "response_format"];
const MAX_PARTS: usize = 256;
const MAX_FIELD_BYTES: usize = 2048;

/// None if the body is not a form. The JSON also has the number of `files`, and the `bytes` of the whole form.
pub fn form_as_json(format: Format, headers: &HeaderMap, body: &Bytes) -> Parsed<Option<String>> {
    let Format::Task(task @ (Task::Images | Task::Transcription)) = format else { return Ok(None) };
    let mut kinds = headers.get_all(CONTENT_TYPE).iter();
    let only_kind = kinds.next().filter(|_| kinds.next().is_none()).and_then(|kind| kind.to_str().ok());
    match only_kind.and_then(|kind| multer::parse_boundary(kind).ok()) {
        // The whole body is at hand, so nothing has to be waited for.
        Some(boundary) => {
            read(body, boundary).now_or_never().unwrap_or(Err("the form is cut short".into())).map(Some)
        }
        None if task == Task::Transcription => Err("audio must be sent as multipart/form-data".into()),
        None => Ok(None),
    }
}

async fn read(body: &Bytes, boundary: String) -> Parsed<String> {
    let unreadable = |error: multer::Error| format!("the form cannot be read: {error}");
    let mut form = multer::Multipart::new(stream::iter([Ok::<_, multer::Error>(body.clone())]), boundary);
    let (mut members, mut files) = (Vec::new(), 0);
    for _ in 0..=MAX_PARTS {
        let Some(part) = form.next_field().await.map_err(unreadable)? else {
            members.push(format!(r#""files":{files},"bytes":{}"#, body.len()));
            return Ok(format!("{{{}}}", members.join(",")));
        };
        let name = part.name().ok_or("a part of the form has no name")?.to_owned();
        if name.to_ascii_lowercase().contains("url") || name.contains("file_id") {
            return Err(format!("`{}` names media of unknown size; upload it instead", shown(&name)));
        }
        files += usize::from(part.file_name().is_some());
        if FIELDS.iter().any(|field| looks_like(&name, field)) {
            let value = part.bytes().await.map_err(unreadable)?;
            let text = str::from_utf8(&value).ok().filter(|text| text.len() <= MAX_FIELD_BYTES);
            let text = text.ok_or_else(|| format!("`{}` must be short text", shown(&name)))?;
            let value = text.parse::<u32>().map_or_else(|_| Value::from(text), Value::from);
            members.push(format!("{}:{value}", Value::from(name)));
        }
    }
    Err(format!("the form has more than {MAX_PARTS} parts"))
}
