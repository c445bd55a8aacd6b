//! Images and audio are uploaded as a multipart form. Its fields are put into JSON, so that they are read, and
//! refused if they are ambiguous, in the same way as those of any other call.

use bytes::Bytes;
use futures_util::{FutureExt, stream};
use http::HeaderMap;
use http::header::CONTENT_TYPE;
use serde_json::Value;

use super::{Task, duration};
use crate::provider::demand::shown;
use crate::provider::format::Format;
use crate::provider::json::{Parsed, looks_like};

/// Those that the cost depends on.
const FIELDS: &[&str] = &["model", "n", "quality", "size", "partial_images", "output_format"];
const MAX_PARTS: usize = 256;
const MAX_FIELD_BYTES: usize = 2048;

/// None if the body is not a form. The JSON also has the number of `files`, the `text_bytes` of the other parts, the
/// most `seconds` of audio, if that is known, and `is_chunked` if the provider is to cut the audio into blocks.
pub fn form_as_json(format: Format, headers: &HeaderMap, body: &Bytes) -> Parsed<Option<String>> {
    let Format::Task(task @ (Task::Images | Task::Transcription)) = format else { return Ok(None) };
    match boundary(headers) {
        // The whole body is at hand, so nothing has to be waited for.
        Some(boundary) => {
            read(task, body, boundary).now_or_never().unwrap_or(Err("the form is cut short".into())).map(Some)
        }
        None if task == Task::Transcription => Err("audio must be sent as multipart/form-data".into()),
        None => Ok(None),
    }
}

/// The file of an upload whose purpose is a batch. None if the form could be read in another way.
pub fn batch_input(headers: &HeaderMap, body: &Bytes) -> Option<Bytes> {
    let mut form = parts(body, boundary(headers)?);
    let (mut purpose, mut file) = (None, None);
    for _ in 0..=MAX_PARTS {
        let Some(part) = form.next_field().now_or_never()?.ok()? else {
            return file.filter(|_| purpose.is_some_and(|purpose| purpose == "batch"));
        };
        let slot = match part.name()? {
            "purpose" => &mut purpose,
            name if name.starts_with("expires_after") => continue,
            "file" => &mut file,
            _ => return None,
        };
        if slot.replace(part.bytes().now_or_never()?.ok()?).is_some() {
            return None;
        }
    }
    None
}

fn boundary(headers: &HeaderMap) -> Option<String> {
    let mut kinds = headers.get_all(CONTENT_TYPE).iter();
    let only_kind = kinds.next().filter(|_| kinds.next().is_none())?;
    multer::parse_boundary(only_kind.to_str().ok()?).ok()
}

fn parts(body: &Bytes, boundary: String) -> multer::Multipart<'static> {
    multer::Multipart::new(stream::iter([Ok::<_, multer::Error>(body.clone())]), boundary)
}

async fn read(task: Task, body: &Bytes, boundary: String) -> Parsed<String> {
    let unreadable = |error: multer::Error| format!("the form cannot be read: {error}");
    let mut form = parts(body, boundary);
    let (mut members, mut files, mut text_bytes, mut seconds) = (Vec::new(), 0, 0, Some(0.0_f64));
    let mut is_chunked = false;
    for _ in 0..=MAX_PARTS {
        let Some(part) = form.next_field().await.map_err(unreadable)? else {
            members.push(format!(r#""files":{files},"text_bytes":{text_bytes}"#));
            members.extend(is_chunked.then(|| r#""is_chunked":true"#.to_owned()));
            // A decoder may add a few frames of its own.
            let seconds = seconds.map(|seconds| (seconds + 0.5).ceil().min(i32::MAX.into()));
            members.extend(seconds.map(|seconds| format!(r#""seconds":{seconds}"#)));
            return Ok(format!("{{{}}}", members.join(",")));
        };
        let name = part.name().ok_or("a part of the form has no name")?.to_owned();
        if name.to_ascii_lowercase().contains("url") || name.contains("file_id") {
            return Err(format!("`{}` names media of unknown size; upload it instead", shown(&name)));
        }
        let field = name.split('[').next().unwrap_or_default();
        is_chunked |= name.to_ascii_lowercase().contains("chunking");
        let is_file = part.file_name().is_some()
            || ["file", "image", "mask"].iter().any(|file| looks_like(field, file));
        let is_encoded = part.headers().contains_key("content-transfer-encoding");
        let value = part.bytes().await.map_err(unreadable)?;
        if is_file && task == Task::Transcription {
            let own = duration::most_seconds(&value).filter(|_| !is_encoded);
            seconds = seconds.zip(own).map(|(sum, own)| sum + own);
        }
        files += usize::from(is_file);
        text_bytes += if is_file { 0 } else { value.len() };
        if FIELDS.iter().any(|field| looks_like(&name, field)) {
            let text = str::from_utf8(&value).ok().filter(|text| text.len() <= MAX_FIELD_BYTES);
            let text = text.ok_or_else(|| format!("`{}` must be short text", shown(&name)))?;
            let value = text.parse::<u32>().map_or_else(|_| Value::from(text), Value::from);
            members.push(format!("{}:{value}", Value::from(name)));
        }
    }
    Err(format!("the form has more than {MAX_PARTS} parts"))
}
