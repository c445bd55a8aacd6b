//! What a request asks the provider to do for it: search, fetch a URL, call an MCP server, run code. None of
//! that traffic passes Tollgate, so the request is the only place to judge it.
//!
//! The tools that the client runs are listed, and any other is the provider's. So a new one asks.

use std::collections::HashSet;

use serde_json::value::RawValue;
use serde_json::{Map, Value, json};

use super::call::{ToolCall, ToolSource};
use crate::base::crypto::{Hash, hash};
use crate::base::json::{canonical, parse_unambiguous, parsed_size};
use crate::provider::content::{added_lists, runs_locally, tool_update};
use crate::provider::json::{Object, Parsed, each_item, looks_like};
use crate::provider::{BatchFile, Format, Task};

/// Above the 600 images that Anthropic takes in one request.
const MAX_FOUND: usize = 1024;
const MAX_DEPTH: u8 = 12;
/// For all the declarations of one request once they are parsed, which makes them many times larger.
const MAX_PARSED_BYTES: usize = 64 << 20;

/// Run by the client, or confined to the request's own definitions. `mcp_toolset` only configures a server
/// in `mcp_servers`.
#[rustfmt::skip]
const NO_EGRESS: &[&str] = &[
    "function", "custom", "namespace", "function_declarations", "tool_spec", "cache_point",
    "bash", "text_editor", "memory", "wait", "clock", "local_shell", "apply_patch",
    "computer", "computer_use", "computer_use_preview", "computer_toolset", "browser_toolset",
    "tool_search", "tool_search_tool_bm25", "tool_search_tool_regex", "mcp_toolset",
];

/// One name for each thing, with what providers call it: as a tool, a plugin or a field of the request.
#[rustfmt::skip]
const NAMES: &[(&str, &[&str])] = &[
    ("web_search", &[
        "web_search", "web_search_preview", "web_search_premium", "web_search_options", "web", "browser_search",
        "google_search", "google_search_retrieval", "enterprise_web_search", "parallel_ai_search",
        "exa_ai_search", "x_search", "search_parameters", "enable_search", "nova_grounding",
    ]),
    ("web_fetch", &["web_fetch", "url_context", "web_extractor"]),
    ("mcp", &["mcp", "mcp_server", "mcp_servers"]),
    ("code_execution", &[
        "code_execution", "code_interpreter", "enable_code_interpreter", "nova_code_interpreter", "shell",
        "programmatic_tool_calling",
    ]),
    ("file_search", &["file_search", "retrieval", "data_sources", "document_library"]),
    ("google_maps", &["google_maps"]),
    ("stored_prompt", &["prompt", "preset"]),
    ("webhook", &["webhook_config"]),
];

/// Fields of a request that turn on a tool.
#[rustfmt::skip]
const TOOL_FIELDS: &[&str] = &[
    "mcp_servers", "web_search_options", "search_parameters", "enable_search", "enable_code_interpreter",
    "data_sources", "preset", "webhook_config",
];
/// Parts of the names of models that use a tool unasked.
#[rustfmt::skip]
const TOOL_MODELS: &[(&str, &str)] = &[
    (":online", "web_search"), ("-search-", "web_search"), ("sonar", "web_search"), ("compound", "web_search"),
    ("deep-research", "web_search"), ("@preset", "stored_prompt"), (":prompt/", "stored_prompt"),
];
const BLOCK_LISTS: &[&str] = &[
    "messages",
    "input",
    "instructions",
    "system",
    "contents",
    "systemInstruction",
    "content",
    "requests",
    "items",
];
/// Where blocks nest. Arguments, schemas and a tool's own JSON are data, and are never opened.
#[rustfmt::skip]
const NESTING_KEYS: &[&str] = &[
    "content", "output", "parts", "tool", "toolResult", "functionResponse", "source",
    "image", "images", "document", "video", "audio", "file",
];
const URL_KEYS: &[&str] = &["image_url", "file_url", "document_url", "video_url", "audio_url", "uri"];
/// Members of a declaration that hold a key for a third party.
const SECRET_KEYS: &[&str] =
    &["authorization", "authorization_token", "api_key", "authentication", "headers"];

/// An error says what could be read in two ways.
pub fn find(format: Format, host: &str, model_in_path: Option<&str>, body: &[u8]) -> Parsed<Vec<ToolCall>> {
    let mut search = Search::new(format, host);
    let body = match Object::parse(body) {
        // An upload, or a body that is refused when it is priced.
        Err(_) if matches!(format, Format::Task(_)) && !body.trim_ascii_start().starts_with(b"{") => {
            return Ok(Vec::new());
        }
        parsed => parsed?.in_either_case(true),
    };
    search.call(model_in_path, &body)?;
    Ok(search.found)
}

