//! Classifies requests to a metered host as free, metered or unmeterable, by an exact list of paths.

use std::sync::Arc;

use http::{HeaderMap, Method};
use percent_encoding::percent_decode_str;

use super::format::{Format, Task};
use super::reader::ReplyReader;
use super::service::{Dialect, Service};
use crate::config::meter::{Api, known_host};

/// Longer than any real path, Bedrock's ARNs included.
const MAX_PATH_BYTES: usize = 4096;

#[derive(Clone, Debug)]
pub enum Endpoint {
    Free,
    /// Free, and its body is a file or a log, which is not read.
    Storage,
    /// Free, and its body may be the input of a batch.
    Upload(Route),
    Model(Route),
    /// Responses over a WebSocket: each frame is judged by [`super::client_frame`].
    Socket(Route),
    /// A realtime session, which is one call.
    Realtime(Route),
    /// Reads or cancels a background job. Free, but the reply may carry the job's usage.
    Stored {
        id: String,
        route: Route,
    },
    /// May be billed in a way that cannot be metered.
    Unmetered,
}

impl Endpoint {
    /// Whether a rule's `price_usd` takes the place of metering. It never does for a conversation with a known provider.
    pub fn takes_flat_price(&self) -> bool {
        match self {
            Self::Free | Self::Storage | Self::Upload(_) => false,
            Self::Model(route) => {
                route.is_at_undeclared_host || matches!(route.format, Format::Task(_) | Format::Ollama)
            }
            // One price would buy any number of calls.
            Self::Socket(_) => false,
            Self::Stored { route, .. } => route.is_at_undeclared_host,
            Self::Realtime(_) | Self::Unmetered => true,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Route {
    pub(super) format: Format,
    pub(super) service: Arc<Service>,
    /// The model or deployment that the path names. It wins over one in the body.
    pub(super) model: Option<String>,
    /// Where the same host counts this call's input tokens for free.
    pub(super) count_path: Option<String>,
    pub(super) regional: bool,
    /// Takes no output limit.
    pub(super) is_bare: bool,
    pub is_compaction: bool,
    /// Its host is neither a provider's nor in a `[[meter]]`, so it may be anybody's.
    pub is_at_undeclared_host: bool,
}

impl Route {
    /// For a host that offers no token count and has no surcharge.
    pub(super) fn new(service: Service, format: Format, model: Option<String>) -> Self {
        Self {
            format,
            service: Arc::new(service),
            model,
            count_path: None,
            regional: false,
            is_bare: false,
            is_compaction: false,
            is_at_undeclared_host: false,
        }
    }

    /// `responses/compact`, which takes no output limit.
    pub(super) fn for_compaction(self) -> Self {
        Self { is_bare: true, is_compaction: true, ..self }
    }

    pub(super) fn counted_at(self, path: String) -> Self {
        Self { count_path: Some(path), ..self }
    }

    /// Whether it is known whose prices apply.
    pub fn has_provider(&self) -> bool {
        self.service.provider.is_some()
    }

    pub fn format(&self) -> Format {
        self.format
    }

    pub fn model_in_path(&self) -> Option<&str> {
        self.model.as_deref()
    }

    /// Whose error shape the caller expects: one host may serve several vendors' formats.
    pub fn api(&self) -> Api {
        match (self.format, self.service.api) {
            (Format::Chat | Format::Completions | Format::Responses | Format::Embeddings, _) => Api::OpenAi,
            (Format::Messages, Api::OpenAi | Api::Azure) => Api::Anthropic,
            (_, api) => api,
        }
    }

    /// Reads the reply of an [`Endpoint::Stored`].
    pub fn reader(&self, reply_headers: &HeaderMap) -> ReplyReader {
        ReplyReader::new(self.format, reply_headers).of_background_job(true)
    }

    pub fn provider(&self) -> Option<&str> {
        self.service.provider.as_deref()
    }

    pub(super) fn dialect(&self) -> Dialect {
        Dialect::of(self.provider())
    }
}

impl Service {
    /// `path` is as sent, still percent-encoded.
    pub fn endpoint(&self, host: &str, method: &Method, path: &str, websocket: bool) -> Endpoint {
        let path = path.split_once('?').map_or(path, |(path, _query)| path);
        let Some(segments) = plain_segments(path) else { return Endpoint::Unmetered };
        let known = known_host(host);
        let request = Request {
            service: self,
            method: if websocket { WEBSOCKET } else { method.as_str() },
            path,
            bases: known.map(|known| known.bases),
            regional: known.is_some_and(|known| known.regional),
            is_bare: known.is_some_and(|known| known.is_bare),
        };
        let native = match self.api {
            Api::Azure => request.under_a_base(&segments, Request::azure),
            Api::Gemini => request.under_a_base(&segments, Request::google),
            Api::Bedrock => request.under_a_base(&segments, Request::bedrock),
            Api::OpenAi | Api::Anthropic => None,
        };
        native.or_else(|| request.compatible(&segments)).unwrap_or(Endpoint::Unmetered)
    }
}

/// Stands in for the method of an upgrade. The space keeps any real method from matching it.
const WEBSOCKET: &str = "GET websocket";

/// Refuses paths that a server might read as some other path.
fn plain_segments(path: &str) -> Option<Vec<&str>> {
    let plain = |segment: &str| {
        !matches!(segment, "" | "." | "..")
            && segment.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.:@%~".contains(&byte))
    };
    let segments: Vec<_> =
        path.strip_prefix('/').filter(|_| path.len() <= MAX_PATH_BYTES)?.split('/').collect();
    segments.iter().all(|segment| plain(segment)).then_some(segments)
}

/// A segment with no escape and no `:verb`, which could turn it into another operation.
fn is_name(segment: &str) -> bool {
    !segment.contains(['%', ':'])
}

/// Model ids hold escaped colons and slashes, but never dot segments or a second layer of escapes.
fn decode_model(segment: &str) -> Option<String> {
    let model = percent_decode_str(segment).decode_utf8().ok()?;
    let plain = model.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.:@/".contains(&byte));
    (plain && !model.contains("..")).then(|| model.into_owned())
}

struct Request<'a> {
    service: &'a Service,
    method: &'a str,
    path: &'a str,
    /// The allowed base paths. None for a host that the user declared, where any base path is accepted.
    bases: Option<&'static [&'static str]>,
    regional: bool,
    is_bare: bool,
}

type Matcher<'a> = fn(&Request<'a>, &[&str]) -> Option<Endpoint>;

