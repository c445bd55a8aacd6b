//! Model calls to hosts that nobody declared, such as a company's router. The path suggests a call, and the
//! body decides.
//!
//! A server may accept a path in any spelling, so here the path is read as leniently as any server would.

use std::collections::BTreeMap;

use http::Method;
use http::header::CONTENT_TYPE;
use http::request::Parts;
use percent_encoding::percent_decode_str;

use super::endpoint::{Endpoint, Route, ollama_format, openai_format};
use super::format::{Format, Task};
use super::json::{Object, looks_like};
use super::price::bundled::seller_at;
use super::service::Service;
use crate::base::target::Target;
use crate::config::meter::Api;
use crate::matcher::scope::methods_of;

/// Keys under which a call has what the model is to work on.
#[rustfmt::skip]
const INPUT_KEYS: &[&str] = &[
    "messages", "input", "prompt", "instructions", "previous_response_id", "conversation", "contents", "content",
    "request", "requests", "instances", "inputText", "texts",
];
/// Google's own, for Gemini CLI on a login. The price data does not name it.
const CODE_ASSIST_HOST: &str = "cloudcode-pa.googleapis.com";

/// A request whose path is that of a model call.
#[derive(Debug)]
pub struct PossibleCall {
    api: Api,
    format: Format,
    model: Option<String>,
    kind: Kind,
}

#[derive(Debug, PartialEq)]
enum Kind {
    /// Hardly anything but a model API has this path.
    Call,
    /// Other APIs have this path too, as a survey has `/responses`.
    CommonPath,
    Compaction,
    Socket,
    Realtime,
    Stored(String),
}

impl PossibleCall {
    pub fn of(head: &Parts, websocket: bool) -> Option<Self> {
        let may_be_post =
            head.method == Method::POST || methods_of(head).is_ok_and(|all| all.contains(&Method::POST));
        let (method, path) = (if may_be_post { &Method::POST } else { &head.method }, head.uri.path());
        let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().to_ascii_lowercase();
        let matching = |segments: &mut dyn Iterator<Item = &str>| {
            let segments = resolved(segments);
            if method == Method::POST {
                Self::of_post(&segments)
            } else {
                Self::of_get(&segments, websocket, head.uri.query())
            }
        };
        let may_be_read = method == Method::GET && (websocket || path.contains(['_', '%']));
        if (method != Method::POST && !may_be_read) || is_grpc(head) {
            return None;
        }
        // An escaped slash is part of a Bedrock model's name, and to some servers a separator.
        let whole_segments = path.contains(['%', '\\']).then(|| Vec::from_iter(path.split('/').map(decode)));
        whole_segments
            .and_then(|segments| matching(&mut segments.iter().map(String::as_str)))
            .or_else(|| matching(&mut decode(path).split(['/', '\\'])))
    }

    fn new(api: Api, format: Format, kind: Kind) -> Self {
        Self { api, format, model: None, kind }
    }

    fn of_get(segments: &[&str], websocket: bool, query: Option<&str>) -> Option<Self> {
        let mut fields = form_urlencoded::parse(query.unwrap_or_default().as_bytes());
        let kind = match segments {
            [.., "realtime"]
                if websocket && fields.any(|(name, _)| name == "model" || name == "deployment") =>
            {
                return Some(Self::new(Api::OpenAi, Format::Task(Task::Realtime), Kind::Realtime));
            }
            [.., "v1" | "codex" | "openai", "responses"] | ["responses"] if websocket => Kind::Socket,
            [.., "responses", id] if id.starts_with("resp_") && !websocket => Kind::Stored((*id).to_owned()),
            [.., "v1", "messages", "batches", id, "results"] if !websocket => {
                let kind = Kind::Stored((*id).to_owned());
                return Some(Self::new(Api::Anthropic, Format::Task(Task::MessageBatch), kind));
            }
            _ => return None,
        };
        Some(Self::new(Api::OpenAi, Format::Responses, kind))
    }