/// For a free call, such as a count of tokens. It runs no tool, but the provider fetches its media and may list the
/// tools of its MCP servers.
pub fn find_in_free_call(host: &str, body: &[u8]) -> Parsed<Vec<ToolCall>> {
    let mut search = Search::new(Format::Messages, host);
    let body = Object::parse(body)?.in_either_case(true);
    search.request(&body)?;
    // Gemini and Bedrock wrap the call that is to be counted.
    search.request(&body.object("generateContentRequest")?)?;
    for_blocks(&body, "input", |input| search.request(&input.object("converse")?))?;
    search.found.retain(|call| matches!(call.name.as_str(), "fetch_url" | "mcp"));
    Ok(search.found)
}

/// For the input file of an OpenAI batch.
pub fn find_in_batch_file(host: &str, file: &[u8]) -> Parsed<Vec<ToolCall>> {
    let mut search = Search::new(Format::Chat, host);
    BatchFile::each_request(file, |format, body| {
        // Moderations, which take an image's URL as Chat does.
        search.format = format.unwrap_or(Format::Chat);
        search.call(None, &Object::parse(body)?.in_either_case(true))
    })?;
    Ok(search.found)
}

/// For an event that the client of a realtime session sends.
pub fn find_in_session(host: &str, event: &[u8]) -> Parsed<Vec<ToolCall>> {
    let (mut search, event) = (Search::new(Format::Responses, host), Object::parse(event)?);
    ["session", "response", "item"].iter().try_for_each(|key| search.request(&event.object(key)?))?;
    Ok(search.found)
}

struct Search<'a> {
    format: Format,
    host: &'a str,
    found: Vec<ToolCall>,
    seen: HashSet<Hash>,
    parsed_bytes: usize,
}

impl<'a> Search<'a> {
    fn new(format: Format, host: &'a str) -> Self {
        Self { format, host, found: Vec::new(), seen: HashSet::new(), parsed_bytes: 0 }
    }

    fn call(&mut self, model_in_path: Option<&str>, body: &Object<'_>) -> Parsed<()> {
        if self.format.is_conversation() {
            self.model(model_in_path.unwrap_or(&body.name("model")?.unwrap_or_default()))?;
        }
        self.request(body)?;
        match self.format {
            // Code Assist wraps the call.
            Format::GenerateContent => self.request(&body.object("request")?),
            Format::Task(Task::MessageBatch) => {
                body.each("requests", |one| self.request(&one.object("params")?))
            }
            Format::Task(Task::Images) => ["images", "mask"]
                .iter()
                .try_for_each(|key| for_blocks(body, key, |image| self.block(image, 0))),
            Format::Task(Task::Search) => self.commands(body),
            _ => Ok(()),
        }
    }

    fn request(&mut self, body: &Object<'_>) -> Parsed<()> {
        let own_fields: &[&str] = match self.format {
            // A stored prompt or agent can bring tools of its own.
            Format::Responses => &["prompt"],
            Format::Interactions => &["agent", "environment"],
            _ => &[],
        };
        // Converse and Gemini's copy of Chat pass these on to the model's own API.
        let (passed_on, extra) = (body.object("additionalModelRequestFields")?, body.object("extra_body")?);
        for holder in [body, &passed_on, &extra.object("google")?] {
            for field in TOOL_FIELDS.iter().chain(own_fields) {
                if let (true, Some(raw)) = (holder.has(field)?, holder.get(field)?) {
                    each_item(raw, |item| self.declared(field, item))?;
                }
            }
            self.tools(holder, "tools", 0)?;
            self.tools(&holder.object("toolConfig")?, "tools", 0)?;
            for list in BLOCK_LISTS {
                for_blocks(holder, list, |block| self.block(block, 0))?;
            }
        }
        for_items(body, "plugins", |raw| {
            self.declared(&Object::of(raw)?.name("id")?.unwrap_or("plugin".into()), raw)
        })?;
        for_items(body, "models", |raw| {
            self.model(&serde_json::from_str::<String>(raw.get()).unwrap_or_default())
        })
    }