impl<'a> Request<'a> {
    fn under_a_base(&self, segments: &[&str], matcher: Matcher<'a>) -> Option<Endpoint> {
        let longest = if self.bases.is_some() { 0 } else { base_length(segments) };
        (0..=longest).find_map(|skip| matcher(self, segments.get(skip..)?))
    }

    /// The OpenAI and Anthropic formats, which nearly every host also speaks.
    fn compatible(&self, segments: &[&str]) -> Option<Endpoint> {
        let Some(bases) = self.bases else { return self.under_a_base(segments, Self::operation) };
        let mut under_base = bases.iter().filter(|base| {
            self.path.strip_prefix(**base).is_some_and(|operation| operation.starts_with('/'))
        });
        under_base.find_map(|base| self.operation(segments.get(base.matches('/').count()..)?))
    }

    fn operation(&self, segments: &[&str]) -> Option<Endpoint> {
        let provider = self.service.provider.as_deref();
        let is_openai = provider == Some("openai");
        let count_at = |offered: bool, suffix: &str| offered.then(|| format!("{}/{suffix}", self.path));
        Some(match (self.method, segments) {
            ("POST", operation) if let Some(format) = openai_format(operation) => {
                Endpoint::Model(self.route(format))
            }
            ("POST", ["api", name]) if let (None, Some(format)) = (self.bases, ollama_format(name)) => {
                Endpoint::Model(self.route(format))
            }
            ("POST", ["responses"]) => {
                let count_path = count_at(is_openai && !self.is_bare, "input_tokens");
                Endpoint::Model(Route { count_path, ..self.route(Format::Responses) })
            }
            ("POST", ["responses", "compact"]) => {
                let base = self.path.strip_suffix("compact").filter(|_| is_openai && !self.is_bare);
                let count_path = base.map(|base| format!("{base}input_tokens"));
                Endpoint::Model(Route { count_path, ..self.route(Format::Responses).for_compaction() })
            }
            (WEBSOCKET, ["responses"]) => {
                let count_path = count_at(is_openai && !self.is_bare, "input_tokens");
                Endpoint::Socket(Route { count_path, ..self.route(Format::Responses) })
            }
            ("POST", ["messages"]) if self.path.ends_with("/v1/messages") => {
                let offered = matches!(self.service.api, Api::Anthropic | Api::Azure);
                let count_path = count_at(offered, "count_tokens");
                Endpoint::Model(Route { count_path, ..self.route(Format::Messages) })
            }
            ("POST", ["responses", "input_tokens"] | ["messages", "count_tokens"]) => Endpoint::Free,
            ("POST", ["moderations"]) if is_openai => Endpoint::Free,
            ("GET", ["responses", id]) | ("POST", ["responses", id, "cancel"]) if is_name(id) => {
                Endpoint::Stored { id: (*id).to_owned(), route: self.route(Format::Responses) }
            }
            ("GET", ["responses", id, "input_items"]) | ("DELETE", ["responses", id]) if is_name(id) => {
                Endpoint::Free
            }
            ("GET", ["models", name @ ..]) if name.iter().all(|part| decode_model(part).is_some()) => {
                Endpoint::Free
            }
            _ if matches!(provider, Some("openai" | "azure")) => return self.openai_platform(segments),
            _ if provider == Some("anthropic") => return self.anthropic_platform(segments),
            _ => return None,
        })
    }