    fn of_post(segments: &[&str]) -> Option<Self> {
        let named = |model: &str, api, format, kind| Self {
            model: Some(model.to_owned()),
            ..Self::new(api, format, kind)
        };
        for length in [2, 1] {
            let Some((base, operation)) = segments.split_at_checked(segments.len().wrapping_sub(length))
            else {
                continue;
            };
            let Some(format) = openai_format(operation) else { continue };
            return Some(match base {
                [.., "deployments" | "engines", name] => named(name, Api::Azure, format, Kind::Call),
                _ => Self::new(Api::OpenAi, format, if length == 2 { Kind::Call } else { Kind::CommonPath }),
            });
        }
        Some(match segments {
            [.., "api", name] if let Some(format) = ollama_format(name) => {
                Self::new(Api::OpenAi, format, Kind::CommonPath)
            }
            [.., "responses"] => Self::new(Api::OpenAi, Format::Responses, Kind::CommonPath),
            [.., "responses", "compact"] => Self::new(Api::OpenAi, Format::Responses, Kind::Compaction),
            [.., "v1", "messages", "batches"] => {
                Self::new(Api::Anthropic, Format::Task(Task::MessageBatch), Kind::Call)
            }
            [.., "v1" | "openai", "batches"] | ["batches"] => {
                Self::new(Api::OpenAi, Format::Task(Task::FileBatch), Kind::CommonPath)
            }
            [.., "v1", "messages"] => Self::new(Api::Anthropic, Format::Messages, Kind::CommonPath),
            [.., "v1" | "v1beta" | "v1alpha", "interactions"] => {
                Self::new(Api::Gemini, Format::Interactions, Kind::CommonPath)
            }
            [.., "model", id, "converse" | "converse-stream"] => {
                named(id, Api::Bedrock, Format::Converse, Kind::Call)
            }
            [.., "model", id, "invoke" | "invoke-with-response-stream"] => {
                let format = if id.contains("claude") { Format::Messages } else { Format::Invoke };
                // Bedrock's names have a vendor before a dot, or are ARNs. Other model servers have this path too.
                named(
                    id,
                    Api::Bedrock,
                    format,
                    if id.contains(['.', ':']) { Kind::Call } else { Kind::CommonPath },
                )
            }
            [.., last] => {
                let (model, verb) = last.rsplit_once(':')?;
                let format = match verb {
                    "generatecontent" | "streamgeneratecontent" => Format::GenerateContent,
                    "embedcontent" | "batchembedcontents" => Format::EmbedContent,
                    "rawpredict" | "streamrawpredict" if model.contains("claude") => Format::Messages,
                    "predict" if model.contains("embedding") => Format::Task(Task::TextEmbedding),
                    _ => return None,
                };
                // Code Assist names the model in the body.
                let model = (model != "v1internal").then(|| model.to_owned());
                Self { model, ..Self::new(Api::Gemini, format, Kind::Call) }
            }
            [] => return None,
        })
    }

    /// Whose error shape the caller expects.
    pub fn api(&self) -> Api {
        self.api
    }

    /// Otherwise the path alone decides.
    pub fn needs_body(&self) -> bool {
        !matches!(self.kind, Kind::Socket | Kind::Realtime | Kind::Stored(_))
    }

    /// `body` is decompressed. One that cannot be read, but that a server might take for a model call, counts as one,
    /// and is then refused as unreadable.
    pub fn is_confirmed_by(&self, body: &[u8]) -> bool {
        let is_common = self.kind == Kind::CommonPath;
        let Ok(object) = Object::parse(body) else {
            // Python also reads JSON after a byte order mark, and in UTF-16.
            let first = body.iter().find(|byte| byte.is_ascii_graphic());
            let may_be_form = matches!(self.format, Format::Task(_)) && !is_common && !body.is_empty();
            return first == Some(&b'{') || may_be_form;
        };
        let has =
            |names: &[&str]| object.members().any(|(key, _)| names.iter().any(|name| looks_like(key, name)));
        if self.format == Format::Task(Task::FileBatch) {
            has(&["input_file_id", "input_files"])
        } else if is_common {
            (has(&["model"]) || (self.format == Format::Interactions && has(&["agent"]))) && has(INPUT_KEYS)
        } else {
            has(&["model"]) || has(INPUT_KEYS)
        }
    }

    /// `path` is as sent.
    pub fn into_endpoint(self, target: &Target, path: &str) -> Endpoint {
        let service = Service { api: self.api, provider: seller(target, path), models: BTreeMap::new() };
        let route = Route { is_at_undeclared_host: true, ..Route::new(service, self.format, self.model) };
        match self.kind {
            Kind::Socket => Endpoint::Socket(route),
            Kind::Realtime => Endpoint::Realtime(route),
            // Ids are told apart by their case.
            Kind::Stored(id) => {
                let as_sent = path.split('/').find(|segment| segment.eq_ignore_ascii_case(&id));
                Endpoint::Stored { id: as_sent.map_or(id, String::from), route }
            }
            Kind::Compaction => Endpoint::Model(route.for_compaction()),
            _ if path.ends_with("/v1/messages") => {
                Endpoint::Model(route.counted_at(format!("{path}/count_tokens")))
            }
            _ => Endpoint::Model(route),
        }
    }
}

/// Its path is `/package.Service/Method`, and waiting for the end of its body would stall a stream.
fn is_grpc(head: &Parts) -> bool {
    head.headers.get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc"))
        && head.uri.path().rsplit_once('/').is_some_and(|(service, _)| {
            let mut names = service.trim_start_matches('/').split('.');
            service.contains('.')
                && names.all(|name| name.starts_with(char::is_alphabetic) && !name.contains(['/', '%']))
        })
}

/// Without empty and dot segments, and without parameters such as `;v=1`.
fn resolved<'a>(segments: impl Iterator<Item = &'a str>) -> Vec<&'a str> {
    let mut kept = Vec::new();
    for segment in segments {
        match segment.split(';').next().unwrap_or_default().trim() {
            "" | "." => {}
            ".." => drop(kept.pop()),
            name => kept.push(name),
        }
    }
    kept
}

fn seller(target: &Target, path: &str) -> Option<String> {
    let is_code_assist = target.host.as_str() == CODE_ASSIST_HOST;
    if is_code_assist { Some("google") } else { seller_at(&format!("{target}{path}")) }.map(String::from)
}