    /// Codex's own search. A command that takes a `ref_id` also takes a URL in its place, and then fetches it.
    fn commands(&mut self, body: &Object<'_>) -> Parsed<()> {
        let Some(raw) = body.get("commands")? else { return self.add("web_search", None, json!({})) };
        self.declared("web_search", raw)?;
        let commands = Object::of(raw)?;
        commands.members().try_for_each(|(name, _)| {
            for_blocks(&commands, name, |command| match command.name("ref_id")? {
                Some(page) if !page.bytes().all(|byte| byte.is_ascii_alphanumeric()) => {
                    self.add("web_fetch", None, json!({ "url": page }))
                }
                _ => Ok(()),
            })
        })
    }

    fn model(&mut self, model: &str) -> Parsed<()> {
        let lower_case = model.to_ascii_lowercase();
        let mut used = TOOL_MODELS.iter().filter(|(part, _)| lower_case.contains(part));
        used.try_for_each(|(_, name)| self.add(name, None, json!({ "model": model })))
    }

    fn tools(&mut self, holder: &Object<'_>, key: &str, depth: u8) -> Parsed<()> {
        let depth = deeper(depth)?;
        for_items(holder, key, |raw| {
            let tool = Object::of(raw)?.in_either_case(true);
            self.tools(&tool, "tools", depth)?;
            match tool.name("type")?.as_deref() {
                Some("shell") if runs_locally(&tool)? => Ok(()),
                Some(kind) => self.declared(kind, raw),
                None if tool.has("name")? || tool.has("function")? => match self.format {
                    Format::GenerateContent => self.keyed(&tool),
                    _ => Ok(()),
                },
                None => self.keyed(&tool),
            }
        })
    }

    /// Gemini and Converse name a tool by its key, and one entry may hold several.
    fn keyed(&mut self, tool: &Object<'_>) -> Parsed<()> {
        tool.members().try_for_each(|(kind, raw)| match kind {
            "systemTool" => self.declared(&Object::of(raw)?.name("name")?.unwrap_or(kind.into()), raw),
            _ => each_item(raw, |item| self.declared(kind, item)),
        })
    }

    fn declared(&mut self, kind: &str, declaration: &RawValue) -> Parsed<()> {
        let family = kind.split_once("_20").map_or(kind, |(family, _date)| family);
        if NO_EGRESS.iter().any(|known| looks_like(family, known)) {
            return Ok(());
        }
        let family = family.strip_prefix("openrouter:").unwrap_or(family);
        let known = NAMES.iter().find(|(_, kinds)| kinds.iter().any(|known| looks_like(family, known)));
        let name = known.map_or(family, |(name, _)| name);
        self.parsed_bytes += parsed_size(declaration.get().as_bytes());
        if self.parsed_bytes > MAX_PARSED_BYTES {
            return Err("its tools for the provider are declared with too many JSON values".into());
        }
        let mut args = match parse_unambiguous(declaration.get().as_bytes()).map_err(|why| why.to_string())? {
            Value::Object(members) => Value::Object(members),
            other => Value::Object(Map::from_iter([(kind.to_owned(), other)])),
        };
        hide_secrets(&mut args);
        let server =
            if name == "mcp" { self.referenced_server(&args).or_else(|| mcp_server(&args)) } else { None };
        self.add(name, server, args)
    }

    /// A change of tools names a server that was declared earlier by its label alone.
    fn referenced_server(&self, reference: &Value) -> Option<String> {
        let is_reference =
            reference.as_object()?.keys().all(|key| ["type", "server_label", "name"].contains(&key.as_str()));
        let label = reference.get("server_label").filter(|_| is_reference)?;
        let declared =
            self.found.iter().rfind(|call| call.name == "mcp" && call.args["server_label"] == *label)?;
        Some(declared.server.clone())
    }

    fn block(&mut self, block: &Object<'_>, depth: u8) -> Parsed<()> {
        let depth = deeper(depth)?;
        for key in URL_KEYS {
            block.get(key)?.map_or(Ok(()), |raw| self.media(raw, "url"))?;
        }
        // A bare `url` is also how a past search result names its page.
        if block.name("type")?.as_deref() == Some("url") {
            block.get("url")?.map_or(Ok(()), |raw| self.media(raw, "url"))?;
        }
        // Gemini's `fileData` is an object. OpenRouter's `file_data` is the file itself, or its URL.
        for (key, inner) in [("fileData", "fileUri"), ("s3Location", "uri")] {
            block.get(key)?.map_or(Ok(()), |raw| self.media(raw, inner))?;
        }
        match tool_update(block)? {
            Some(update) => {
                added_lists(&update).into_iter().try_for_each(|key| self.tools(&update, key, depth))?
            }
            None => self.tools(block, "tools", depth)?,
        }
        self.tools(block, "definition", depth)?;
        // As a list, a function's result is blocks. Otherwise it is the tool's own JSON.
        if block.get("result")?.is_some_and(|raw| raw.get().starts_with('[')) {
            for_blocks(block, "result", |inner| self.block(inner, depth))?;
        }
        NESTING_KEYS.iter().try_for_each(|key| for_blocks(block, key, |inner| self.block(inner, depth)))
    }