    /// What other servers may bill for in their own ways.
    fn openai_platform(&self, segments: &[&str]) -> Option<Endpoint> {
        let batch = || self.route(Format::Task(Task::FileBatch));
        Some(match (self.method, segments) {
            _ if !segments.iter().all(|segment| is_name(segment)) => return None,
            (WEBSOCKET, ["realtime"]) => Endpoint::Realtime(self.route(Format::Task(Task::Realtime))),
            ("POST", ["alpha", "search"]) => Endpoint::Model(self.route(Format::Task(Task::Search))),
            ("POST", ["files"]) => Endpoint::Upload(batch()),
            ("POST", ["batches"]) => Endpoint::Model(batch()),
            ("GET", ["batches", id]) | ("POST", ["batches", id, "cancel"]) => {
                Endpoint::Stored { id: (*id).to_owned(), route: batch() }
            }
            ("GET", ["batches"])
            | (
                "GET" | "POST" | "DELETE",
                ["conversations"] | ["conversations", _] | ["conversations", _, "items"],
            )
            | ("GET" | "DELETE", ["conversations", _, "items", _]) => Endpoint::Free,
            (
                "POST",
                ["uploads"] | ["uploads", _, "parts" | "complete" | "cancel"] | ["traces", "ingest"],
            ) => Endpoint::Storage,
            _ => return self.files(segments),
        })
    }

    fn anthropic_platform(&self, segments: &[&str]) -> Option<Endpoint> {
        let batch = || self.route(Format::Task(Task::MessageBatch));
        Some(match (self.method, segments) {
            _ if !segments.iter().all(|segment| is_name(segment)) => return None,
            ("POST", ["messages", "batches"]) => Endpoint::Model(batch()),
            ("GET", ["messages", "batches", id, "results"]) => {
                Endpoint::Stored { id: (*id).to_owned(), route: batch() }
            }
            ("GET" | "DELETE", ["messages", "batches"] | ["messages", "batches", _])
            | ("POST", ["messages", "batches", _, "cancel"]) => Endpoint::Storage,
            _ => return self.files(segments),
        })
    }

    fn files(&self, segments: &[&str]) -> Option<Endpoint> {
        match (self.method, segments) {
            ("GET" | "POST", ["files"]) => Some(Endpoint::Storage),
            ("GET" | "DELETE", ["files", id] | ["files", id, "content"]) => {
                is_name(id).then_some(Endpoint::Storage)
            }
            _ => None,
        }
    }

    fn azure(&self, segments: &[&str]) -> Option<Endpoint> {
        let ("POST", ["openai", "deployments", deployment, operation @ ..]) = (self.method, segments) else {
            return None;
        };
        let format = openai_format(operation)?;
        is_name(deployment).then(|| self.model(format, deployment, None))
    }

    fn google(&self, segments: &[&str]) -> Option<Endpoint> {
        let segments =
            segments.strip_prefix(&["upload"]).filter(|rest| rest.ends_with(&["files"])).unwrap_or(segments);
        let ["v1" | "v1beta" | "v1beta1" | "v1alpha", rest @ ..] = segments else { return None };
        let rest = match rest {
            ["projects", project, "locations", place, rest @ ..] if is_name(project) && is_name(place) => {
                rest
            }
            _ => rest,
        };
        Some(match (self.method, rest) {
            ("POST", ["models", call] | ["publishers", "google", "models", call]) => {
                let (model, verb) = call.split_once(':').filter(|(model, _)| is_name(model))?;
                let count_path = format!("{}countTokens", self.path.strip_suffix(verb)?);
                match verb {
                    "generateContent" | "streamGenerateContent" => {
                        self.model(Format::GenerateContent, model, Some(count_path))
                    }
                    "embedContent" | "batchEmbedContents" => self.model(Format::EmbedContent, model, None),
                    // Other models bill for it by the image or the second.
                    "predict" if model.contains("embedding") => {
                        self.model(Format::Task(Task::TextEmbedding), model, None)
                    }
                    "countTokens" => Endpoint::Free,
                    _ => return None,
                }
            }
            ("POST", ["publishers", "anthropic", "models", call]) => match call.split_once(':')? {
                ("count-tokens", "rawPredict") => Endpoint::Free,
                (model, "rawPredict" | "streamRawPredict") if is_name(model) => {
                    let count_path = format!("{}count-tokens:rawPredict", self.path.strip_suffix(call)?);
                    self.model(Format::Messages, model, Some(count_path))
                }
                _ => return None,
            },
            ("POST", ["endpoints", "openapi", "chat", "completions"]) => {
                Endpoint::Model(self.route(Format::Chat))
            }
            ("POST", ["interactions"]) => Endpoint::Model(self.route(Format::Interactions)),
            ("GET", ["interactions", id]) | ("POST", ["interactions", id, "cancel"]) if is_name(id) => {
                Endpoint::Stored { id: (*id).to_owned(), route: self.route(Format::Interactions) }
            }
            ("GET", ["models"] | ["publishers", "google", "models"]) => Endpoint::Free,
            ("GET", ["models", name] | ["publishers", "google", "models", name]) if is_name(name) => {
                Endpoint::Free
            }
            _ if self.service.provider.as_deref() == Some("google") => return self.files(rest),
            _ => return None,
        })
    }

    fn bedrock(&self, segments: &[&str]) -> Option<Endpoint> {
        let ("POST", ["model", id, operation]) = (self.method, segments) else { return None };
        let model = decode_model(id)?;
        Some(match *operation {
            "converse" | "converse-stream" => {
                let count_path = format!("{}count-tokens", self.path.strip_suffix(operation)?);
                self.model(Format::Converse, &model, Some(count_path))
            }
            "invoke" | "invoke-with-response-stream" => {
                let is_claude = self.service.model_behind(&model).contains("claude");
                self.model(if is_claude { Format::Messages } else { Format::Invoke }, &model, None)
            }
            "count-tokens" => Endpoint::Free,
            _ => return None,
        })
    }

    fn model(&self, format: Format, model: &str, count_path: Option<String>) -> Endpoint {
        Endpoint::Model(Route { model: Some(model.to_owned()), count_path, ..self.route(format) })
    }

    fn route(&self, format: Format) -> Route {
        Route {
            regional: self.regional,
            is_bare: self.is_bare,
            ..Route::new(self.service.clone(), format, None)
        }
    }
}

/// The operations that Azure also serves under a deployment's name.
pub(super) fn openai_format(operation: &[&str]) -> Option<Format> {
    Some(match operation {
        ["chat", "completions"] => Format::Chat,
        ["completions"] => Format::Completions,
        ["embeddings"] => Format::Embeddings,
        ["images", "generations" | "edits"] => Format::Task(Task::Images),
        ["audio", "speech"] => Format::Task(Task::Speech),
        ["audio", "transcriptions" | "translations"] => Format::Task(Task::Transcription),
        _ => return None,
    })
}

/// The operations under Ollama's `/api/`.
pub(super) fn ollama_format(operation: &str) -> Option<Format> {
    match operation {
        "chat" | "generate" => Some(Format::Ollama),
        "embed" => Some(Format::Embeddings),
        _ => None,
    }
}

/// How many leading segments could be a base path.
fn base_length(segments: &[&str]) -> usize {
    segments.iter().take_while(|segment| is_name(segment)).count()
}