    /// `raw` is a URL, or an object that has one under `key`.
    fn media(&mut self, raw: &RawValue, key: &str) -> Parsed<()> {
        let raw = if raw.get().starts_with('{') {
            Object::of(raw)?.in_either_case(true).get(key)?
        } else {
            Some(raw)
        };
        let Some(raw) = raw.filter(|raw| !raw.get().starts_with("\"data:")) else { return Ok(()) };
        let url: String = serde_json::from_str(raw.get()).map_err(|_| "a URL must be a string")?;
        // A URL has a colon or a dot, and bare base64 has neither.
        if !url.contains([':', '.']) || self.is_uploaded_file(&url) {
            return Ok(());
        }
        self.add("fetch_url", None, json!({ "url": url }))
    }

    /// Gemini refers to an upload by a URL on its own host.
    fn is_uploaded_file(&self, url: &str) -> bool {
        let path = url.strip_prefix("https://").and_then(|rest| rest.strip_prefix(self.host));
        let id =
            path.and_then(|path| path.strip_prefix("/v1beta/files/").or(path.strip_prefix("/v1/files/")));
        id.is_some_and(|id| id.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-'))
    }

    fn add(&mut self, name: &str, server: Option<String>, args: Value) -> Parsed<()> {
        if !self.seen.insert(hash([name.as_bytes(), canonical(&args).as_bytes()])) {
            return Ok(());
        }
        if self.found.len() == MAX_FOUND {
            return Err(format!("it has more than {MAX_FOUND} tools and URLs for the provider"));
        }
        let server = server.unwrap_or_else(|| self.host.to_owned());
        self.found.push(ToolCall::new(name, ToolSource::Provider, server, args));
        Ok(())
    }
}

fn for_items(holder: &Object<'_>, key: &str, mut visit: impl FnMut(&RawValue) -> Parsed<()>) -> Parsed<()> {
    holder.get(key)?.map_or(Ok(()), |list| each_item(list, &mut visit))
}

/// Visits the objects under `key`. Lists may hold lists, as an embedding's lists of tokens do.
fn for_blocks(
    holder: &Object<'_>,
    key: &str,
    mut visit: impl FnMut(&Object<'_>) -> Parsed<()>,
) -> Parsed<()> {
    fn within(raw: &RawValue, depth: u8, visit: &mut dyn FnMut(&Object<'_>) -> Parsed<()>) -> Parsed<()> {
        match raw.get().as_bytes().first() {
            Some(b'{') => visit(&Object::of(raw)?.in_either_case(true)),
            Some(b'[') if raw.get().contains('{') => {
                each_item(raw, |item| within(item, deeper(depth)?, visit))
            }
            _ => Ok(()),
        }
    }
    holder.get(key)?.map_or(Ok(()), |raw| within(raw, 0, &mut visit))
}

fn deeper(depth: u8) -> Parsed<u8> {
    (depth < MAX_DEPTH)
        .then_some(depth + 1)
        .ok_or_else(|| format!("content is nested more than {MAX_DEPTH} deep"))
}

/// The address if there is one, since the agent chooses the label.
fn mcp_server(declaration: &Value) -> Option<String> {
    #[rustfmt::skip]
    let places = [
        "/server_url", "/url", "/streamableHttpTransport/url", "/streamable_http_transport/url",
        "/connector_id", "/tunnel_id", "/server_label", "/name",
    ];
    places.iter().find_map(|place| declaration.pointer(place)?.as_str()).map(str::to_owned)
}

fn hide_secrets(declaration: &mut Value) {
    for (key, value) in declaration.as_object_mut().into_iter().flatten() {
        if SECRET_KEYS.iter().any(|secret| looks_like(key, secret)) && !value.is_null() {
            *value = "***".into();
        }
        hide_secrets(value);
    }
}

#[cfg(test)]
mod tests;
